// Tells a role's current answer from an old or missing one, and says what is wrong with those.

/** @import { Content } from "./dom.js" */
/** @import { Answer, State } from "./messages.js" */
import { tag } from "./dom.js";
import { elapsed } from "./format.js";
import { empty } from "./parts.js";

/** An answer older than this is marked, even if nothing has failed yet. */
const OLD_MS = 15_000;

/** @type {(answer: Answer<unknown>, now: string, oldMs?: number) => boolean} */
export const isOld = (answer, now, oldMs = OLD_MS) =>
  answer.trouble !== undefined || (answer.at !== undefined && Date.parse(now) - Date.parse(answer.at) > oldMs);

/** Says that the first request has neither been answered nor failed. @type {(answer: Answer<unknown>) => boolean} */
export const isAwaited = (answer) => !answer.data && !answer.trouble;

/** Returns an answer's data, unless it is old. @type {<T>(answer: Answer<T>, now: string) => T | undefined} */
export const current = (answer, now) => (isOld(answer, now) ? undefined : answer.data);

/**
 * Says which process to restart. The page offers no command for that, because only the process's own
 * flags lead to the same NATS, Redis and policy.
 * @type {(role: string, state: State) => string}
 */
export function restartAdvice(role, { roster }) {
  const processes = new Set(roster.data?.replicas.filter((r) => r.role === role).map((r) => r.process));
  return processes.size > 0
    ? `Restart process ${[...processes].join(" and ")}, with the flags and environment that it had.`
    : "If a process ran it, restart that process with the flags and environment that it had.";
}

/** @type {(answer: Answer<unknown>, role: string, state: State) => [string, string]} */
export function troubleWith(answer, role, state) {
  switch (answer.trouble) {
    case "no_nats":
      return ["NATS does not answer", "This catches up when the connection is back."];
    case "no_role":
      return state.roster.data?.replicas.some((r) => r.role === role && r.state === "running")
        ? [`The ${role} role does not answer`, "It may be starting, or have just died."]
        : [`The ${role} role is not running`, restartAdvice(role, state)];
    case "not_allowed":
      return ["This process may not ask for this", `${answer.error}. Add that to its NATS user’s permissions.`];
    case "failed":
      return [`The ${role} role did not answer`, `See its log. The error was: ${answer.error}`];
    default:
      return [`Waiting for the ${role} role`, "It has been asked, and has not answered yet."];
  }
}

/**
 * Draws what a role answered. If the answer is missing or old, it says why and what to do.
 * @template T
 * @param {Answer<T>} answer
 * @param {string} role
 * @param {State} state
 * @param {(data: T) => Content} draw
 * @param {number} [oldMs] The age at which the answer is marked, for one that is asked for seldom.
 * @returns {Content}
 */
export function drawAnswer(answer, role, state, draw, oldMs) {
  const [title, advice] = troubleWith(answer, role, state);
  if (!answer.data || !answer.at) return empty(title, advice);
  if (!isOld(answer, state.now, oldMs)) return draw(answer.data);
  const age = ` What follows is ${elapsed(answer.at, state.now)} old. `;
  return [tag("p.notice", tag("strong", `${title}.`), age, advice), tag("div.old", draw(answer.data))];
}
