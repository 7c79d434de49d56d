// The Go middleware writes the same texts. The tests of both read one file of examples.
import { isAgent } from "./mcp-intent.js";
import type { Check, Decision, RuleSummary } from "./messages.js";
import { formatAmount, formatWithUnit } from "./units.js";

/** Tells a model why its call was refused and what it can do about it. */
export function explain(check: Check, decision: Decision): string {
  const { reason, about } = decision;
  if (reason === "overloaded" || reason === "store_unavailable") {
    return `The service is unavailable. ${whenToRetry(decision)}`;
  }
  if (reason === "invalid_key") {
    return "The API key is not valid. Waiting will not help; tell the user.";
  }
  if (reason === "forbidden") {
    return explainForbidden(check, decision);
  }
  if (reason === "not_in_plan") {
    return explainNotInPlan(decision);
  }
  if (reason === "over_capacity") {
    return explainOverCapacity(check, decision);
  }
  if (reason === "blocked" && !decision.rule) {
    const advice = decision.retry_after_ms ? whenToRetry(decision) : "Waiting will not help; tell the user.";
    return `An operator has blocked your calls. ${advice}`;
  }
  const sentences = [`Rate limit exceeded for ${decision.resource}.`, whatIsSpent(check, decision)];
  if (about) {
    sentences.push(whatItCovers(about));
  }
  if (decision.action === "challenge") {
    sentences.push("The user can pass a challenge instead of waiting.");
  }
  return [...sentences, whenToRetry(decision)].join(" ");
}

function explainForbidden(check: Check, { rule, about, message }: Decision): string {
  const howToGiveIntent = isAgent(check)
    ? 'with the argument "intent": a short code for your purpose, such as fix.typo.'
    : "with _meta.intent set to a short code for your purpose, such as fix.typo.";
  const forbidden = `Forbidden by rule ${rule}`;
  if (message) {
    return `${forbidden}: ${message}. Waiting will not help; tell the user.`;
  }
  if (about?.requires === "intent") {
    return `${forbidden}: the call must say what it is for. Call again ${howToGiveIntent}`;
  }
  if (about?.requires) {
    return `${forbidden}: it requires ${about.requires}. Waiting will not help.`;
  }
  return `${forbidden}. Waiting will not help.`;
}

function explainNotInPlan({ resource, rule, about }: Decision): string {
  const excluded = `The user's plan does not include this call to ${resource} (rule ${rule}).`;
  const covers = about?.covers ? ` ${whatItCovers(about)}` : "";
  const advice = "Waiting will not help. Do the task another way, or tell the user that it needs another plan.";
  return `${excluded}${covers} ${advice}`;
}

function explainOverCapacity(check: Check, { rule, limit, about }: Decision): string {
  if (limit === 0) {
    return `Rule ${rule} allows no such calls. Waiting will not help.`;
  }
  let asked = "";
  if (about?.unit && limit !== undefined) {
    const amount = check.units?.[about.unit];
    const opening = amount === undefined ? "The" : `It asks for ${formatWithUnit(amount, about.unit)}, and the`;
    asked = ` ${opening} limit is ${allowance(limit, about)}.`;
  }
  return `The call asks for more than rule ${rule} ever allows.${asked} Waiting will not help; ask for less.`;
}

function whatIsSpent(check: Check, { reason, rule, limit = 0, remaining = 0, about }: Decision): string {
  if (!about) {
    return `Rule ${rule} allows ${limit}, with ${remaining} left.`;
  }
  const spent = `Rule ${rule} allows ${whoShares(about.per ?? [])} ${allowance(limit, about)}`;
  if (reason === "blocked") {
    return `${spent}, and blocks for a while after that.`;
  }
  const amount = about.unit ? check.units?.[about.unit] : undefined; // It is unknown if the limiter worked it out.
  const needs = amount === undefined ? "" : `; this call needs ${formatAmount(amount || 1, about.unit)}`;
  return `${spent}, with ${formatAmount(remaining, about.unit)} left${needs}.`;
}

/** The limit in words, such as "60 calls per minute". */
function allowance(limit: number, { unit, period }: RuleSummary): string {
  const amount = unit ? formatWithUnit(limit, unit) : count(limit, "call");
  return period ? `${amount} per ${period}` : amount;
}

/** Names those who share a counter, given the fields that its rule counts per. */
function whoShares(per: readonly string[]): string {
  let who = "all callers together";
  for (const field of per) {
    if (["principal", "user", "token", "api_key", "account"].includes(field)) {
      return "you";
    }
    if (field === "tenant") {
      who = "your whole tenant";
    } else if (field === "ip" || field === "subnet") {
      who = "your network address";
    }
  }
  return who;
}

function whatItCovers({ covers, unit }: RuleSummary): string {
  const counted = unit === "microusd" ? " that costs money" : ` that uses ${unit}`;
  return `It covers every call${covers ? ` with ${covers}` : ""}${unit ? counted : ""}.`;
}

function whenToRetry({ retry_after_ms: waitMs }: Decision): string {
  return waitMs ? `Try again in ${waitInWords(waitMs)}.` : "Try again later.";
}

/** It always rounds up, so that a model which waits as long as it is told is not refused again. */
function waitInWords(ms: number): string {
  const seconds = Math.ceil(ms / 1000);
  const minutes = Math.ceil(seconds / 60);
  const hours = Math.ceil(minutes / 60);
  if (seconds < 120) {
    return count(seconds, "second");
  }
  if (minutes < 60) {
    return count(minutes, "minute");
  }
  return hours < 48
    ? countWithRest(Math.floor(minutes / 60), "hour", minutes % 60, "minute")
    : countWithRest(Math.floor(hours / 24), "day", hours % 24, "hour");
}

function countWithRest(whole: number, unit: string, rest: number, smallerUnit: string): string {
  return rest === 0 ? count(whole, unit) : `${count(whole, unit)} ${count(rest, smallerUnit)}`;
}

function count(n: number, noun: string): string {
  return `${n} ${noun}${n === 1 ? "" : "s"}`;
}
