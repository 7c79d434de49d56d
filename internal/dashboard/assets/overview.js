// The top of the page: what needs attention, and the key figures.

/** @import { Content } from "./dom.js" */
/** @import { Severity, State } from "./messages.js" */
/** @import { Tone } from "./parts.js" */
/** @import { Problem } from "./problems.js" */
import { html, tag } from "./dom.js";
import { between, brief, count, counted, duration, percent, sum } from "./format.js";
import { badge, command, current, fold, note } from "./parts.js";

/** @type {Record<Severity, Tone>} */
const TONES = { critical: "bad", high: "bad", medium: "warn", low: "plain" };

/** @type {(problem: Problem) => Tone} */
const toneOf = (problem) => (problem.silenced ? "plain" : TONES[problem.severity]);

/** @type {(problems: Problem[]) => {tone: Tone, text: string}} */
export function verdict(problems) {
  const [worst] = problems;
  if (!worst) return { tone: "good", text: "Nothing needs attention" };
  const text = problems.length === 1 ? "1 thing needs attention" : `${count(problems.length)} things need attention`;
  return { tone: toneOf(worst), text };
}

/** @type {(state: State, problems: Problem[]) => Content} */
export function attention({ alerts, now }, problems) {
  const status = current(alerts, now);
  const unlisted = status ? status.firing_total - status.firing.length : 0;
  const [shown, button] = fold("problems", problems, 4);
  const items = shown.map((problem) =>
    tag(
      "li",
      badge(toneOf(problem), problem.severity),
      tag("h3", problem.title),
      tag("span.details", problem.aside),
      tag("p", problem.text, " ", problem.command && command(problem.command)),
    ),
  );
  const silences = status?.silences.map(
    (s) => `${s.alert}${s.subject ? ` of ${s.subject}` : ""} for another ${between(now, s.until)}`,
  );
  return [
    items.length > 0 ? tag("ul.problems", items) : note("No alert is firing, and the limiters and their store answer."),
    button,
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

/** @type {(state: State) => Content} */
export function figures({ traffic, replicas, webhooks, now }) {
  const rate = (/** @type {"allowed" | "refused" | "degraded"} */ kind) =>
    sum(traffic.services.map((s) => s.rate[kind]));
  const [allowed, refused, degraded] = [rate("allowed"), rate("refused"), rate("degraded")];
  const live = current(replicas, now)?.filter((replica) => !replica.silent);
  const failing = live?.filter((replica) => !replica.store.up).length;
  const held = current(webhooks, now);
  const drain = Math.max(0, ...(held?.buckets.map((bucket) => bucket.drain_ms) ?? []));
  return [
    tile(
      "Allowed",
      "#traffic",
      live && {
        value: brief(allowed),
        unit: "/s",
        details: degraded > 0 ? `${brief(degraded)}/s decided without Redis` : "over the last 10 s",
      },
    ),
    tile(
      "Refused",
      "#traffic",
      live && {
        value: brief(refused),
        unit: "/s",
        details: `${percent(refused / (allowed + refused) || 0)} of checks`,
      },
    ),
    tile(
      "Webhooks waiting",
      "#backlogs",
      held && {
        value: count(held.total.pending + held.total.retrying),
        details: `${drain > 0 ? `${duration(drain)} to drain, ` : ""}${count(held.total.dead)} dead`,
      },
    ),
    tile(
      "Store",
      "#replicas",
      live && {
        value: failing ? "Failing" : "Healthy",
        tone: failing ? "bad" : "good",
        details: failing
          ? `on ${failing} of ${counted(live.length, "replica")}`
          : `${live.every((r) => r.store.kind === "redis") ? "Redis" : "in memory"}, ${counted(live.length, "replica")}`,
      },
    ),
  ];
}
