// Works out what is wrong: the firing alerts, and what the dashboard can see for itself.

/** @import { Alert, Severity, State } from "./messages.js" */
import { between, counted, dotted } from "./format.js";
import { current, isOld } from "./parts.js";

/**
 * @typedef {object} Problem
 * @property {Severity} severity
 * @property {string} title
 * @property {string} text
 * @property {string} [command] What to run next.
 * @property {string} [aside]
 * @property {boolean} [silenced]
 */

/** @type {Severity[]} */
const WORST_FIRST = ["critical", "high", "medium", "low"];

/** @type {Record<string, string>} */
const TITLES = {
  store_down: "Redis is failing",
  subnet_surge: "A subnet is flooding the service",
  anonymous_ip_hits: "An address keeps being refused",
  token_hits: "A principal keeps being refused",
  tenant_budget: "A tenant is near its budget",
  webhook_backlog: "Webhooks are backing up",
  dead_letters: "Webhooks were given up",
};

/**
 * A summary ends with a command. Callers' text before it is in double quotes, and is stepped over, so
 * that a name cannot pass for the command.
 */
const SUMMARY = /^((?:[^"]|"(?:[^"\\]|\\.)*")*?:) (weir .*)$/;

/** @type {(alert: Alert, now: string) => Problem} */
function fromAlert(alert, now) {
  const [, text = alert.summary, command] = (!alert.group && SUMMARY.exec(alert.summary)) || [];
  const aside = dotted(
    alert.alert,
    `for ${between(alert.since, now)}`,
    alert.silenced_until && `silenced for another ${between(now, alert.silenced_until)}`,
    alert.held === "grouped" && "paged as part of a storm",
  );
  const title = TITLES[alert.alert] ?? alert.alert;
  return { severity: alert.severity, title, text, command, aside, silenced: Boolean(alert.silenced_until) };
}

/** @type {(state: State, firing: Alert[]) => Generator<Problem>} */
function* ofLimiters({ replicas, now }, firing) {
  if (replicas.trouble) {
    const [text, command] =
      replicas.trouble === "no_role"
        ? [
            "None is running, so callers fail open or closed as they are set to. Start one on this NATS:",
            "weir serve --roles limiter",
          ]
        : ["They are stuck or overloaded, or NATS does not let this process ask them. Next:", "weir status"];
    yield { severity: "critical", title: "No limiter answers", text, command };
    return;
  }
  const live = current(replicas, now)?.filter((replica) => !replica.silent) ?? [];
  const failing = live.filter((replica) => !replica.store.up);
  if (failing.length > 0 && !firing.some((alert) => alert.alert === "store_down")) {
    const text = `${failing.length} of ${counted(live.length, "replica")} cannot use it, so each rule follows its on_store_failure. Next:`;
    yield { severity: "critical", title: "Redis is failing", text, command: "weir status" };
  }
  if (new Set(live.map((replica) => replica.policy)).size > 1) {
    const text = "That is normal during a rollout. If it lasts, look in their logs for a policy file that is wrong.";
    yield { severity: "medium", title: "Replicas have different policies", text };
  }
  if (live.length > 1 && live.some((replica) => replica.store.kind === "memory")) {
    const text =
      "A replica with counters in memory counts alone, so callers get more than their limit. Give each the same --redis.";
    yield { severity: "medium", title: "Replicas do not share their counters", text };
  }
}

/** @type {(state: State, firing: Alert[]) => Generator<Problem>} */
function* ofWebhooks({ webhooks, now }, firing) {
  if (webhooks.trouble === "failed" || (webhooks.trouble === "no_role" && webhooks.data)) {
    yield {
      severity: "high",
      title: "The outbound role does not answer",
      text: "Webhooks may not be leaving. Next:",
      command: "weir webhook queues",
    };
  }
  const answer = current(webhooks, now);
  const paused = answer?.buckets.filter((bucket) => bucket.paused && bucket.pending + bucket.retrying > 0) ?? [];
  if (paused.length > 0) {
    const text = `Nothing leaves ${counted(paused.length, "backlog")}: the rate is zero, or the policy has lost the queue. Next:`;
    yield { severity: "medium", title: "Webhooks are paused", text, command: "weir webhook queues" };
  }
  if (answer && answer.total.dead > 0 && !firing.some((alert) => alert.alert === "dead_letters")) {
    const text = `${counted(answer.total.dead, "webhook")} can be replayed or purged. Next:`;
    yield { severity: "low", title: "There are dead letters", text, command: "weir webhook dead" };
  }
}

/** @type {(state: State) => Generator<Problem>} */
function* ofAlerting({ alerts, now }) {
  if (alerts.trouble === "no_role") {
    const text = "Nobody is paged, and this list lacks the alerts. Start it on this NATS:";
    yield { severity: "medium", title: "The alerts role is not running", text, command: "weir serve --roles alerts" };
  } else if (!alerts.data || isOld(alerts, now)) {
    const text = "This list lacks the alerts until it does. Next:";
    yield { severity: "medium", title: "The alerts role does not answer", text, command: "weir alerts" };
  }
}

/** The worst comes first, and what is silenced last. @type {(state: State) => Problem[]} */
export function problemsOf(state) {
  if (state.replicas.trouble === "no_nats") {
    const text =
      "This process cannot reach it, so the panels show what was last known. Check the NATS servers and the way to them.";
    return [{ severity: "critical", title: "NATS does not answer", text }];
  }
  const firing = current(state.alerts, state.now)?.firing ?? [];
  const rank = (/** @type {Problem} */ p) => WORST_FIRST.indexOf(p.severity) + (p.silenced ? WORST_FIRST.length : 0);
  return [
    ...ofLimiters(state, firing),
    ...firing.map((alert) => fromAlert(alert, state.now)),
    ...ofWebhooks(state, firing),
    ...ofAlerting(state),
  ].sort((a, b) => rank(a) - rank(b));
}
