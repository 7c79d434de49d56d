// The policy in force.

/** @import { Content } from "./dom.js" */
/** @import { Answer, Conditions, Policy, Rule, State } from "./messages.js" */
import { command } from "./command.js";
import { tag } from "./dom.js";
import { count, joinFacts } from "./format.js";
import { tenantLink } from "./links.js";
import { badge, drawAnswer, empty, note, sourceNotice, table, withDetails } from "./parts.js";

/** Writes a set of conditions, or a list of sets of which any may fit. @type {(sets?: Conditions | Conditions[]) => string} */
const conditions = (sets = {}) =>
  [sets]
    .flat()
    .map((set) =>
      Object.entries(set)
        .map(([field, values]) => `${field}: ${values.join(" or ")}`)
        .join(", "),
    )
    .join("; or ");

/** @type {(values: Record<string, string | number>) => string} */
const byTier = (values) =>
  Object.entries(values)
    .map(([tier, value]) => `${tier || "default"} ${String(value).replace(/^(unlimited|none)\/.*/, "$1")}`)
    .join(", ");

/** @type {(rule: Rule) => string} */
function limitOf(rule) {
  if (!rule.limit) return "no limit";
  return `${typeof rule.limit === "string" ? rule.limit : `${byTier(rule.limit)},`} ${countedBy(rule)}`;
}

/** @type {(rule: {per: string[], unit?: string}) => string} */
export const countedBy = ({ per, unit }) =>
  `${unit && unit !== "microusd" ? `${unit} ` : ""}${per.length > 0 ? `per ${per.join(" + ")}` : "for all together"}`;

/** Puts a rule into words. The filter searches the same words. @param {Rule} rule */
const describe = (rule) => ({
  name: rule.name,
  mode: rule.shadow ? "shadow" : "",
  match: conditions(rule.match) || "everything",
  exceptions: joinFacts(
    rule.unless && `unless ${conditions(rule.unless)}`,
    rule.require && `requires ${conditions(rule.require)}`,
  ),
  limit: limitOf(rule),
  options: joinFacts(
    rule.algorithm,
    rule.burst !== undefined && `burst ${rule.burst}`,
    rule.queue !== undefined && `queue ${rule.queue}`,
    rule.wait && `waits up to ${rule.wait}`,
    rule.ttl && `ttl ${rule.ttl}`,
    rule.scale && "scaled by tier",
    rule.block && `blocks for ${rule.block}`,
    rule.cooldown && `cooldown after ${rule.cooldown.after} for ${rule.cooldown.for.join(", ")}`,
    rule.included && `includes ${byTier(rule.included)}`,
    rule.meter && "metered",
    rule.notify && `notifies at ${rule.notify.join(", ")}`,
    rule.action,
    rule.on_store_failure !== "open" && `${rule.on_store_failure} without Redis`,
  ),
});

/** @type {(policy: Policy) => Element} */
function settings({ tiers, tenants = {}, tenant_count, bypass = [], adaptive = [], outbound, timezone }) {
  /** @type {Content[]} */
  const ofTenants = Object.entries(tenants).map(([name, { tier, cycle_day, limits = {} }]) => {
    const ownLimits = Object.entries(limits).map(([rule, limit]) => `${rule} ${limit}`);
    return [
      tenantLink(name),
      `: ${[tier ?? [], cycle_day ? `cycle day ${cycle_day}` : [], ownLimits].flat().join(", ")}`,
    ];
  });
  if (tenant_count > ofTenants.length) ofTenants.push(`and ${count(tenant_count - ofTenants.length)} more`);
  const facts = {
    Tiers: Object.entries(tiers).map(([name, t]) =>
      t.only ? `${name}: only ${t.only.join(", ") || "bypasses"}` : `${name} ×${t.multiplier}`,
    ),
    Tenants: ofTenants,
    Bypass: bypass.map(({ name, match }) => `${name} (${conditions(match)})`),
    Adaptive: adaptive.map((a) => `${a.name}: ${a.rules.join(", ")} follow ${a.service}, down to ${a.floor}`),
    Queues: Object.entries(outbound.queues).map(([name, queue]) => `${name}: ${queue.rate} ${countedBy(queue)}`),
    "Time zone": [timezone],
  };
  const filled = Object.entries(facts).filter(([, items]) => items.length > 0);
  return tag(
    "dl.facts",
    filled.map(([title, items]) => [
      tag("dt", title),
      tag(
        "dd",
        items.map((item) => tag("span", item)),
      ),
    ]),
  );
}

/** @type {(answer: Answer<Policy>, state: State, filter: string) => Content} */
export const policy = (answer, state, filter) =>
  drawAnswer(answer, "limiter", state, (policy) => {
    const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
    const rules = policy.rules.map(describe).filter((rule) => {
      const text = Object.values(rule).join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    });
    const none =
      words.length > 0
        ? empty("No rule fits the filter", "It searches names, conditions, limits and algorithms.")
        : empty("The policy has no rules", "Every check is allowed. Add rules to the file given by --policy.");
    return [
      sourceNotice(policy.source),
      rules.length === 0
        ? none
        : table("rules", rules, [
            { title: "Rule", cell: (r) => withDetails([r.name, " ", r.mode && badge("plain", r.mode)], false) },
            { title: "Applies to", cell: (r) => [r.match, tag("div.details", r.exceptions)] },
            { title: "Limit", cell: (r) => [r.limit, tag("div.details", r.options)] },
          ]),
      settings(policy),
      note("For all of it, as a file: ", command("weir policy show --live")),
    ];
  });
