// What operators have changed while Weir runs.

/** @import { Content } from "./dom.js" */
/** @import { Change, State } from "./messages.js" */
import { command } from "./command.js";
import { count, elapsed, joinFacts, timeLeft } from "./format.js";
import { link, tenantLink } from "./links.js";
import { drawAnswer, empty, note, table, withDetails } from "./parts.js";

/** @type {(change: Change) => Content} */
export function describeChange({ kind, tenant = "", tier, cycle_day, rule, limit, ip, user, fingerprint, anonymous }) {
  if (kind === "tier") return [tenantLink(tenant), ` has tier ${tier}${cycle_day ? `, cycle day ${cycle_day}` : ""}`];
  if (kind === "limit") return [tenantLink(tenant), ` has ${limit} under ${rule}`];
  const blocked = ` is blocked${anonymous ? " for anonymous traffic" : ""}`;
  if (ip) return [link(ip), blocked];
  if (user) return ["User ", link(`user:${user}`, user), blocked];
  return fingerprint ? ["Token ", link(fingerprint), blocked] : ["Tenant ", tenantLink(tenant), blocked];
}

/** Says when a change was made, by whom and why, and if asked when it ends. @type {(change: Change, now: string, withEnd?: boolean) => string} */
export const changeDetails = ({ since, until, by, reason }, now, withEnd = false) =>
  joinFacts(
    withEnd && (until ? `for another ${timeLeft(now, until)}` : "until it is removed"),
    `set ${elapsed(since, now)} ago${by ? ` by ${by}` : ""}`,
    reason && `“${reason}”`,
  );

/** @type {(name: string, changes: Change[], now: string) => Content} */
export const changeTable = (name, changes, now) =>
  table(name, changes, [
    { title: "Change", cell: (c) => withDetails(describeChange(c), changeDetails(c, now)) },
    { title: "Ends", kind: "number", cell: (c) => (c.until ? `in ${timeLeft(now, c.until)}` : "when unset") },
  ]);

/** @type {(state: State) => Content} */
export const changes = (state) =>
  drawAnswer(state.changes, "limiter", state, ({ changes, total, cut = [] }) => {
    if (total === 0) {
      return empty(
        "The policy applies as written",
        "Tiers, limits and blocks that are set while Weir runs are listed here.",
      );
    }
    return [
      changeTable("changes", changes, state.now),
      total > changes.length && note(`These are the newest of ${count(total)}. Search for a name to see its own.`),
      cut.map((kind) => note(`There are more ${kind}s than this page reads. For all: `, command(`weir ${kind} list`))),
    ];
  });
