// Who is being limited, and who is about to be.

/** @import { Content } from "./dom.js" */
/** @import { Budget, Policy, State } from "./messages.js" */
import { amount, count, duration, joinFacts, percent } from "./format.js";
import { link, tenantLink } from "./links.js";
import { drawAnswer, empty, meter, note, table, withDetails } from "./parts.js";

/** @type {(state: State) => Content} */
export const principals = (state) =>
  drawAnswer(state.alerts, "alerts", state, ({ principals, principals_window_ms }) => {
    const [worst] = principals;
    const window = duration(principals_window_ms);
    if (!worst) {
      return empty(
        "Nobody is being limited",
        `A user or token that a limit refused in the last ${window} is listed here.`,
      );
    }
    return [
      table("principals", principals, [
        {
          title: "Principal",
          cell: (p) =>
            withDetails(link(p.principal), [
              p.tenant && [tenantLink(p.tenant), " · "],
              joinFacts(state.key_names?.[p.principal], p.rule),
            ]),
        },
        { title: "Relative", kind: "graphic", cell: (p) => meter(p.hits / worst.hits, "bad") },
        { title: "Hits", kind: "number", cell: (p) => count(p.hits) },
      ]),
      note(`Refusals by a limit in the last ${window}. Click a name to see why it is refused.`),
    ];
  });

/** @type {(state: State, policy: Policy | undefined) => Content} */
export const budgets = (state, policy) =>
  drawAnswer(state.alerts, "alerts", state, ({ budgets }) => {
    const alert = policy?.alerts.tenant_budget;
    const [fullest] = budgets;
    if (alert?.disabled) {
      return empty(
        "No budget is watched",
        "Name a rule that counts per tenant under alerts.tenant_budget in the policy.",
      );
    }
    if (!fullest) {
      return empty("No tenant has used its budget", "A tenant appears about 10 s after a check that names it.");
    }
    const threshold = alert?.above ? Number.parseFloat(alert.above) / 100 : undefined;
    const toneOf = (/** @type {Budget} */ { share }) =>
      share >= 0.99 ? "bad" : share > (threshold ?? 1) ? "warn" : "plain";
    // If the alert's time is too short for an average, it judges the present share, and reports that as both.
    const averageOf = (/** @type {Budget} */ { share, average }) =>
      average === share ? "" : `${percent(average)} ${alert ? `over ${alert.for}` : "on average"}`;
    return [
      table("budgets", budgets, [
        {
          title: "Tenant",
          cell: (b) => withDetails(tenantLink(b.tenant), `${amount(b.used, b.unit)} of ${amount(b.limit, b.unit)}`),
        },
        { title: "Budget", kind: "graphic", cell: (b) => meter(b.share, toneOf(b), threshold) },
        { title: "Used now", kind: "number", cell: (b) => withDetails(percent(b.share), averageOf(b)) },
      ]),
      note(
        `Use of rule ${fullest.rule}.`,
        alert && ` The alert fires on use above ${alert.above} over ${alert.for}.`,
        budgets.some(({ average }) => average > 1) &&
          " That can pass 100% while the limit holds, since it can span two of the rule’s windows.",
      ),
    ];
  });
