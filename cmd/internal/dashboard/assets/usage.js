// A subject's use of its limits, now and over the last days.

/** @import { Content } from "./dom.js" */
/** @import { Policy, RuleUsage, SubjectPage, UsageHistory } from "./messages.js" */
import { dailyChart } from "./chart.js";
import { clock, count, joinFacts, wait } from "./format.js";
import { badge, empty, meter, note, table, withDetails } from "./parts.js";

/** A limit that is fuller than this is drawn in amber. */
const NEARLY_FULL = 0.8;

/** @type {(usage: RuleUsage) => boolean} */
export const isSpent = ({ remaining, not_in_plan, shadow }) => remaining === 0 && !not_in_plan && !shadow;

/** @type {(usage: RuleUsage) => number} */
const shareOf = ({ used, limit, included }) => used / (limit || included || Infinity);

/** @type {(usage: RuleUsage, now: string) => string} */
const details = ({ unit, used, reset, granted, included, shadow }, now) =>
  joinFacts(
    unit,
    used > 0 && reset !== undefined && `resets in ${wait(Math.ceil(reset - Date.parse(now) / 1000) * 1000)}`,
    granted !== undefined && `${count(granted)} granted`,
    included !== undefined && `${count(included)} included${used > included ? `, ${count(used - included)} over` : ""}`,
    shadow && "shadow",
  );

/** @type {(usage: RuleUsage) => Content} */
function level(usage) {
  const { limit, included } = usage;
  const tone = isSpent(usage) ? "bad" : limit && shareOf(usage) > NEARLY_FULL ? "warn" : "plain";
  return Boolean(limit) && meter(shareOf(usage), tone, limit && included ? Math.min(included / limit, 1) : undefined);
}

/** @type {(usage: RuleUsage) => Content} */
function amount({ used, limit, not_in_plan }) {
  if (not_in_plan) return badge("plain", "not in the plan");
  return withDetails(count(used), limit === undefined ? "unlimited" : `of ${count(limit)}`);
}

/** @type {(page: SubjectPage, usage: RuleUsage[], now: string, policy?: Policy) => Content} */
export function usageTable({ kind, tenant }, usage, now, policy) {
  if (usage.length === 0) return empty("No limit is counted for it", `No rule counts per ${kind} alone.`);
  const fullestFirst = usage.toSorted((a, b) => shareOf(b) - shareOf(a) || b.used - a.used);
  // A user's page also has the counters of its tenant, whose use is not the user's alone.
  const perTenant = new Set(policy?.rules.filter(({ per }) => per.join() === "tenant").map(({ name }) => name));
  const whose = (/** @type {RuleUsage} */ { rule }) => kind !== "tenant" && perTenant.has(rule) && "the whole tenant’s";
  return [
    table("usage", fullestFirst, [
      { title: "Rule", cell: (u) => withDetails(u.rule, joinFacts(whose(u), details(u, now))) },
      { title: "Share", kind: "graphic", cell: level },
      { title: "Used", kind: "number", cell: amount },
    ]),
    kind !== "tenant" &&
      note(
        `These are the limits of ${tenant ? `tenant ${tenant}’s tier` : "a check with no tenant"}. A check that names another tier has others.`,
      ),
  ];
}

/** @type {(history: UsageHistory, at: string) => Content} */
export function usageCharts({ days, rules }, at) {
  const used = rules.filter((rule) => rule.used.some((amount) => amount > 0));
  return [
    used.length === 0 && empty(`No use in the last ${days.length} days`, "Only rules with meter: true keep a history."),
    used.map(({ rule, unit, used }) => dailyChart(unit ? `${rule} (${unit})` : rule, days, used)),
    note(`As of ${clock(Date.parse(at))}. Days follow the policy’s time zone.`),
  ];
}
