// Who is being limited, and who is about to be.

/** @import { Content } from "./dom.js" */
/** @import { Budget, Policy, State } from "./messages.js" */
import { count, dotted, duration, percent } from "./format.js";
import { answered, command, empty, meter, note, stacked, table } from "./parts.js";

/** @type {(state: State) => Content} */
export const principals = ({ alerts, now }) =>
  answered(alerts, "alerts", now, ({ principals, principals_window_ms }) => {
    const [worst] = principals;
    const window = duration(principals_window_ms);
    if (!worst) {
      const advice = `A user or token that a limit refused in the last ${window} is listed here. To see one: `;
      return empty("Nobody is being limited", advice, command("weir check mcp.tool.send_message --user ada -n 61"));
    }
    return [
      table("principals", principals, [
        { title: "Principal", cell: (p) => stacked(p.principal, dotted(p.tenant, p.rule)) },
        { title: "Relative", kind: "graphic", cell: (p) => meter(p.hits / worst.hits, "bad") },
        { title: "Hits", kind: "number", cell: (p) => count(p.hits) },
      ]),
      note(`Refusals by a limit in the last ${window}, with the tenant and rule of the latest.`),
    ];
  });

/** @type {(state: State, policy: Policy | undefined) => Content} */
export const budgets = ({ alerts, now }, policy) =>
  answered(alerts, "alerts", now, ({ budgets }) => {
    const alert = policy?.alerts.tenant_budget;
    const [fullest] = budgets;
    if (alert?.disabled) {
      return empty(
        "No budget is watched",
        "Name a rule that counts per tenant under alerts.tenant_budget in the policy.",
      );
    }
    if (!fullest) {
      return empty(
        "No tenant has used its budget",
        "A tenant appears about 10 s after a check that names it: ",
        command("weir check demo --tenant slovan"),
      );
    }
    const threshold = alert?.above ? Number.parseFloat(alert.above) / 100 : undefined;
    const toneOf = (/** @type {Budget} */ { share }) =>
      share >= 0.99 ? "bad" : share > (threshold ?? 1) ? "warn" : "plain";
    return [
      table("budgets", budgets, [
        { title: "Tenant", cell: (b) => stacked(b.tenant, `${count(b.used)} of ${count(b.limit)}`) },
        { title: "Budget", kind: "graphic", cell: (b) => meter(b.share, toneOf(b), threshold) },
        { title: "Used", kind: "number", cell: (b) => stacked(percent(b.share), `average ${percent(b.average)}`) },
      ]),
      note(
        `Use of rule ${fullest.rule}.`,
        alert && ` The alert fires on an average above ${alert.above} over ${alert.for}.`,
      ),
    ];
  });
