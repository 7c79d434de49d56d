// What operators have changed while Weir runs.

/** @import { Content } from "./dom.js" */
/** @import { Change, State } from "./messages.js" */
import { between, dotted } from "./format.js";
import { answered, command, empty, note, stacked, table } from "./parts.js";

/** @type {(change: Change) => string} */
function describe({ kind, tenant, tier, rule, limit, ip, user, fingerprint, anonymous }) {
  if (kind === "tier") return `${tenant} has tier ${tier}`;
  if (kind === "limit") return `${tenant} has ${limit} under ${rule}`;
  const who = ip ?? (user ? `User ${user}` : fingerprint ? `Token ${fingerprint}` : `Tenant ${tenant}`);
  return `${who} is blocked${anonymous ? " for anonymous traffic" : ""}`;
}

/** @type {(state: State) => Content} */
export const changes = ({ changes, now }) =>
  answered(changes, "limiter", now, ({ changes, cut = [] }) => {
    if (changes.length === 0) {
      const ways = [command("weir tier set"), ", ", command("weir limit set"), " or ", command("weir block add")];
      return empty("The policy applies as written", "Change it for one caller, on every replica, with ", ways);
    }
    return [
      table("changes", changes, [
        {
          title: "Change",
          cell: (c) => stacked(describe(c), dotted(`${between(c.since, now)} ago`, c.by && `by ${c.by}`)),
        },
        { title: "Ends", kind: "number", cell: (c) => (c.until ? `in ${between(now, c.until)}` : "when unset") },
      ]),
      cut.map((kind) => note(`There are more ${kind}s than are listed. For all: `, command(`weir ${kind} list`))),
    ];
  });
