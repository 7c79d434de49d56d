// A subject's use of its limits, now and over the last days.

/** @import { Content } from "./dom.js" */
/** @import { Calls, Spend, State, Use, UsageHistory } from "./messages.js" */
import { dailyChart } from "./chart.js";
import { amount, clock, count, joinFacts, wait } from "./format.js";
import { badge, drawAnswer, empty, meter, note, table, withDetails } from "./parts.js";
import { countedBy } from "./policy.js";

/** A limit that is fuller than this is drawn in amber. */
const NEARLY_FULL = 0.8;

/** @type {(use: Use) => number} */
const shareOf = ({ used, limit, included }) => used / (limit || included || Infinity);

/** Only a fixed window resets at one moment. The wait under any other rule is in the call's decision. @type {(use: Use, now: string) => string} */
function details(use, now) {
  const { unit, used, reset = 0, granted, included, waiting, next_turn_ms = 0 } = use;
  const over = used - (included ?? used);
  return joinFacts(
    countedBy(use),
    use.note,
    used > 0 &&
      use.algorithm === "fixed_window" &&
      `resets in ${wait(Math.ceil(reset - Date.parse(now) / 1000) * 1000)}`,
    waiting !== undefined && `${count(waiting)} waiting, and the next turn is in ${wait(next_turn_ms)}`,
    granted !== undefined && `${amount(granted, unit)} granted`,
    included !== undefined && `${amount(included, unit)} included${over > 0 ? `, ${amount(over, unit)} over` : ""}`,
    use.shadow && "shadow",
  );
}

/** @type {(use: Use) => Content} */
function level(use) {
  const { limit, included, remaining, shadow } = use;
  const tone = remaining === 0 && !shadow ? "bad" : shareOf(use) > NEARLY_FULL ? "warn" : "plain";
  return limit ? meter(shareOf(use), tone, included ? Math.min(included / limit, 1) : undefined) : false;
}

/** @type {(use: Use) => Content} */
function usedOfLimit({ used, limit, unit, not_in_plan }) {
  if (not_in_plan) return badge("plain", "not in the plan");
  return withDetails(amount(used, unit), limit === undefined ? "unlimited" : `of ${amount(limit, unit)}`);
}

/** A limit depends on the tenant and the tier, so without a call only a tenant's are shown. @type {(kind: string, calls: Calls, now: string) => Content} */
export function usageTable(kind, { usage = [], usage_error, calls }, now) {
  if (usage_error) return empty("Its use cannot be read", usage_error);
  const hasLimits = kind === "tenant" || calls.some((call) => call.explained);
  const shown = usage.filter((use) => hasLimits || use.used > 0).toSorted((a, b) => shareOf(b) - shareOf(a));
  if (shown.length === 0) return empty("No count of it was found", "Some are found only through a call of it.");
  return table("usage", shown, [
    { title: "Rule", cell: (u) => withDetails(u.rule, hasLimits ? details(u, now) : "its limit is not known") },
    { title: "Share", kind: "graphic", cell: (u) => hasLimits && level(u) },
    { title: "Used", kind: "number", cell: (u) => (hasLimits ? usedOfLimit(u) : amount(u.used, u.unit)) },
  ]);
}

/** @type {(spend: Spend[], at: string) => Content} */
function spendTable(spend, at) {
  const most = spend[0]?.used ?? 0;
  if (most === 0) return empty("Nothing was spent in the last 30 days");
  return [
    table("spend", spend, [
      { title: "Model", cell: (s) => withDetails(s.model || "(any model)", s.rule) },
      { title: "Relative", kind: "graphic", cell: (s) => meter(s.used / most, "plain") },
      { title: "Spent", kind: "number", cell: (s) => amount(s.used, "microusd") },
    ]),
    note(`In 30 days, as of ${clock(Date.parse(at))}. A rule tells models apart if it counts per attrs.model.`),
  ];
}

/** Returns false if no metered rule counts money. @type {(history: State["spend"], state: State) => Content} */
export const spend = (history, state) =>
  history
    ? drawAnswer(history, "usage", state, (data) => spendTable(data.spend ?? [], history.at ?? state.now))
    : false;

/** @type {(history: UsageHistory, at: string) => Content} */
export function usageCharts({ days, rules }, at) {
  const used = rules.filter((rule) => rule.used.some((n) => n > 0));
  return [
    used.length === 0 && empty(`No use in the last ${days.length} days`, "Only rules with meter: true keep a history."),
    used.map(({ rule, unit, used }) =>
      dailyChart(unit && unit !== "microusd" ? `${rule} (${unit})` : rule, days, used, unit),
    ),
    note(`As of ${clock(Date.parse(at))}. Days follow the policy’s time zone.`),
  ];
}
