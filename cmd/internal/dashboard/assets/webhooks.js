// Webhooks that are waiting, and those that were given up.

/** @import { Content } from "./dom.js" */
/** @import { Bucket, Letter, Parking, State } from "./messages.js" */
import { command } from "./command.js";
import { tag } from "./dom.js";
import { clock, count, elapsed, joinFacts, plural, timeLeft, wait } from "./format.js";
import { tenantLink, webhookLink } from "./links.js";
import { badge, drawAnswer, empty, note, response, table, withDetails } from "./parts.js";

/** @type {Record<string, string>} */
const REASONS = {
  exhausted: "Out of retries",
  final_status: "Rejected for good",
  forbidden_address: "Address is not public",
  expired: "Expired",
  parked_too_long: "URL kept failing",
  no_room: "No room to retry",
};

/** @type {(webhook: {reason?: string, error?: string}) => string} */
export const whyDead = ({ reason = "", error }) => `${REASONS[reason] ?? reason}${error ? `: ${error}` : ""}`;

/** @type {(parking: Parking, now: string) => string} */
function describeParking({ webhooks, urls, host, error, retry_after, until }, now) {
  const cause = `${host} ${retry_after ? "asked for a wait" : "keeps failing"} (${error})`;
  const others = urls > 1 ? ` In all, ${count(urls)} URLs are failing.` : "";
  return `${count(webhooks)} parked, because ${cause}. Weir tries again at ${clock(Date.parse(until))}, in ${timeLeft(now, until)}.${others}`;
}

/** @type {(bucket: Bucket) => Content} */
const owner = ({ tenant }) => (tenant ? tenantLink(tenant) : "(all tenants)");

/** @type {(bucket: Bucket) => Content} */
function drainTime({ paused, parked, drain_ms, drain_at_least }) {
  if (paused) return badge("warn", "paused");
  if (parked) return badge("warn", "parked");
  return `${drain_at_least ? "at least " : ""}${wait(drain_ms)}`;
}

/** @type {(bucket: Bucket) => boolean} */
export const hasBacklog = (bucket) => bucket.pending + bucket.retrying > 0;

/** @type {(name: string, buckets: Bucket[], now: string) => Content} */
export const backlogTable = (name, buckets, now) =>
  table(name, buckets, [
    {
      title: "Backlog",
      cell: (b) =>
        withDetails(owner(b), [
          joinFacts(b.queue, b.rate, b.ahead !== undefined && `behind ${count(b.ahead)} of other tenants`),
          b.parked && tag("div", describeParking(b.parked, now)),
        ]),
    },
    {
      title: "Waiting",
      kind: "number",
      cell: (b) => withDetails(count(b.pending + b.retrying), b.retrying > 0 && `${count(b.retrying)} to retry`),
    },
    {
      title: "Drains in",
      kind: "number",
      cell: (b) => withDetails(drainTime(b), b.oldest && `oldest ${elapsed(b.oldest, now)}`),
    },
  ]);

/** @type {(state: State) => Content} */
export const backlogs = (state) =>
  drawAnswer(state.webhooks, "outbound", state, ({ buckets, omitted, problems }) => {
    // A backlog that is stuck comes first, however small it is.
    const all = [...(problems?.paused?.buckets ?? []), ...(problems?.parked?.buckets ?? []), ...buckets];
    const waiting = [...new Map(all.filter(hasBacklog).map((b) => [`${b.queue}/${b.tenant}`, b])).values()];
    if (waiting.length === 0) {
      return empty("No webhook is waiting", "Those that arrive faster than their queue’s rate wait here.");
    }
    return [
      backlogTable("backlogs", waiting, state.now),
      omitted > 0 &&
        buckets.every(hasBacklog) &&
        note("These are the largest, and those that are stuck. Search for any other tenant."),
    ];
  });

/** @type {(letter: Letter) => Content} */
const letterError = (letter) => [tag("div", `${whyDead(letter)} (${letter.host})`), response(letter.response)];

/** @type {(name: string, letters: Letter[], now: string) => Content} */
export const letterTable = (name, letters, now) =>
  table(name, letters, [
    { title: "Webhook", cell: (l) => withDetails(webhookLink(l), letterError(l)) },
    {
      title: "Given up",
      kind: "number",
      cell: (l) => withDetails(`${elapsed(l.died, now)} ago`, plural(l.attempts, "attempt")),
    },
  ]);

/** @type {(state: State) => Content} */
export const deadLetters = (state) =>
  drawAnswer(state.webhooks, "outbound", state, ({ letters = [], problems, total }) => {
    if (total.dead === 0)
      return empty("No dead letters", "A webhook that is given up is kept here, and can be sent again.");
    const { buckets = [], count: bucketCount = 0 } = problems?.dead ?? {};
    const oldest = (/** @type {Bucket} */ { queue, tenant }) => {
      const letter = letters.find((l) => l.queue === queue && l.tenant === (tenant ?? l.tenant));
      return letter ? [`${queue} · oldest `, webhookLink(letter), letterError(letter)] : queue;
    };
    return [
      table("dead", buckets, [
        { title: "Tenant", cell: (b) => withDetails(owner(b), oldest(b)) },
        { title: "Given up", kind: "number", cell: (b) => count(b.dead) },
      ]),
      bucketCount > buckets.length || buckets.length === 0
        ? note(
            `There are ${count(total.dead)} in all. Search for any other tenant, or list them: `,
            command("weir webhook dead"),
          )
        : note("A tenant’s page lists its dead letters, and says how to send them again."),
    ];
  });
