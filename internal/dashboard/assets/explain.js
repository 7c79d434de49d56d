// The form that explains a check, and its answer.

/** @import { Content } from "./dom.js" */
/** @import { Decision, Explained, RulePart } from "./messages.js" */
import { causeOf, explain } from "./api.js";
import { readCheck } from "./check.js";
import { html, tag, update } from "./dom.js";
import { count, counted, dotted, duration } from "./format.js";
import { badge, note, stacked, table } from "./parts.js";
import { countedBy } from "./policy.js";

/** @type {Record<string, string>} */
const REASONS = {
  limited: "A limit is spent",
  blocked: "A block is in force",
  forbidden: "A requirement is unmet",
  over_capacity: "The amount can never fit",
  store_unavailable: "Redis is failing and a rule fails closed",
  overloaded: "Weir is overloaded",
};

/** @type {(ms: number) => string} */
const wait = (ms) => (ms < 1000 ? `${ms} ms` : duration(Math.ceil(ms / 1000) * 1000));

/** @type {(explained: Explained, applying: number) => Content} */
function outcome({ decision, tier, bypass }, applying) {
  const details = dotted(
    `tier ${tier}`,
    decision?.retry_after_ms !== undefined && `passes again in ${wait(decision.retry_after_ms)}`,
    decision?.delay_ms !== undefined && `after a delay of ${wait(decision.delay_ms)}`,
    decision?.action && `action: ${decision.action}`,
    decision?.degraded && "decided without Redis",
  );
  const rules = bypass
    ? `Bypassed by ${bypass}`
    : `${counted(applying, "rule")} ${applying === 1 ? "applies" : "apply"}`;
  if (!decision) return [badge("plain", "Lease"), stacked(rules, details)];
  if (decision.allowed) return [badge("good", "Allowed"), stacked(rules, details)];
  const why = REASONS[decision.reason ?? ""] ?? decision.reason;
  return [badge("bad", "Refused"), stacked([why, decision.rule && `: ${decision.rule}`], details)];
}

/** @type {(part: RulePart, decision?: Decision) => Content} */
function standing(part, decision) {
  const gate = decision?.gates?.find(({ rule }) => rule === part.rule);
  if (part.why) return badge("bad", "forbids");
  if (!gate) return "–";
  const refusal = !gate.allowed && badge(part.shadow ? "warn" : "bad", part.shadow ? "would refuse" : "refuses");
  return [refusal, ` ${count(gate.remaining)} of ${count(gate.limit)}`];
}

/** @type {(explained: Explained) => Content} */
function draw(explained) {
  const applying = explained.rules.filter((part) => part.applies);
  const others = explained.rules.filter((part) => !part.applies);
  const limitOf = (/** @type {RulePart} */ part) =>
    part.why ?? dotted(`${part.limit} ${countedBy(part)}`, part.shadow && "shadow");
  return [
    tag("div.outcome", outcome(explained, applying.length)),
    applying.length > 0 &&
      table(
        "applying",
        applying,
        [
          { title: "Rule", cell: (part) => stacked(part.rule, limitOf(part)) },
          { title: "Left now", kind: "number", cell: (part) => standing(part, explained.decision) },
        ],
        Infinity,
      ),
    others.length > 0 &&
      tag(
        "details",
        tag("summary", `Why ${counted(others.length, "rule")} ${others.length === 1 ? "does" : "do"} not apply`),
        tag(
          "dl.reasons",
          others.map((part) => [tag("dt", part.rule), tag("dd", part.why)]),
        ),
      ),
    note("Nothing was charged."),
  ];
}

/** @type {(form: HTMLFormElement, answer: Element) => void} */
export function explainOnSubmit(form, answer) {
  let latest = 0;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const mine = ++latest;
    answer.setAttribute("aria-busy", "true");
    let content;
    try {
      const { check, lease } = readCheck(form);
      content = draw(await explain(check, lease));
    } catch (error) {
      content = html("p.notice.bad", { role: "alert" }, tag("strong", "Cannot explain this. "), causeOf(error));
    }
    if (mine !== latest) return;
    update(answer, content);
    answer.removeAttribute("aria-busy");
    answer.scrollIntoView({ block: "nearest" });
  });
}
