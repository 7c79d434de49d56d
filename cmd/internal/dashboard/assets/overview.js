// The top of the page: what needs attention, and the key figures.

/** @import { Content } from "./dom.js" */
/** @import { Severity, State, Webhooks } from "./messages.js" */
/** @import { Tone } from "./parts.js" */
/** @import { Problem } from "./problems.js" */
import { current, isAwaited } from "./answer.js";
import { command } from "./command.js";
import { html, selectedNode, tag } from "./dom.js";
import { compact, count, joinFacts, percent, plural, sum, timeLeft, wait } from "./format.js";
import { linkList } from "./links.js";
import { badge, collapse, note } from "./parts.js";
import { isOpen, unlistedAlerts } from "./problems.js";

/** @type {Record<Severity, Tone>} */
const TONES = { critical: "bad", high: "bad", medium: "warn", low: "plain" };

/** @type {(problem: Problem) => Tone} */
const toneOf = (problem) => (problem.dealtWith ? "good" : problem.silenced ? "plain" : TONES[problem.severity]);

/** The headline. It says that all is well only once every role has been heard from. @type {(state: State, problems: Problem[]) => {tone: Tone, text: string}} */
export function verdict(state, problems) {
  const open = problems.filter(isOpen);
  const [worst] = open;
  if (worst) {
    return {
      tone: toneOf(worst),
      text: `${plural(open.length, "thing")} ${open.length === 1 ? "needs" : "need"} attention`,
    };
  }
  if ([state.replicas, state.roster, state.alerts, state.webhooks, state.gateways].some(isAwaited)) {
    return { tone: "plain", text: "Asking the deployment…" };
  }
  return unlistedAlerts(state) > 0
    ? { tone: "warn", text: "More alerts are firing than can be listed" }
    : { tone: "good", text: "Nothing needs attention" };
}

/** @type {(name: string, problems: Problem[]) => Content} */
export function problemList(name, problems) {
  const [first, button] = collapse(name, problems, 4);
  // The item in which the reader is selecting a command stays, even if new ones push it down.
  const selected = selectedNode();
  const selectedKey = (selected instanceof Element ? selected : selected?.parentElement)?.closest("li")?.dataset.key;
  const items = problems
    .filter((problem) => first.includes(problem) || problem.key === selectedKey)
    .map((problem) =>
      html(
        "li",
        { "data-key": problem.key },
        badge(
          toneOf(problem),
          problem.dealtWith ? "Dealt with" : problem.severity.replace(/^./, (c) => c.toUpperCase()),
        ),
        tag("h3", problem.title),
        tag(
          "span.details",
          problem.names && linkList(problem.names),
          problem.names?.length && problem.facts ? " · " : "",
          problem.facts,
        ),
        tag(
          "p",
          problem.text,
          " ",
          problem.dealtWith && tag("strong", problem.dealtWith),
          problem.command && command(problem.command),
        ),
      ),
    );
  return items.length > 0 && [tag("ul.problems", items), button];
}

/** @type {(state: State, problems: Problem[]) => Content} */
export function attention(state, problems) {
  const status = current(state.alerts, state.now);
  const unlisted = unlistedAlerts(state);
  const silences = status?.silences.map(
    (s) =>
      `${s.alert}${s.subject ? ` of ${s.subject}` : ""} for another ${timeLeft(state.now, s.until)}${s.reason ? ` (${s.reason})` : ""}`,
  );
  return [
    problemList("problems", problems),
    problems.length === 0 &&
      verdict(state, problems).tone === "good" &&
      note("No alert is firing, and every process that Weir knows of is running."),
    unlisted > 0 && note(`${count(unlisted)} more alerts are firing than can be listed.`),
    status?.catching_up && note("The alerts role is still catching up on events, so its counts may be low."),
    silences && silences.length > 0 && note(`Silenced: ${silences.join("; ")}.`),
  ];
}

/** @typedef {{value: string, unit?: string, details: string, tone?: Tone}} Figure */

/** @type {Figure} */
const UNKNOWN = { value: "–", details: "no answer" };

/** @type {(title: string, target: string, figure: Figure | undefined) => Element} */
function tile(title, target, { value, unit, details, tone = "plain" } = UNKNOWN) {
  const figure = tag("span.value", value, unit && tag("small", unit));
  return html(`a.figure.${tone}`, { href: target }, tag("span.title", title), figure, tag("span.details", details));
}

/** @type {(webhooks: Webhooks) => string | false} */
function drainSummary({ buckets, omitted, problems }) {
  if (problems?.parked) return "some are parked";
  if (problems?.paused) return "some are paused";
  const longest = Math.max(0, ...buckets.map((bucket) => bucket.drain_ms));
  const isLowerBound = omitted > 0 || buckets.some((bucket) => bucket.drain_at_least);
  return longest > 0 && `${isLowerBound ? "at least " : ""}${wait(longest)} to drain`;
}

/** @type {(state: State) => Content} */
export function figures({ traffic, replicas, webhooks, now }) {
  const rate = (/** @type {"allowed" | "refused" | "degraded"} */ kind) =>
    sum(traffic.services.map((s) => s.rate[kind]));
  const [allowed, refused, degraded] = [rate("allowed"), rate("refused"), rate("degraded")];
  const live = current(replicas, now)?.filter((replica) => !replica.silent);
  const failing = live?.filter((replica) => !replica.store.up).length;
  // A rate needs two polls, and a process that has just started has made only one.
  const ratesKnown = traffic.since === traffic.until ? undefined : live;
  const queues = current(webhooks, now);
  return [
    tile(
      "Allowed",
      "#traffic",
      ratesKnown && {
        value: compact(allowed),
        unit: "/s",
        details: degraded > 0 ? `${compact(degraded)}/s decided without Redis` : "over the last 10 s",
      },
    ),
    tile(
      "Refused",
      "#traffic",
      ratesKnown && {
        value: compact(refused),
        unit: "/s",
        details: `${percent(refused / (allowed + refused) || 0)} of checks`,
      },
    ),
    tile(
      "Webhooks waiting",
      "#backlogs",
      queues && {
        value: count(queues.total.pending + queues.total.retrying),
        details: joinFacts(drainSummary(queues), `${count(queues.total.dead)} dead`),
      },
    ),
    tile(
      "Store",
      "#replicas",
      live && {
        value: failing ? "Failing" : "Healthy",
        tone: failing ? "bad" : "good",
        details: failing
          ? `on ${failing} of ${plural(live.length, "replica")}`
          : `${live.every((r) => r.store.kind === "redis") ? "Redis" : "in memory"}, ${plural(live.length, "replica")}`,
      },
    ),
  ];
}
