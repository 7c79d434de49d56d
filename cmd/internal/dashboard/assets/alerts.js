// Turns firing alerts into items of the list of problems.

/** @import { Alert, State } from "./messages.js" */
/** @import { Problem } from "./problems.js" */
import { current } from "./answer.js";
import { elapsed, joinFacts, timeLeft } from "./format.js";

/** @type {Record<string, string>} */
const TITLES = {
  store_down: "Redis is failing",
  subnet_surge: "A subnet is flooding the service",
  anonymous_ip_hits: "An address keeps being refused",
  token_hits: "A principal keeps being refused",
  tenant_budget: "A tenant is near its budget",
  webhook_backlog: "Webhooks are backing up",
  dead_letters: "Webhooks were given up",
  replica_silent: "A process has gone silent",
  role_failing: "A role cannot work",
  target_failing: "Pages are not reaching on-call",
  capacity_full: "Something shared is full",
};

/** The alerts whose subject is a caller. */
const ABOUT_CALLERS = ["token_hits", "anonymous_ip_hits", "subnet_surge"];

/**
 * A summary ends with a command. Callers' text before it is in double quotes, and is stepped over, so
 * that a name cannot pass for the command.
 */
const SUMMARY = /^((?:[^"]|"(?:[^"\\]|\\.)*")*?:) (weir .*)$/;

/** Says what has been done about an alert that is still firing, if anything. @type {(alert: Alert, state: State) => string | undefined} */
function whatWasDone({ alert, subject, since, change }, { now, webhooks }) {
  if (alert === "dead_letters") {
    return current(webhooks, now)?.cleared?.includes(subject)
      ? "None is left: they were replayed or purged."
      : undefined;
  }
  if (!change) return undefined;
  const terms = `${change.until ? ` for another ${timeLeft(now, change.until)}` : ""}${change.by ? `, by ${change.by}` : ""}`;
  if (change.kind === "block") return `It is blocked${terms}.`;
  return Date.parse(change.since) > Date.parse(since) ? `Its limit is now ${change.limit}${terms}.` : undefined;
}

/** @type {(alert: Alert, state: State) => Problem} */
export function problemOfAlert(alert, state) {
  const dealtWith = alert.group ? undefined : whatWasDone(alert, state);
  // A storm's summary quotes its members as they were shown, so it is not searched for a command.
  let [, text = alert.summary, command] = (!alert.group && SUMMARY.exec(alert.summary)) || [];
  if (alert.group) text = text.replace(/ Next: weir alerts$/, "");
  // The command would replace a change that is in force by a shorter one, so it is left out, with the
  // sentence that leads up to it.
  if (command && (dealtWith || alert.change)) {
    text = text.slice(0, text.lastIndexOf(". ") + 1);
    if (!dealtWith) text += ` It already has a live limit of ${alert.change?.limit}, which a new one would replace.`;
    command = undefined;
  }
  const name = ABOUT_CALLERS.includes(alert.alert) ? alert.subject : alert.tenant;
  const title = TITLES[alert.alert] ?? alert.alert;
  return {
    key: `${alert.alert} ${alert.subject}`,
    subject: name && alert.subject.endsWith(name) ? undefined : alert.subject,
    severity: alert.severity,
    title: alert.group ? `A storm: ${title.toLowerCase()}` : title,
    names: name && !alert.group ? [name] : [],
    text,
    command: alert.group ? "weir alerts" : command,
    dealtWith,
    silenced: Boolean(alert.silenced_until),
    facts: joinFacts(
      alert.alert,
      `for ${elapsed(alert.since, state.now)}`,
      alert.silenced_until && `silenced for another ${timeLeft(state.now, alert.silenced_until)}`,
      alert.held === "grouped" && "paged as part of a storm",
    ),
  };
}

/** How many of a storm's members are linked. */
const MEMBERS_NAMED = 3;

/** A storm is one item, which stands for its members. @type {(firing: Alert[], state: State) => Problem[]} */
export function problemsOfAlerts(firing, state) {
  const storms = new Set(firing.filter((alert) => alert.group).map((alert) => alert.alert));
  const members = firing.filter((alert) => alert.held === "grouped" && storms.has(alert.alert));
  return firing
    .filter((alert) => !members.includes(alert))
    .map((alert) => {
      const problem = problemOfAlert(alert, state);
      if (!alert.group) return problem;
      const own = members.filter((member) => member.alert === alert.alert);
      return { ...problem, names: own.slice(0, MEMBERS_NAMED).map((member) => member.subject) };
    });
}
