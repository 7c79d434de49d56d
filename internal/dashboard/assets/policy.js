// The policy in force.

/** @import { Content } from "./dom.js" */
/** @import { Conditions, Policy, Reading, Rule } from "./messages.js" */
import { tag } from "./dom.js";
import { dotted } from "./format.js";
import { answered, badge, command, empty, note, stacked, table } from "./parts.js";

/** How many tenants with settings of their own are named. */
const TENANTS_NAMED = 12;

/** @type {(conditions?: Conditions) => string} */
const conditions = (conditions = {}) =>
  Object.entries(conditions)
    .map(([field, values]) => `${field}: ${values.join(" or ")}`)
    .join(", ");

/** @type {(rule: {per: string[], unit?: string}) => string} */
export const countedBy = ({ per, unit }) =>
  `${unit ? `${unit} ` : ""}${per.length > 0 ? `per ${per.join(" + ")}` : "for all together"}`;

/** A rule in words, which are also what the filter searches. @param {Rule} rule */
const describe = (rule) => ({
  name: rule.name,
  mode: rule.shadow ? "shadow" : "",
  match: conditions(rule.match) || "everything",
  further: dotted(
    rule.unless && `unless ${conditions(rule.unless)}`,
    rule.require && `requires ${conditions(rule.require)}`,
  ),
  limit: rule.limit ? `${rule.limit} ${countedBy(rule)}` : "no limit",
  manner: dotted(
    rule.algorithm,
    rule.burst !== undefined && `burst ${rule.burst}`,
    rule.queue !== undefined && `queue ${rule.queue}`,
    rule.ttl && `ttl ${rule.ttl}`,
    rule.scale && "scaled by tier",
    rule.block && `blocks for ${rule.block}`,
    rule.action,
    rule.on_store_failure !== "open" && `${rule.on_store_failure} without Redis`,
  ),
});

/** @type {(policy: Policy) => Element} */
function settings({ tiers, tenants = {}, bypass = [], outbound, timezone }) {
  const ofTenants = Object.entries(tenants).map(([name, { tier, limits = {} }]) => {
    const own = [tier ?? [], Object.entries(limits).map(([rule, limit]) => `${rule} ${limit}`)].flat();
    return `${name}: ${own.join(", ")}`;
  });
  if (ofTenants.length > TENANTS_NAMED)
    ofTenants.splice(TENANTS_NAMED, Infinity, `and ${ofTenants.length - TENANTS_NAMED} more`);
  const facts = {
    Tiers: Object.entries(tiers).map(([name, t]) =>
      t.only ? `${name}: only ${t.only.join(", ") || "bypasses"}` : `${name} ×${t.multiplier}`,
    ),
    Tenants: ofTenants,
    Bypass: bypass.map(({ name, match }) => `${name} (${conditions(match)})`),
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

/** @type {(reading: Reading<Policy>, now: string, filter: string) => Content} */
export const policy = (reading, now, filter) =>
  answered(reading, "limiter", now, (policy) => {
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
      rules.length === 0
        ? none
        : table("rules", rules, [
            { title: "Rule", cell: (r) => stacked([r.name, " ", r.mode && badge("plain", r.mode)], false) },
            { title: "Applies to", cell: (r) => [r.match, tag("div.details", r.further)] },
            { title: "Limit", cell: (r) => [r.limit, tag("div.details", r.manner)] },
          ]),
      settings(policy),
      note("For all of it, as a file: ", command("weir policy show --live")),
    ];
  });
