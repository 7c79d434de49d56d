// The page of a tenant, a user, a fingerprint or an address.

/** @import { Content } from "./dom.js" */
/** @import { Hits, Policy, Queues, State, SubjectPage } from "./messages.js" */
/** @import { Tone } from "./parts.js" */
import { problemOfAlert } from "./alerts.js";
import { drawAnswer } from "./answer.js";
import { changeDetails, changeTable, describeChange } from "./changes.js";
import { command, flag, lastArgument } from "./command.js";
import { html, tag } from "./dom.js";
import { count, duration, elapsed, joinFacts, plural, sum, timeLeft } from "./format.js";
import { link } from "./links.js";
import { problemList } from "./overview.js";
import { badge, empty, note, table, withDetails } from "./parts.js";
import { worstFirst } from "./problems.js";
import { moreRoom } from "./room.js";
import { isSpent, usageCharts, usageTable } from "./usage.js";
import { backlogTable, hasBacklog, letterTable } from "./webhooks.js";

/** The audit log is searched every 10 s, and the history of use is read every 5 minutes. Older answers are marked. */
const HITS_OLD_MS = 60_000;
const HISTORY_OLD_MS = 6 * 60_000;

/** How many cooldowns the top of a tenant's page describes. */
const COOLDOWNS_DESCRIBED = 3;

/** @type {(kind: string, name: string, tone: Tone, content: Content) => Element} */
export const headPanel = (kind, name, tone, content) =>
  html(
    "section.panel.wide.head",
    { "data-tone": tone },
    tag("h2.subject-title", tag("small", kind), " ", name),
    tag("div.body", content),
  );

/** @type {(name: string, title: string, content: Content) => Content} */
const panel = (name, title, content) =>
  content && html("section.panel", { "data-key": name }, tag("h2", title), tag("div.body", content));

/** @typedef {{tone: Tone, label: string, text: Content}} Finding */

/** Says what stops or slows the subject now, the most serious first. @type {(page: SubjectPage, state: State) => Generator<Finding>} */
function* findings({ kind, changes, cooldowns, usage, hits, listed, webhooks }, { now, alerts }) {
  for (const block of changes?.data?.filter((change) => change.kind === "block") ?? []) {
    yield { tone: "bad", label: "Blocked", text: [describeChange(block), ` ${changeDetails(block, now, true)}`] };
  }
  const { cooldowns: own = [], total = 0 } = cooldowns?.data ?? {};
  for (const { rule, principal, ip, step, until, counter, shadow } of own.slice(0, COOLDOWNS_DESCRIBED)) {
    const caller = principal ?? ip;
    const text = [
      caller && kind === "tenant" ? link(caller) : "It",
      ` ignored the waits of ${rule}, which ${shadow ? "would shut" : "shuts"} it out for another ${timeLeft(now, until)} (step ${step}). `,
      "Once the caller is mended: ",
      command(`weir cooldown lift ${lastArgument(counter)}`),
    ];
    yield { tone: shadow ? "plain" : kind === "tenant" ? "warn" : "bad", label: "Cooldown", text };
  }
  if (total > COOLDOWNS_DESCRIBED) {
    yield {
      tone: "warn",
      label: "Cooldown",
      text: [`${count(total - COOLDOWNS_DESCRIBED)} more: `, command("weir cooldown list")],
    };
  }
  const spent = usage?.data?.usage.filter(isSpent) ?? [];
  if (spent.length > 0) {
    yield {
      tone: "bad",
      label: "At its limit",
      text: `It has nothing left of ${spent.map(({ rule }) => rule).join(", ")}.`,
    };
  }
  const [most] = hits?.data?.rules ?? [];
  if (hits?.data && most) {
    const times = plural(sum(hits.data.rules.map((rule) => rule.count)), "time");
    const text = `${hits.data.at_least ? "At least " : ""}${times} in the last ${duration(hits.data.window_ms)}, most often by ${most.name || "a block"}.`;
    yield { tone: "warn", label: "Refused", text };
  } else if (listed) {
    const text = `${plural(listed.hits, "time")} in the last ${duration(alerts.data?.principals_window_ms ?? 0)}, most recently by ${listed.rule}.`;
    yield { tone: "warn", label: "Refused", text };
  }
  if (webhooks?.data?.buckets.some((bucket) => hasBacklog(bucket) && (bucket.paused || bucket.parked))) {
    yield { tone: "warn", label: "Webhooks", text: "Some of its webhooks are not leaving." };
  }
}

/** What to say when there is no finding. It vouches only for what was answered. @type {(page: SubjectPage) => Finding} */
function noFinding({ changes, cooldowns, usage, known }) {
  const isComplete = [changes, cooldowns, usage].every((answer) => !answer || (answer.data && !answer.trouble));
  if (!isComplete) return { tone: "plain", label: "Unknown", text: "Not every part of the deployment has answered." };
  if (!known)
    return { tone: "plain", label: "No trace", text: "It is not blocked, and no recent use of it was found." };
  return usage
    ? { tone: "good", label: "Not limited", text: "No block or cooldown is in force, and every limit has room." }
    : { tone: "plain", label: "Not blocked", text: "No block or cooldown is in force." };
}

/** @type {(page: SubjectPage, state: State, policy?: Policy) => Element} */
function head(page, state, policy) {
  const [worst = noFinding(page), ...others] = findings(page, state);
  const items = [worst, ...others].map(({ tone, label, text }) =>
    html("li", { "data-key": label }, badge(tone, label), " ", text),
  );
  const room = moreRoom(page, policy);
  if (room) items.push(html("li", { "data-key": "room" }, badge("plain", "More room"), " ", room));
  const kind =
    page.name.includes("/") && page.kind === "address" ? "Network" : page.kind.replace(/^./, (c) => c.toUpperCase());
  return headPanel(kind, page.name, worst.tone, [
    tag("ul.standing", items),
    problemList("own problems", worstFirst(page.alerts?.map((alert) => problemOfAlert(alert, state)) ?? [])),
    page.tenant && note("Its latest hit was in tenant ", link(page.tenant), "."),
  ]);
}

/** @type {(page: SubjectPage, state: State, policy?: Policy) => Content} */
const plan = ({ plan = {}, changes = {} }, state, policy) =>
  drawAnswer(changes, "limiter", state, (changes) => {
    const live = changes.find(({ kind, tier = "" }) => kind === "tier" && (!policy || tier in policy.tiers));
    const cycleDay = live?.cycle_day ?? plan.cycle_day;
    const ownLimits = Object.entries(plan.limits ?? {}).map(([rule, limit]) => `${rule} ${limit}`);
    const tier = joinFacts(
      live ? "set live" : plan.tier && "from the policy",
      Boolean(cycleDay) && `months begin on day ${cycleDay}`,
    );
    return [
      tag("div", withDetails(`Tier ${live?.tier ?? plan.tier ?? "default"}`, tier)),
      ownLimits.length > 0 && tag("div.details", `Its own limits in the policy: ${ownLimits.join(", ")}`),
      changes.length > 0
        ? tag("div.below", changeTable("own changes", changes, state.now))
        : note("It has no live changes."),
    ];
  });

/** @type {(page: SubjectPage, hits: Hits, now: string) => Content} */
function hitTables({ kind }, { rules, principals, window_ms }, now) {
  const window = duration(window_ms);
  if (rules.length === 0) return empty("No hits", `The audit log has no refusal of it in the last ${window}.`);
  return [
    table("hit rules", rules, [
      {
        title: "Rule",
        cell: (r) => withDetails(r.name || "(a block)", joinFacts(`last ${elapsed(r.latest, now)} ago`, r.resource)),
      },
      { title: "Hits", kind: "number", cell: (r) => count(r.count) },
    ]),
    kind === "tenant" &&
      principals.length > 0 &&
      table(
        "hit principals",
        principals,
        [
          { title: "Principal", cell: (p) => link(p.name) },
          { title: "Hits", kind: "number", cell: (p) => count(p.count) },
        ],
        3,
      ),
    note(`Refusals in the last ${window}, from the audit log.`),
  ];
}

/** @type {(queues: Queues, now: string) => Content} */
function backlog({ buckets }, now) {
  const waiting = buckets.filter(hasBacklog);
  return waiting.length > 0 ? backlogTable("own backlogs", waiting, now) : empty("No webhook is waiting");
}

/** @type {(tenant: string, queues: Queues, now: string) => Content} */
function deadLetters(tenant, { letters = [], total }, now) {
  if (letters.length === 0) return empty("No dead letters");
  return [
    letterTable("own letters", letters, now),
    note(
      total.dead > letters.length && `These are the oldest of ${count(total.dead)}. `,
      "Once the receiver works again: ",
      command(`weir webhook replay ${flag("--tenant", tenant)}`),
    ),
  ];
}

/** Why a kind of subject has no figures of use. @type {Record<string, string>} */
const WHY_NO_USAGE = {
  fingerprint:
    "Weir keeps only the fingerprint, and finding a counter takes the id itself. If you have the id, use Explain.",
  address: "Limits are counted for each address. Search for one of them.",
};

/** @type {(page: SubjectPage, state: State, policy?: Policy) => Content} */
export function callerPage(page, state, policy) {
  const { kind, name, usage, usage_history, hits, webhooks } = page;
  const { now } = state;
  return [
    head(page, state, policy),
    panel(
      "usage",
      "Use of each limit",
      usage
        ? drawAnswer(usage, "limiter", state, (reply) => usageTable(page, reply.usage, now, policy))
        : empty("Its use cannot be looked up", WHY_NO_USAGE[kind]),
    ),
    panel(
      "hits",
      "Recent hits",
      hits && drawAnswer(hits, "audit", state, (data) => hitTables(page, data, now), HITS_OLD_MS),
    ),
    panel(
      "history",
      "Usage history",
      usage_history &&
        drawAnswer(usage_history, "usage", state, (data) => usageCharts(data, usage_history.at ?? now), HISTORY_OLD_MS),
    ),
    panel("plan", "Plan and live changes", kind === "tenant" && plan(page, state, policy)),
    panel(
      "backlog",
      "Webhook backlog",
      webhooks && drawAnswer(webhooks, "outbound", state, (data) => backlog(data, now)),
    ),
    panel(
      "dead",
      "Dead letters",
      webhooks && drawAnswer(webhooks, "outbound", state, (data) => deadLetters(name, data, now)),
    ),
  ];
}
