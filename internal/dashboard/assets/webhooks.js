// Webhooks that are waiting, and those that were given up.

/** @import { Content } from "./dom.js" */
/** @import { Letter, State } from "./messages.js" */
import { tag } from "./dom.js";
import { between, count, counted, dotted, duration } from "./format.js";
import { answered, badge, command, empty, note, stacked, table } from "./parts.js";

/** @type {Record<string, string>} */
const REASONS = {
  exhausted: "Out of retries",
  final_status: "Rejected for good",
  forbidden_address: "Address is not public",
  expired: "Expired",
  parked_too_long: "URL kept failing",
  no_room: "No room to retry",
};

/** @type {(letter: Letter) => string} */
const why = ({ reason, error }) => `${REASONS[reason] ?? reason}${error ? `: ${error}` : ""}`;

/** @type {(state: State) => Content} */
export const backlogs = ({ webhooks, now }) =>
  answered(webhooks, "outbound", now, ({ buckets, omitted }) => {
    const waiting = buckets.filter((bucket) => bucket.pending + bucket.retrying > 0);
    if (waiting.length === 0) {
      return empty(
        "No webhook is waiting",
        "Those that arrive faster than their queue’s rate wait here. To send one: ",
        command("weir webhook send --help"),
      );
    }
    return [
      table("backlogs", waiting, [
        {
          title: "Tenant",
          cell: (b) => stacked(b.tenant ?? "(all tenants)", dotted(b.queue, b.rate || "not in the policy")),
        },
        {
          title: "Waiting",
          kind: "number",
          cell: (b) => stacked(count(b.pending + b.retrying), b.retrying > 0 && `${count(b.retrying)} to retry`),
        },
        {
          title: "Drains in",
          kind: "number",
          cell: (b) =>
            stacked(
              b.paused ? badge("warn", "paused") : duration(b.drain_ms),
              b.oldest && `oldest ${between(b.oldest, now)}`,
            ),
        },
      ]),
      omitted > 0 &&
        waiting.length === buckets.length &&
        note("These are the largest. For the rest: ", command("weir webhook queues")),
    ];
  });

/** @type {(state: State) => Content} */
export const deadLetters = ({ webhooks, now }) =>
  answered(webhooks, "outbound", now, ({ letters, total }) => {
    if (total.dead === 0) {
      return empty(
        "No dead letters",
        "A webhook that is given up is kept here, and can be sent again with ",
        command("weir webhook replay"),
      );
    }
    return [
      table("dead", letters, [
        {
          title: "Webhook",
          cell: (l) => stacked(dotted(l.tenant, l.id), [tag("div", why(l)), `${l.queue} to ${l.host}`]),
        },
        {
          title: "Given up",
          kind: "number",
          cell: (l) => stacked(`${between(l.died, now)} ago`, counted(l.attempts, "attempt")),
        },
      ]),
      note(
        total.dead > letters.length && `These are the oldest of ${count(total.dead)}. `,
        "Once the receiver works again: ",
        command("weir webhook replay --tenant TENANT"),
      ),
    ];
  });
