// The page of a tenant, a user, a fingerprint or an address.

/** @import { Content } from "./dom.js" */
/** @import { Call, Calls, Hits, Key, Queues, State, SubjectPage, Tone } from "./messages.js" */
import { changeTable } from "./changes.js";
import { command, offer } from "./command.js";
import { html, tag } from "./dom.js";
import { drawExplained } from "./explain.js";
import { count, duration, elapsed, joinFacts, localTimes, timeLeft } from "./format.js";
import { explainLink, fieldsOf, link, tenantLink } from "./links.js";
import { problemList } from "./overview.js";
import { badge, collapse, drawAnswer, empty, note, table, withDetails } from "./parts.js";
import { callerLink } from "./protection.js";
import { spend, usageCharts, usageTable } from "./usage.js";
import { backlogTable, hasBacklog, letterTable } from "./webhooks.js";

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
  content &&
  html(
    name === "calls" ? "section.panel.wide" : "section.panel",
    { "data-key": name },
    tag("h2", title),
    tag("div.body", content),
  );

/** @type {(page: SubjectPage, state: State) => Element} */
function head({ kind, name, findings = [], problems = [], keys }, { now }) {
  const key = kind === "fingerprint" ? keys?.data?.keys[0] : undefined;
  const title = key
    ? "Key"
    : name.includes("/") && kind === "address"
      ? "Network"
      : kind.replace(/^./, (c) => c.toUpperCase());
  const items = findings.map(({ tone, label, text = "" }) =>
    html("li", { "data-key": label }, badge(tone, label), " ", localTimes(text)),
  );
  return headPanel(title, joinFacts(name, key?.name), findings[0]?.tone ?? "plain", [
    tag("ul.standing", items),
    problemList("own problems", problems, now),
  ]);
}

/** A token or a key is shown only as a fingerprint, which Explain cannot take. @type {(call: Call, now: string) => Element} */
function drawCall({ at, was_refused, check, lease, principal, explained, unjudged, offers = [] }, now) {
  const { resource, tenant, token, api_key, cost, ...others } = check;
  const fields = fieldsOf(cost === 1 ? others : { ...others, cost })
    .filter(([name, value]) => `${name}:${value}` !== principal)
    .map((field) => field.join(" "));
  const asked = `${was_refused ? "refused" : "allowed"} ${elapsed(at, now)} ago`;
  return html(
    "div.call",
    { "data-key": `${principal} ${resource}` },
    tag(
      "div",
      withDetails(resource || "(not kept)", [
        principal && [link(principal), " · "],
        tenant && ["tenant ", tenantLink(tenant), " · "],
        joinFacts(...fields, lease && "a lease", asked),
        explained && !token && !api_key && [" · ", explainLink(check, lease)],
      ]),
      offers.map(offer),
    ),
    tag("div", explained ? drawExplained(explained, now) : note(`It cannot be judged: ${unjudged}.`)),
  );
}

/** @type {(calls: Calls, now: string) => Content} */
function callList({ calls, total }, now) {
  const [shown, button] = collapse("calls", calls, 2);
  const more = total > calls.length && note(`There are at least ${count(total)}. Any that were refused come first.`);
  return [shown.map((call) => drawCall(call, now)), button, more];
}

/** @type {(page: SubjectPage, state: State) => Content} */
function plan({ kind, plan = {}, changes = {}, calls, cooldowns }, state) {
  const terms = kind === "tenant" ? calls?.data : undefined;
  const ownLimits = Object.entries(plan.limits ?? {}).map(([rule, limit]) => `${rule} ${limit}`);
  const shutOut = cooldowns?.data?.cooldowns ?? [];
  if (kind !== "tenant" && !changes.data?.length && shutOut.length === 0) return false;
  return [
    terms &&
      tag(
        "div",
        withDetails(
          `Tier ${terms.tier ?? "default"}`,
          terms.cycle_day !== undefined && `months begin on day ${terms.cycle_day}`,
        ),
      ),
    ownLimits.length > 0 && tag("div.details", `Its own limits in the policy: ${ownLimits.join(", ")}`),
    drawAnswer(changes, "limiter", state, (own) =>
      own.length > 0 ? tag("div.below", changeTable("own changes", own, state.now)) : note("It has no live changes."),
    ),
    shutOut.length > 0 &&
      table("own cooldowns", shutOut, [
        { title: "Cooldown", cell: (c) => withDetails(callerLink(c), joinFacts(c.rule, `step ${c.step}`, c.counter)) },
        { title: "Ends", kind: "number", cell: (c) => `in ${timeLeft(state.now, c.until)}` },
      ]),
  ];
}

/** @type {(keys: {keys: Key[], next?: string}, now: string) => Content} */
function keyTable({ keys, next }, now) {
  const standing = (/** @type {Key} */ { revoked, expires }) => {
    if (revoked) return badge("bad", "revoked");
    if (!expires) return "valid";
    return Date.parse(expires) > Date.parse(now) ? `ends in ${timeLeft(now, expires)}` : badge("warn", "expired");
  };
  const facts = (/** @type {Key} */ k) =>
    joinFacts(k.id, k.start && `${k.start}…`, k.tenant, k.user, k.tier && `tier ${k.tier}`);
  return [
    table("keys", keys, [
      { title: "Key", cell: (k) => withDetails(link(`api_key:${k.id}`, k.name ?? k.id), facts(k)) },
      { title: "State", kind: "number", cell: standing },
    ]),
    next && note("These are the oldest. For all: ", command("weir key list")),
  ];
}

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

/** @type {(queues: Queues, now: string) => Content} */
function deadLetters({ letters = [], total, replay }, now) {
  if (letters.length === 0) return empty(replay ? "No dead letters" : "They cannot be listed");
  return [
    letterTable("own letters", letters, now),
    note(
      total.dead > letters.length && `These are the oldest of ${count(total.dead)}. `,
      "Once the receiver works again: ",
      replay && command(replay),
    ),
  ];
}

/** @type {(page: SubjectPage, state: State) => Content} */
export function callerPage(page, state) {
  const { kind, calls = {}, keys, usage_history: history, hits, webhooks } = page;
  const { now } = state;
  const lastCalls = calls.data?.total !== 0 && drawAnswer(calls, "limiter", state, (data) => callList(data, now));
  return [
    head(page, state),
    panel("calls", "What it last asked, and the answer now", lastCalls),
    panel(
      "usage",
      "Use of each limit",
      drawAnswer(calls, "limiter", state, (data) => usageTable(kind, data, now)),
    ),
    panel("hits", "Recent hits", hits && drawAnswer(hits, "audit", state, (data) => hitTables(page, data, now))),
    panel(
      "history",
      "Usage history",
      history && drawAnswer(history, "usage", state, (data) => usageCharts(data, history.at ?? now)),
    ),
    panel("spend", "Spend by model", history?.data?.spend && spend(history, state)),
    panel("plan", kind === "tenant" ? "Plan and live changes" : "Blocks and cooldowns", plan(page, state)),
    panel(
      "keys",
      "Keys",
      keys?.data?.keys.length !== 0 && keys && drawAnswer(keys, "limiter", state, (data) => keyTable(data, now)),
    ),
    panel(
      "backlog",
      "Webhook backlog",
      webhooks && drawAnswer(webhooks, "outbound", state, (data) => backlog(data, now)),
    ),
    panel(
      "dead",
      "Dead letters",
      webhooks && drawAnswer(webhooks, "outbound", state, (data) => deadLetters(data, now)),
    ),
  ];
}
