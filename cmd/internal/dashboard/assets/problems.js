// Works out what is wrong: the firing alerts, and what the dashboard can see for itself.

/** @import { Alert, Bucket, BucketProblem, Severity, State } from "./messages.js" */
import { problemsOfAlerts } from "./alerts.js";
import { current, isAwaited, isOld, restartAdvice } from "./answer.js";
import { count, elapsed, percent, plural, sum } from "./format.js";
import { adaptations } from "./protection.js";
import { describeParking, filterFlag } from "./webhooks.js";

/**
 * @typedef {object} Problem
 * @property {string} key It stays the same from one refresh to the next.
 * @property {Severity} severity
 * @property {string} title
 * @property {string} text
 * @property {string} [subject] The part of Weir that it is about, as an alert's link names it.
 * @property {string[]} [names] Whom it concerns. Each is linked to its page.
 * @property {string} [facts] Shown beside the title.
 * @property {string} [command] What to run next.
 * @property {string} [dealtWith] What has been done about it.
 * @property {boolean} [silenced]
 */

/** @type {Severity[]} */
const WORST_FIRST = ["critical", "high", "medium", "low"];

/** How many tenants an item links to. */
const TENANTS_NAMED = 3;

/** @type {(severity: Severity, title: string, text: string, more?: Partial<Problem>) => Problem} */
const problem = (severity, title, text, more) => ({ key: title, severity, title, text, ...more });

/** @type {(problem: Problem) => boolean} */
export const isOpen = (problem) => !problem.dealtWith;

/** Says whether the list of processes already reports that a role has no replica. @type {(role: string, state: State) => boolean} */
const isReportedDown = (role, { roster, now }) =>
  current(roster, now)?.problems.some((missing) => missing.roles_down.includes(role)) ?? false;

/** @type {(state: State, firing: Alert[]) => Generator<Problem>} */
function* ofProcesses({ roster, now }, firing) {
  const known = current(roster, now);
  if (!known) {
    if (isAwaited(roster)) return;
    const why = roster.trouble === "not_allowed" ? roster.error : "No alerts role or limiter lists them";
    yield problem("medium", "Processes are not being watched", `${why}, so one could be dead without showing here.`);
    return;
  }
  for (const { process, roles_down, state, since, summary, dismiss } of known.problems) {
    const title =
      roles_down.length > 0
        ? `The ${new Intl.ListFormat("en-GB").format(roles_down)} ${roles_down.length === 1 ? "role is" : "roles are"} down`
        : `A process has ${state === "silent" ? "gone silent" : "stopped"}`;
    const canDismiss = dismiss.startsWith("weir dismiss");
    yield problem(
      roles_down.length > 0 ? "critical" : "medium",
      title,
      `${summary} ${canDismiss ? "If it is gone on purpose:" : "Next:"}`,
      {
        key: `process ${process}`,
        subject: process,
        facts: `for ${elapsed(since, now)}`,
        command: dismiss,
        silenced: firing.some((alert) => alert.subject === process && alert.silenced_until),
      },
    );
  }
  for (const { role, process, state, problem: cause } of known.replicas) {
    if (
      cause &&
      state === "running" &&
      !firing.some((alert) => alert.alert === "role_failing" && alert.subject === role)
    ) {
      yield problem("high", `The ${role} role cannot work`, `In process ${process}: ${cause}`, {
        key: `${role} ${process}`,
        subject: role,
      });
    }
  }
  if (known.not_stored) {
    yield problem("low", "The list of processes is not being stored", `A restart would lose it: ${known.not_stored}`);
  }
}

/** @type {(state: State, firing: Alert[]) => Generator<Problem>} */
function* ofLimiters(state, firing) {
  const { replicas, now } = state;
  if (replicas.trouble === "no_role" && !isReportedDown("limiter", state)) {
    const text = `Callers fail open or closed, as they are set to. ${restartAdvice("limiter", state)}`;
    yield problem("critical", "No limiter answers", text);
  } else if (replicas.trouble === "failed" && !isReportedDown("limiter", state)) {
    yield problem("critical", "No limiter answers", "They are stuck or overloaded. Next:", { command: "weir status" });
  }
  const live = current(replicas, now)?.filter((replica) => !replica.silent) ?? [];
  const failing = live.filter((replica) => !replica.store.up);
  if (failing.length > 0 && !firing.some((alert) => alert.alert === "store_down")) {
    const text = `${failing.length} of ${plural(live.length, "replica")} cannot use it, so each rule follows its on_store_failure. Next:`;
    yield problem("critical", "Redis is failing", text, { command: "weir status", subject: "redis" });
  }
  if (new Set(live.map((replica) => replica.policy)).size > 1) {
    const text = "That is normal during a rollout. If it lasts, look in their logs for a policy file that is wrong.";
    yield problem("medium", "Replicas have different policies", text);
  }
  if (live.length > 1 && live.some((replica) => replica.store.kind === "memory")) {
    const text =
      "A replica with counters in memory counts alone, so callers get more than their limit. Give each the same --redis.";
    yield problem("medium", "Replicas do not share their counters", text);
  }
  const split = live.find((replica) => replica.store.split)?.store.split;
  if (split) yield problem("critical", "The limiters do not work as one", `${split.nats ?? split.counts}.`);
  for (const { name, service, rules, factor, cause } of adaptations(live).filter(({ factor }) => factor < 1)) {
    const text = `${rules.join(", ")} ${rules.length === 1 ? "is" : "are"} at ${percent(factor)} to protect ${service}: ${cause}.`;
    yield problem("low", "Limits are lowered", text, { key: `adaptive ${name}` });
  }
}

/** @type {(state: State) => Generator<Problem>} */
function* ofGateways({ gateways, now }) {
  const all = current(gateways, now) ?? [];
  const upstream = all.find((gateway) => gateway.upstream?.up === false)?.upstream;
  if (upstream) yield problem("high", "The gateway cannot reach the app", `${upstream.url}: ${upstream.error}`);
  const keySet = all.find((gateway) => gateway.key_set?.up === false)?.key_set;
  if (keySet) {
    const text = `It goes on with the ${plural(keySet.keys, "key")} that it has. ${keySet.source}: ${keySet.error}`;
    yield problem("medium", "The gateway cannot fetch its token keys", text);
  }
}

/** Names whom a problem of some backlogs concerns. @type {(problem: BucketProblem) => Partial<Problem>} */
function concerning({ count: all, buckets }) {
  const named = buckets.slice(0, TENANTS_NAMED);
  const shared = named.filter((bucket) => !bucket.tenant).map((bucket) => `queue ${bucket.queue}`);
  return {
    names: [...new Set(named.flatMap((bucket) => bucket.tenant ?? []))],
    facts: [...shared, ...(all > named.length ? [`${count(all - named.length)} more`] : [])].join(", "),
  };
}

/** Narrows a command to the one backlog that has a problem. @type {(command: string, problem: BucketProblem) => string} */
const narrowed = (command, { count, buckets: [only] }) =>
  count === 1 && only ? `${command} ${filterFlag(only)}` : command;

/** @type {(state: State, firing: Alert[]) => Generator<Problem>} */
function* ofWebhooks(state, firing) {
  const { webhooks, roster, now } = state;
  const listed = current(roster, now)?.replicas.some((replica) => replica.role === "outbound");
  // The role is expected if the roster has it. If the roster cannot tell, it is expected once it has answered.
  const expected = listed ?? webhooks.data;
  const unanswered = webhooks.trouble === "failed" || (webhooks.trouble === "no_role" && expected);
  if (unanswered && !isReportedDown("outbound", state)) {
    const advice = webhooks.trouble === "failed" ? "See its log." : restartAdvice("outbound", state);
    yield problem("high", "The outbound role does not answer", `Webhooks may not be leaving. ${advice}`);
  }
  const { paused, parked, dead } = current(webhooks, now)?.problems ?? {};
  if (paused) {
    const text = `Nothing leaves ${plural(paused.count, "backlog")}: the rate is zero, or the policy has lost the queue. Next:`;
    yield problem("medium", "Webhooks are paused", text, {
      ...concerning(paused),
      command: narrowed("weir webhook queues", paused),
    });
  }
  const parking = parked?.buckets[0]?.parked;
  if (parked && parking) {
    const text = `${parked.count > 1 ? `In the worst of ${count(parked.count)} backlogs: ` : ""}${describeParking(parking, now)}`;
    yield problem("low", "Webhooks are parked", text, concerning(parked));
  }
  const isAlerted = (/** @type {Bucket} */ bucket) =>
    firing.some((alert) => alert.alert === "dead_letters" && (bucket.tenant ?? alert.subject) === alert.subject);
  const buckets = dead?.buckets.filter((bucket) => !isAlerted(bucket)) ?? [];
  const unalerted = { count: (dead?.count ?? 0) - (dead?.buckets.length ?? 0) + buckets.length, buckets };
  if (unalerted.count > 0) {
    const text = `Webhooks of ${plural(unalerted.count, "backlog")} were given up, and are kept. Next:`;
    yield problem("low", "There are dead letters", text, {
      ...concerning(unalerted),
      command: narrowed("weir webhook dead", unalerted),
    });
  }
}

/** @type {(state: State) => Generator<Problem>} */
function* ofAlerting(state) {
  const { alerts, now } = state;
  if (alerts.trouble === "not_allowed" || isReportedDown("alerts", state)) return;
  if (alerts.trouble === "no_role") {
    const text = `Nobody is paged, and this list lacks the alerts. ${restartAdvice("alerts", state)}`;
    yield problem("medium", "The alerts role is not running", text);
  } else if (isOld(alerts, now)) {
    yield problem(
      "medium",
      "The alerts role does not answer",
      "This list lacks the alerts until it does. See its log.",
    );
  }
}

/** A request that NATS denies says nothing about the role, but the list may then lack a problem. @type {(state: State) => Generator<Problem>} */
function* ofPermissions({ replicas, alerts, webhooks }) {
  const denied = [replicas, alerts, webhooks].find((answer) => answer.trouble === "not_allowed");
  if (denied) {
    const text = `${denied.error}. Open the dashboard of a limiter, or add that to this process’s NATS user.`;
    yield problem("low", "This page cannot see the whole deployment", text);
  }
}

/** Counts the alerts that are firing, but are neither listed nor part of a storm. @type {(state: State) => number} */
export function unlistedAlerts({ alerts, now }) {
  const { firing = [], firing_total = 0 } = current(alerts, now) ?? {};
  const inStorms = sum(firing.map((alert) => (alert.group ? (alert.count ?? 0) : 0)));
  const listedMembers = firing.filter((alert) => alert.held === "grouped").length;
  return Math.max(firing_total - firing.length - Math.max(inStorms - listedMembers, 0), 0);
}

/** The worst comes first, then what is silenced, then what has been dealt with. @type {(problems: Problem[]) => Problem[]} */
export function worstFirst(problems) {
  const rank = (/** @type {Problem} */ p) =>
    WORST_FIRST.indexOf(p.severity) + WORST_FIRST.length * (p.dealtWith ? 2 : p.silenced ? 1 : 0);
  return problems.toSorted((a, b) => rank(a) - rank(b));
}

/** @type {(state: State) => Problem[]} */
export function problemsOf(state) {
  if (state.replicas.trouble === "no_nats") {
    const text =
      "This process cannot reach it, so the panels show what was last known. Check the NATS servers and the way to them.";
    return [problem("critical", "NATS does not answer", text)];
  }
  const firing = current(state.alerts, state.now)?.firing ?? [];
  // The list of processes says all that replica_silent does, and says it sooner.
  const shown = current(state.roster, state.now) ? firing.filter(({ alert }) => alert !== "replica_silent") : firing;
  return worstFirst([
    ...ofProcesses(state, firing),
    ...ofLimiters(state, firing),
    ...problemsOfAlerts(shown, state),
    ...ofGateways(state),
    ...ofWebhooks(state, firing),
    ...ofAlerting(state),
    ...ofPermissions(state),
  ]);
}
