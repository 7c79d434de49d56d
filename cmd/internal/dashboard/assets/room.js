// The command that gives a refused tenant or user more room.

/** @import { Content } from "./dom.js" */
/** @import { Policy, SubjectPage } from "./messages.js" */
import { command, lastArgument } from "./command.js";
import { isSpent } from "./usage.js";

/**
 * Offers to double the limit that refuses the subject most, or else one that it has spent. It offers
 * nothing if the figure in force is not the plain limit, since twice that figure could be a cut, or if
 * the command would replace a live limit.
 * @type {(page: SubjectPage, policy?: Policy) => Content}
 */
export function moreRoom({ kind, name, tenant: latestTenant, plan, changes, usage, hits }, policy) {
  const tenant = kind === "tenant" ? name : latestTenant;
  const limits = usage?.data?.usage ?? [];
  const tight = limits.find(({ rule }) => rule === hits?.data?.rules[0]?.name) ?? limits.find(isSpent);
  const rule = policy?.rules.find((rule) => rule.name === tight?.rule);
  if (!tenant || !rule?.limit || !tight?.limit || !changes?.data) return false;

  const isAdaptive = policy?.adaptive?.some(({ rules }) => rules.includes(rule.name));
  if (isAdaptive || tight.granted || rule.burst !== undefined) return false;
  if (changes.data.some((change) => change.kind === "block" || change.rule === rule.name)) return false;

  // The limits of all tiers share one window, but a tenant's own limit may have another.
  const byTier = typeof rule.limit === "string" ? [rule.limit] : Object.values(rule.limit);
  const written = plan?.limits?.[rule.name] ?? byTier.find((limit) => limit !== "none");
  const doubled = String(written).replace(/^[^/]*/, String(2 * tight.limit));
  return [
    `If the use is fair, double ${rule.name}${kind === "tenant" ? "" : " for everyone in its tenant"}: `,
    command(`weir limit set --for 2h ${lastArgument(tenant)} ${rule.name} ${doubled}`),
  ];
}
