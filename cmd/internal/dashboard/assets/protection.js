// What Weir does by itself to protect a service: cooldowns, limits that it has lowered, and calls that it holds.

/** @import { Content } from "./dom.js" */
/** @import { Adaptation, Cooldown, Policy, Replica, State } from "./messages.js" */
import { count, elapsed, joinFacts, percent, timeLeft } from "./format.js";
import { link, tenantLink } from "./links.js";
import { drawAnswer, empty, meter, note, table, withDetails } from "./parts.js";

/** @type {(caller: {principal?: string, ip?: string, tenant?: string}) => Content} */
export const callerLink = ({ principal, ip, tenant }) =>
  principal || ip ? link(principal ?? ip ?? "") : tenant && tenantLink(tenant);

/** Returns false if no rule has a wait. @type {(state: State, policy?: Policy) => Content} */
export const turns = (state, policy) =>
  (policy?.rules.some((rule) => rule.wait) ?? false) &&
  drawAnswer(state.replicas, "limiter", state, (replicas) => {
    const waiting = replicas.flatMap((r) => (r.silent ? [] : (r.waiting ?? [])));
    if (waiting.length === 0) return empty("Nobody is waiting", "A call over a rule with a wait is given a turn.");
    return [
      table(
        "turns",
        waiting.toSorted((a, b) => Date.parse(b.turn) - Date.parse(a.turn)),
        [
          { title: "Caller", cell: (w) => withDetails(callerLink(w) || "(unnamed)", joinFacts(w.tenant, w.resource)) },
          { title: "Its last turn", kind: "number", cell: (w) => `in ${timeLeft(state.now, w.turn)}` },
        ],
      ),
      note("The callers with the longest waits, from each limiter."),
    ];
  });

/** Returns false if the policy has no cooldowns. @type {(state: State, policy?: Policy) => Content} */
export const cooldowns = (state, policy) =>
  (policy?.rules.some((rule) => rule.cooldown) ?? false) &&
  drawAnswer(state.cooldowns, "limiter", state, ({ cooldowns, total }) => {
    if (total === 0) return empty("Nobody is in a cooldown", "A caller that ignores its waits is shut out for a time.");
    const caller = (/** @type {Cooldown} */ c) => {
      return withDetails(callerLink(c) || c.counter, joinFacts(c.rule, `step ${c.step}`, c.shadow && "shadow"));
    };
    return [
      table("cooldowns", cooldowns, [
        { title: "Caller", cell: caller },
        { title: "Ends", kind: "number", cell: (c) => `in ${timeLeft(state.now, c.until)}` },
      ]),
      note(
        "They kept calling after they were told to wait.",
        total > cooldowns.length && ` These are the newest of ${count(total)}.`,
      ),
    ];
  });

/** Every replica has the same factors, so any that answers will do. @type {(replicas: Replica[]) => Adaptation[]} */
const adaptations = (replicas) => replicas.find((replica) => !replica.silent && replica.adaptive)?.adaptive ?? [];

/** Returns false if the policy has no adaptive limits. @type {(state: State) => Content} */
export const adaptive = (state) =>
  adaptations(state.replicas.data ?? []).length > 0 &&
  drawAnswer(state.replicas, "limiter", state, (replicas) => [
    table(
      "adaptive",
      adaptations(replicas).toSorted((a, b) => a.factor - b.factor),
      [
        { title: "Service", cell: (a) => withDetails(a.service, joinFacts(a.rules.join(", "), a.cause)) },
        { title: "Limits", kind: "graphic", cell: (a) => meter(a.factor, a.factor < 1 ? "warn" : "plain") },
        {
          title: "In force",
          kind: "number",
          cell: (a) => withDetails(percent(a.factor), a.since && `for ${elapsed(a.since, state.now)}`),
        },
      ],
    ),
    note("These limits fall while their service is slow or failing, and rise as it recovers."),
  ]);
