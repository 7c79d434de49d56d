// The top of the page: what needs attention, and the key figures.

/** @import { Content } from "./dom.js" */
/** @import { Problem, Severity, State, Tone, Webhooks } from "./messages.js" */
import { command, offer } from "./command.js";
import { html, selectedNode, tag } from "./dom.js";
import { compact, count, elapsed, joinFacts, localTimes, percent, sum, timeLeft, wait } from "./format.js";
import { link } from "./links.js";
import { badge, collapse, current, note } from "./parts.js";

/** @type {Record<Severity, Tone>} */
const TONES = { critical: "bad", high: "bad", medium: "warn", low: "plain" };

/** @type {(problem: Problem) => string} */
const keyOf = ({ name, subject = "" }) => `${name} ${subject}`.trim();

/** @type {(problem: Problem, now: string) => Element} */
function problemItem(problem, now) {
  const { name, severity, title, text, about = [], since, firing, silenced_until, dealt_with } = problem;
  return html(
    "li",
    { "data-key": keyOf(problem) },
    dealt_with ? badge("good", "Dealt with") : badge(silenced_until ? "plain" : TONES[severity], severity),
    tag("h3", title),
    tag(
      "span.details",
      about.map((search, i) => [link(search, search.replace(/^tenant:/, "")), i + 1 < about.length ? ", " : " · "]),
      joinFacts(
        name,
        since && `for ${elapsed(since, now)}`,
        silenced_until ? `silenced for another ${timeLeft(now, silenced_until)}` : !firing && "not paged",
      ),
    ),
    tag(
      "p",
      localTimes(text),
      " ",
      dealt_with && tag("strong", localTimes(dealt_with)),
      problem.command && command(problem.command),
    ),
  );
}

/** @type {(name: string, problems: Problem[], now: string) => Content} */
export function problemList(name, problems, now) {
  const [first, button] = collapse(name, problems, 4);
  // The item in which the reader is selecting a command stays, even if new ones push it down.
  const selected = selectedNode();
  const selectedKey = (selected instanceof Element ? selected : selected?.parentElement)?.closest("li")?.dataset.key;
  const items = problems.filter((p) => first.includes(p) || keyOf(p) === selectedKey).map((p) => problemItem(p, now));
  return items.length > 0 && [tag("ul.problems", items), button];
}

/** @type {(state: State) => Content} */
export function attention({ headline, problems, alerts, now }) {
  const silences = current(alerts)?.silences.map(
    (s) =>
      `${s.alert}${s.subject ? ` of ${s.subject}` : ""} for another ${timeLeft(now, s.until)}${s.reason ? ` (${s.reason})` : ""}`,
  );
  return [
    problemList("problems", problems, now),
    headline.text && note(headline.text),
    silences && silences.length > 0 && note(`Silenced: ${silences.join("; ")}.`),
  ];
}

/** Returns false once a check has been sent. @type {(state: State) => Content} */
export const firstChecks = ({ first_checks }) => first_checks?.map(offer) ?? false;

/** @typedef {{label: string, unit?: string, text?: string, tone?: Tone}} Figure */

/** @type {(title: string, target: string, figure: Figure | undefined) => Element} */
function tile(title, target, { label, unit, text, tone = "plain" } = { label: "–", text: "not known" }) {
  const figure = tag("span.value", label, unit && tag("small", unit));
  return html(`a.figure.${tone}`, { href: target }, tag("span.title", title), figure, tag("span.details", text));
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
export function figures({ traffic, replicas, webhooks, store }) {
  const rate = (/** @type {"allowed" | "refused" | "degraded"} */ kind) =>
    sum(traffic.services.map((s) => s.rate[kind]));
  const [allowed, refused, degraded] = [rate("allowed"), rate("refused"), rate("degraded")];
  // A rate needs two polls, and a process that has just started has made only one.
  const known = traffic.since === traffic.until ? undefined : current(replicas);
  const allowedText = degraded > 0 ? `${compact(degraded)}/s decided without Redis` : "over the last 10 s";
  const refusedText = `${percent(refused / (allowed + refused) || 0)} of checks`;
  const queues = current(webhooks);
  const waiting = queues && {
    label: count(queues.total.pending + queues.total.retrying),
    text: joinFacts(drainSummary(queues), `${count(queues.total.dead)} dead`),
  };
  return [
    tile("Allowed", "#traffic", known && { label: compact(allowed), unit: "/s", text: allowedText }),
    tile("Refused", "#traffic", known && { label: compact(refused), unit: "/s", text: refusedText }),
    tile("Webhooks waiting", "#backlogs", waiting),
    tile("Store", "#replicas", store),
  ];
}
