// The limiter replicas, and how each finds its store.

/** @import { Content } from "./dom.js" */
/** @import { Replica, State } from "./messages.js" */
import { between, dotted } from "./format.js";
import { answered, badge, note, stacked, table } from "./parts.js";

/** @type {(replica: Replica, now: string) => Content} */
function health({ store, silent, heard }, now) {
  if (silent) return stacked(badge("plain", "Silent"), `last answered ${between(heard, now)} ago`);
  if (store.up) return badge("good", store.kind === "redis" ? "Redis is up" : "In memory");
  return stacked(
    badge("bad", "Redis is failing"),
    dotted(store.since && `for ${between(store.since, now)}`, store.error),
  );
}

/** @type {(state: State) => Content} */
export const replicas = ({ replicas, now }) =>
  answered(replicas, "limiter", now, (all) => [
    table(
      "replicas",
      all.toSorted((a, b) => Number(!b.silent && !b.store.up) - Number(!a.silent && !a.store.up)),
      [
        {
          title: "Replica",
          cell: (r) => stacked(r.name, dotted(`started ${between(r.started, now)} ago`, `policy\u00a0${r.policy}`)),
        },
        { title: "Store", cell: (r) => health(r, now) },
      ],
    ),
    all.some((r) => r.silent) && note("A replica that has stopped or restarted stays listed as silent for 5 minutes."),
  ]);
