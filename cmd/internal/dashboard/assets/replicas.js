// The processes of the deployment, the limiters with their store, and the gateways.

/** @import { Content } from "./dom.js" */
/** @import { Gateway, Replica, RoleReplica, State } from "./messages.js" */
import { drawAnswer, isOld } from "./answer.js";
import { tag } from "./dom.js";
import { count, elapsed, joinFacts, plural, sum } from "./format.js";
import { badge, note, table, withDetails } from "./parts.js";

/** Lists each process once for each state that its roles are in, with those that run last. @type {(replicas: RoleReplica[], state: State) => Content} */
export function processTable(replicas, { roster, now }) {
  /** @type {Map<string, RoleReplica & {roles: Set<string>}>} */
  const rows = new Map();
  for (const replica of replicas) {
    const key = `${replica.process} ${replica.state} ${replica.problem}`;
    rows.set(key, { ...replica, roles: (rows.get(key)?.roles ?? new Set()).add(replica.role) });
  }
  const isWell = (/** @type {RoleReplica} */ row) => Number(row.state === "running" && !row.problem);
  const standing = (/** @type {RoleReplica} */ { state, problem, started, last_heard }) => {
    if (state !== "running" || isOld(roster, now)) {
      const label = {
        silent: badge("bad", "Silent"),
        stopped: badge("plain", "Stopped"),
        running: badge("plain", "Unknown"),
      };
      return withDetails(label[state], `last heard ${elapsed(last_heard, now)} ago`);
    }
    if (problem) return withDetails(badge("bad", "Cannot work"), problem);
    return withDetails(badge("good", "Running"), `for ${elapsed(started, now)}`);
  };
  return table(
    "processes",
    [...rows.values()].toSorted((a, b) => isWell(a) - isWell(b)),
    [
      { title: "Process", cell: (row) => withDetails(row.process, [...row.roles].toSorted().join(", ")) },
      { title: "State", cell: standing },
    ],
  );
}

/** @type {(state: State) => Content} */
export const processes = (state) =>
  drawAnswer(state.roster, "alerts", state, ({ replicas }) => processTable(replicas, state));

/** What a replica last said of its store is not shown once it has stopped answering. @type {(replica: Replica, state: State) => Content} */
function storeHealth({ store, silent, heard }, { replicas, now }) {
  if (silent || isOld(replicas, now)) {
    return withDetails(badge("plain", "No answer"), `last answered ${elapsed(heard, now)} ago`);
  }
  if (store.up) return badge("good", store.kind === "redis" ? "Redis is up" : "In memory");
  return withDetails(
    badge("bad", "Redis is failing"),
    joinFacts(store.since && `for ${elapsed(store.since, now)}`, store.error),
  );
}

/** @type {(state: State) => Content} */
export const limiters = (state) =>
  drawAnswer(state.replicas, "limiter", state, (all) => [
    table(
      "replicas",
      all.toSorted((a, b) => Number(!b.silent && !b.store.up) - Number(!a.silent && !a.store.up)),
      [
        {
          title: "Replica",
          cell: (r) =>
            withDetails(r.name, joinFacts(`started ${elapsed(r.started, state.now)} ago`, `policy\u00a0${r.policy}`)),
        },
        { title: "Store", cell: (r) => storeHealth(r, state) },
      ],
    ),
    all.some((r) => r.silent) && note("A replica that has stopped or restarted stays listed for 5 minutes."),
  ]);

/** @type {Record<string, string>} */
const ENTRIES = { api: "HTTP API", auth: "Forward auth", proxy: "Proxy", grpc: "Envoy" };

/** @type {(gateway: Gateway) => Content} */
function gatewayHealth({ replica, upstream, key_set, unanswered }) {
  const facts = joinFacts(
    upstream &&
      (upstream.up ? `the app answers, ${plural(upstream.streams, "open stream")}` : "the app does not answer"),
    key_set && `${plural(key_set.keys, "token key")}${key_set.up ? "" : ", which it cannot refresh"}`,
    unanswered > 0 && `${plural(unanswered, "check")} that no limiter answered`,
  );
  return facts && tag("div", `${replica}: ${facts}`);
}

/** Returns false in a deployment that has no gateway. @type {(state: State) => Content} */
export const gateways = (state) =>
  (state.roster.data?.replicas.some(({ role }) => role === "gateway") ?? false) &&
  drawAnswer(state.gateways, "gateway", state, (all) => {
    const entries = [...new Set(all.flatMap((gateway) => Object.keys(gateway.addresses)))];
    const total = (/** @type {string} */ entry, /** @type {string[]} */ ...outcomes) =>
      count(sum(all.flatMap((gateway) => outcomes.map((outcome) => gateway.requests[entry]?.[outcome] ?? 0))));
    const addresses = (/** @type {string} */ entry) =>
      [...new Set(all.flatMap((gateway) => gateway.addresses[entry] ?? []))].join(", ");
    return [
      table("gateways", entries, [
        { title: "Entry", cell: (entry) => withDetails(ENTRIES[entry] ?? entry, addresses(entry)) },
        { title: "Allowed", kind: "number", cell: (entry) => total(entry, "allowed", "degraded") },
        { title: "Refused", kind: "number", cell: (entry) => total(entry, "refused") },
        { title: "Errors", kind: "number", cell: (entry) => total(entry, "rejected", "failed") },
      ]),
      tag("div.note", all.map(gatewayHealth), `Requests to ${plural(all.length, "replica")}, since each one started.`),
    ];
  });
