// The form that explains a check, and its answer.

/** @import { Content } from "./dom.js" */
/** @import { Decision, Explained, RuleExplanation } from "./messages.js" */
import { causeOf, explain } from "./api.js";
import { changeDetails, describeChange } from "./changes.js";
import { html, tag, update } from "./dom.js";
import { amount, clock, duration, joinFacts, localTimes, plural, wait } from "./format.js";
import { link } from "./links.js";
import { badge, sourceNotice, table, withDetails } from "./parts.js";
import { countedBy } from "./policy.js";

/** An answer that is older than this turns grey. */
const OLD_MS = 10_000;

/** These match a principal as alerts show it, which is not what a check's fields hold. */
const PRINCIPAL_LABELS = [/^\s*(user|token|api_key):\S/, /^\s*[0-9a-f]{16}\s*$/i];

/** @type {Record<string, string>} */
const REASONS = {
  limited: "A limit is spent",
  blocked: "A block or cooldown is in force",
  forbidden: "A requirement is unmet",
  not_in_plan: "Not in the plan",
  over_capacity: "The amount can never fit",
  store_unavailable: "Redis is failing and a rule fails closed",
  invalid_key: "The key is revoked, expired or unknown",
  overloaded: "Weir is overloaded",
};

/** @type {(text: string) => string[]} */
const list = (text) => text.split(/[\s,]+/).filter(Boolean);

/** Reads "a=1, b = 2". @type {(field: string, text: string) => [string, string][]} */
const pairs = (field, text) =>
  text
    .split(",")
    .filter((pair) => pair.trim())
    .map((pair) => {
      const [, name, value] = /^\s*([^=:]+?)\s*[=:]\s*(.*?)\s*$/.exec(pair) ?? [];
      if (!name || !value) throw new Error(`${field}: write "${pair.trim()}" as name=value, with commas between pairs`);
      return [name, value];
    });

/** @type {(field: string, text: string) => number} */
function whole(field, text) {
  if (!/^\d+$/.test(text)) throw new Error(`${field}: "${text}" is not a whole number`);
  return Number(text);
}

/** These read the fields whose value is not a plain string. @type {Record<string, (text: string) => unknown>} */
const READERS = {
  scopes: list,
  cost: (text) => whole("cost", text),
  attrs: (text) => Object.fromEntries(pairs("attrs", text)),
  units: (text) =>
    Object.fromEntries(pairs("units", text).map(([name, value]) => [name, whole(`units.${name}`, value)])),
};

/** Weir compares these exactly, so "ada " and "ada" are two users, and neither may be trimmed. */
const EXACT_FIELDS = ["user", "tenant", "token", "api_key", "node"];

/** @type {(form: HTMLFormElement) => {check: Record<string, unknown>, lease: boolean}} */
function readCheck(form) {
  const fields = new FormData(form);
  const given = [...fields].flatMap(([name, value]) => {
    const text = EXACT_FIELDS.includes(name) ? String(value) : String(value).trim();
    return text && name !== "lease" ? [[name, READERS[name]?.(text) ?? text]] : [];
  });
  return { check: Object.fromEntries(given), lease: fields.has("lease") };
}

/** @type {(explained: Explained) => Content} */
function outcome({ decision, tier, bypass, rules: all }) {
  const applying = all.filter((part) => part.applies).length;
  const details = joinFacts(
    `tier ${tier}`,
    decision.retry_after_ms !== undefined && `passes again in ${wait(decision.retry_after_ms)}`,
    decision.delay_ms !== undefined && `after a delay of ${wait(decision.delay_ms)}`,
    decision.message,
    decision.action && `action: ${decision.action}`,
    decision.degraded && "decided without Redis",
  );
  const rules = bypass
    ? `Bypassed by ${bypass}`
    : `${plural(applying, "rule")} ${applying === 1 ? "applies" : "apply"}`;
  if (decision.allowed) return [badge(decision.degraded ? "warn" : "good", "Allowed"), withDetails(rules, details)];
  const why = REASONS[decision.reason ?? ""] ?? decision.reason;
  return [badge("bad", "Refused"), withDetails([why, decision.rule && `: ${decision.rule}`], details)];
}

/** @type {(part: RuleExplanation, decision: Decision) => Content} */
function leftNow(part, decision) {
  const gate = decision.gates?.find(({ rule }) => rule === part.rule);
  if (part.why) return badge("bad", "forbids");
  if (!gate) return "–";
  if (gate.unlimited) return "unlimited";
  const refusal = !gate.allowed && badge(part.shadow ? "warn" : "bad", part.shadow ? "would refuse" : "refuses");
  return [refusal, ` ${amount(gate.remaining, part.unit)} of ${amount(gate.limit, part.unit)} left`];
}

/** Draws a decision with its rules. @type {(explained: Explained, now: string) => Content} */
export function drawExplained(explained, now) {
  const decides = (/** @type {RuleExplanation} */ part) => Number(part.rule === explained.decision.rule);
  const applying = explained.rules.filter((part) => part.applies).toSorted((a, b) => decides(b) - decides(a));
  const others = explained.rules.filter((part) => !part.applies);
  const limitOf = (/** @type {RuleExplanation} */ part) =>
    part.why ?? joinFacts(`${part.limit} ${countedBy(part)}`, part.shadow && "shadow", localTimes(part.note ?? ""));
  return [
    tag("div.outcome", outcome(explained)),
    explained.blocks?.map((block) =>
      tag("p.notice.bad", describeChange(block), tag("span.details", " ", changeDetails(block, now, true))),
    ),
    applying.length > 0 &&
      table(
        "applying",
        applying,
        [
          { title: "Rule", cell: (part) => withDetails(part.rule, limitOf(part)) },
          { title: "Now", kind: "number", cell: (part) => leftNow(part, explained.decision) },
        ],
        Infinity,
      ),
    others.length > 0 &&
      tag(
        "details",
        tag("summary", `Why ${plural(others.length, "rule")} ${others.length === 1 ? "does" : "do"} not apply`),
        tag(
          "dl.reasons",
          others.map((part) => [tag("dt", part.rule), tag("dd", part.why)]),
        ),
      ),
  ];
}

/**
 * A pasted label names some other caller, who has used nothing, so the answer would be a misleading
 * "Allowed". It may still be a real id, so the answer is put away and not withheld.
 * @type {(check: Record<string, unknown>, answer: Content) => Content}
 */
function warnOfLabel(check, answer) {
  const label = [check.user, check.token, check.api_key]
    .map(String)
    .find((id) => PRINCIPAL_LABELS.some((pattern) => pattern.test(id)));
  if (!label) return answer;
  return [
    tag(
      "p.notice",
      tag("strong", "This looks like a name from an alert, and a check holds the id itself. "),
      "To see why it is refused, open ",
      link(label.trim()),
      ".",
    ),
    html("details", { "data-key": label }, tag("summary", "It is the id itself"), answer),
  ];
}

/** @type {(form: HTMLFormElement, panel: Element) => void} */
export function explainOnSubmit(form, panel) {
  let requestCount = 0;
  /** Draws the last answer with its present age. */
  let redraw = () => {};
  setInterval(() => redraw(), 1000);

  /** @type {(check: Record<string, unknown>, explained: Explained & {at: string}, received: number) => Content} */
  function withAge(check, explained, received) {
    const age = Date.now() - received;
    const when = `Answered at ${clock(Date.parse(explained.at))}, ${duration(age)} ago.`;
    return [
      age > OLD_MS &&
        html(
          "p.notice",
          { "aria-live": "off" },
          tag("strong", when),
          " Things may have changed since, so explain it again.",
        ),
      html(
        age > OLD_MS ? "div.old" : "div",
        { "data-key": "answer" },
        sourceNotice(explained.source),
        warnOfLabel(check, drawExplained(explained, explained.at)),
      ),
      html("p.note", { "aria-live": "off" }, age <= OLD_MS && `${when} `, "Nothing was charged."),
    ];
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const request = ++requestCount;
    panel.setAttribute("aria-busy", "true");
    /** @type {() => Content} */
    let content;
    try {
      const { check, lease } = readCheck(form);
      const [explained, received] = [await explain(check, lease), Date.now()];
      content = () => withAge(check, explained, received);
    } catch (error) {
      content = () => html("p.notice.bad", { role: "alert" }, tag("strong", "Cannot explain this. "), causeOf(error));
    }
    if (request !== requestCount) return;
    redraw = () => update(panel, content());
    redraw();
    panel.removeAttribute("aria-busy");
    panel.scrollIntoView({ block: "nearest" });
  });
}
