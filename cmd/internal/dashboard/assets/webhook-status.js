// The page of a webhook: how far it has come, and each attempt at it.

/** @import { Content } from "./dom.js" */
/** @import { FoundWebhook, State, SubjectPage, Tone, WebhookStatus } from "./messages.js" */
import { command } from "./command.js";
import { tag } from "./dom.js";
import { clock, count, elapsed, joinFacts, timeLeft } from "./format.js";
import { tenantLink, webhookLink } from "./links.js";
import { badge, drawAnswer, note, response, table, withDetails } from "./parts.js";
import { headPanel } from "./subject.js";
import { backlogTable, whyDead } from "./webhooks.js";

/** @type {Record<WebhookStatus["state"], Tone>} */
const TONES = { pending: "plain", retrying: "warn", delivered: "good", dead: "bad", cancelled: "plain" };

/** @type {(webhook: FoundWebhook, now: string) => Content} */
function drawStatus({ tenant, status, message, backlog, redeliver }, now) {
  if (!status) return tag("p", "Tenant ", tenantLink(tenant), `: ${message}`);
  const { state, queue, host, accepted, attempts, next_attempt, priority } = status;
  const facts = joinFacts(
    `queue ${queue} to ${host}`,
    `accepted ${elapsed(accepted, now)} ago`,
    priority && `${priority} priority`,
    next_attempt && `next attempt in ${timeLeft(now, next_attempt)} at the earliest`,
    state === "dead" && whyDead(status),
  );
  return [
    tag("ul.standing", tag("li", badge(TONES[state], state), " Tenant ", tenantLink(tenant), ` · ${facts}`)),
    backlog && backlogTable(`backlog ${tenant}`, [{ ...backlog, tenant }], now),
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
    redeliver && note("Once the receiver works again: ", command(redeliver)),
  ];
}

/** @type {(page: SubjectPage, state: State) => Content} */
export const webhookPage = ({ name, statuses = {} }, state) =>
  headPanel(
    "Webhook",
    name,
    "plain",
    drawAnswer(statuses, "outbound", state, ({ webhooks, others = [], omitted }) => [
      webhooks.map((webhook, i) => tag(i > 0 ? "div.below" : "div", drawStatus(webhook, state.now))),
      others.length > 0 &&
        note(
          "Other tenants have used this id too: ",
          others.map((tenant, i) => [i > 0 && ", ", webhookLink({ id: name, tenant }, tenant)]),
          omitted ? `, and ${count(omitted)} more.` : ".",
        ),
    ]),
  );
