// The processes of the deployment, the limiters with their store, and the gateways.

/** @import { Content } from "./dom.js" */
/** @import { Gateway, Replica, RoleReplica, State, Upstream } from "./messages.js" */
import { tag } from "./dom.js";
import { count, elapsed, joinFacts, plural, sum } from "./format.js";
import { badge, drawAnswer, note, table, withDetails } from "./parts.js";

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
    if (state !== "running" || roster.trouble) {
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
  if (silent || replicas.trouble) {
    return withDetails(badge("plain", "No answer"), `last answered ${elapsed(heard, now)} ago`);
  }
  if (store.up) return store.kind === "redis" ? badge("good", "Redis is up") : badge("plain", "In memory");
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
          title: "Process",
          cell: (r) =>
            withDetails(
              r.process,
              joinFacts(`started ${elapsed(r.started, state.now)} ago`, `policy\u00a0${r.policy}`),
            ),
        },
        { title: "Store", cell: (r) => storeHealth(r, state) },
      ],
    ),
    all.some((r) => r.silent) && note("A replica that has stopped or restarted stays listed for 5 minutes."),
  ]);

/** @type {Record<string, string>} */
const ENTRIES = { api: "HTTP API", auth: "Forward auth", proxy: "Proxy", grpc: "Envoy" };

/** Only requests show how an app is, so each fact comes with its age. @type {(app: Upstream, now: string) => string} */
const appHealth = ({ url, answered, failed, unanswered, failures, server_errors, streams }, now) =>
  joinFacts(
    `${url} ${answered ? `last answered ${elapsed(answered, now)} ago` : "has not answered a request yet"}`,
    failed && `${plural(failures + server_errors, "failure")}, the last ${elapsed(failed, now)} ago`,
    unanswered !== undefined && `${plural(unanswered, "request")} sent since`,
    streams > 0 && plural(streams, "open stream"),
  );

/** @type {(gateway: Gateway, state: State) => Content} */
function gatewayHealth({ replica, upstream, key_set, unanswered }, { roster, now }) {
  const facts = joinFacts(
    upstream && appHealth(upstream, now),
    key_set && `${plural(key_set.keys, "token key")}${key_set.up ? "" : ", which it cannot refresh"}`,
    unanswered > 0 && `${plural(unanswered, "check")} that no limiter answered`,
  );
  return (
    facts && tag("div", `${roster.data?.replicas.find((r) => r.replica === replica)?.process ?? replica}: ${facts}`)
  );
}

/** Returns false in a deployment that has no gateway. @type {(state: State) => Content} */
export const gateways = (state) =>
  (state.roster.data?.replicas.some(({ role }) => role === "gateway") ?? false) &&
  drawAnswer(state.gateways, "gateway", state, (all) => {
    const entries = [...new Set(all.flatMap((gateway) => Object.keys(gateway.addresses)))];
    const appFailures = sum(all.map(({ upstream: app }) => (app ? app.failures + app.server_errors : 0)));
    const requests = (/** @type {string} */ entry, /** @type {string[]} */ ...outcomes) =>
      sum(all.flatMap((gateway) => outcomes.map((outcome) => gateway.requests[entry]?.[outcome] ?? 0)));
    const addresses = (/** @type {string} */ entry) =>
      [...new Set(all.flatMap((gateway) => gateway.addresses[entry] ?? []))].join(", ");
    return [
      table("gateways", entries, [
        { title: "Entry", cell: (entry) => withDetails(ENTRIES[entry] ?? entry, addresses(entry)) },
        { title: "Allowed", kind: "number", cell: (entry) => count(requests(entry, "allowed", "degraded")) },
        { title: "Refused", kind: "number", cell: (entry) => count(requests(entry, "refused")) },
        {
          title: "Errors",
          kind: "number",
          cell: (entry) => count(requests(entry, "rejected", "failed") + (entry === "proxy" ? appFailures : 0)),
        },
      ]),
      tag(
        "div.note",
        all.map((gateway) => gatewayHealth(gateway, state)),
        `Requests to ${plural(all.length, "replica")}, since each one started. Errors include allowed requests that the app failed.`,
      ),
    ];
  });
