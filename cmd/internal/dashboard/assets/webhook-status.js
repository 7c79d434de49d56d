// The page of a webhook: how far it has come, and each attempt at it.

/** @import { Content } from "./dom.js" */
/** @import { State, SubjectPage, WebhookStatus } from "./messages.js" */
/** @import { Tone } from "./parts.js" */
import { drawAnswer } from "./answer.js";
import { command, flag, lastArgument } from "./command.js";
import { tag } from "./dom.js";
import { clock, count, elapsed, joinFacts, timeLeft } from "./format.js";
import { link, webhookLink } from "./links.js";
import { badge, note, response, table, withDetails } from "./parts.js";
import { headPanel } from "./subject.js";
import { whyDead } from "./webhooks.js";

/** @type {Record<WebhookStatus["state"], Tone>} */
const TONES = { pending: "plain", retrying: "warn", delivered: "good", dead: "bad", cancelled: "plain" };

/** @type {(id: string, tenant: string, status: WebhookStatus, now: string) => Content} */
function drawStatus(id, tenant, status, now) {
  const { state, queue, host, accepted, attempts, next_attempt, priority } = status;
  const facts = joinFacts(
    `queue ${queue} to ${host}`,
    `accepted ${elapsed(accepted, now)} ago`,
    priority && `${priority} priority`,
    next_attempt && `next attempt in ${timeLeft(now, next_attempt)} at the earliest`,
    state === "dead" && whyDead(status),
  );
  return [
    tag("ul.standing", tag("li", badge(TONES[state], state), " Tenant ", link(tenant), ` · ${facts}`)),
    attempts.length > 0 &&
      table(`attempts ${tenant}`, attempts.toReversed(), [
        {
          title: "Attempt",
          cell: (a) => withDetails(a.error ?? `Delivered, with status ${a.http_status}`, response(a.response)),
        },
        { title: "Took", kind: "number", cell: (a) => `${count(a.ms)} ms` },
        {
          title: "At",
          kind: "number",
          cell: (a) => withDetails(clock(Date.parse(a.time)), `${elapsed(a.time, now)} ago`),
        },
      ]),
    status.history_incomplete &&
      note("Some attempts may be missing.", status.last_error && ` The last error was: ${status.last_error}`),
    state === "dead" &&
      note(
        "Once the receiver works again: ",
        command(`weir webhook redeliver ${flag("--tenant", tenant)} ${flag("--queue", queue)} ${lastArgument(id)}`),
      ),
  ];
}

/** @type {(page: SubjectPage, state: State) => Content} */
export const webhookPage = ({ name, statuses = {} }, state) =>
  headPanel(
    "Webhook",
    name,
    "plain",
    drawAnswer(statuses, "outbound", state, ({ webhooks, others = [], omitted }) => [
      webhooks.map(({ tenant, status, message }, i) =>
        tag(
          i > 0 ? "div.below" : "div",
          status ? drawStatus(name, tenant, status, state.now) : tag("p", "Tenant ", link(tenant), `: ${message}`),
        ),
      ),
      others.length > 0 &&
        note(
          "Other tenants have used this id too: ",
          others.map((tenant, i) => [i > 0 && ", ", webhookLink(name, tenant, tenant)]),
          omitted ? `, and ${count(omitted)} more.` : ".",
        ),
    ]),
  );
