// Numbers and times, as people read them.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const timeOfDay = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

/** @type {(n: number) => string} */
export const count = (n) => whole.format(n);

/** @type {(n: number, noun: string) => string} */
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

/**
 * Writes a number with at most three digits, such as 1.2K. It never rounds a positive one down to 0.
 * @param {number} n
 */
export function compact(n) {
  if (n > 0 && n < 0.1) return "<0.1";
  return short.format(n < 10 ? Math.round(n * 10) / 10 : n);
}

/** Writes a share, which is 100% only if it is the whole. @type {(share: number) => string} */
export const percent = (share) =>
  share > 0.99 && share < 1 ? ">99%" : `${share < 0.1 ? compact(share * 100) : count(share * 100)}%`;

/** Writes an amount of what a rule counts. Money below a cent keeps its digits. @type {(n: number, unit?: string) => string} */
export function amount(n, unit) {
  if (unit !== "microusd") return count(n);
  const digits = { minimumFractionDigits: 2, maximumFractionDigits: n < 10_000 ? 6 : 2 };
  return `$${(n / 1e6).toLocaleString("en", digits)}`;
}

/** Writes a rough length of time, such as an age. @type {(ms: number) => string} */
export function duration(ms) {
  const seconds = Math.max(Math.round(ms / 1000), 0);
  const minutes = Math.round(seconds / 60);
  const hours = Math.round(minutes / 60);
  if (seconds < 100) return `${seconds}\u00a0s`;
  if (minutes < 100) return `${minutes}\u00a0min`;
  return hours < 48 ? `${hours}\u00a0h` : `${count(hours / 24)}\u00a0days`;
}

/** @type {(from: string, to: string) => string} */
export const elapsed = (from, to) => duration(Date.parse(to) - Date.parse(from));

/** The two units in which a wait is written, with their lengths in seconds, for the longest waits first. */
const WAIT_UNITS = /** @type {const} */ ([
  { from: 2 * 86_400, large: ["days", 86_400], small: ["h", 3600] },
  { from: 3600, large: ["h", 3600], small: ["min", 60] },
  { from: 100, large: ["min", 60], small: ["s", 1] },
]);

/**
 * Writes a time for which someone must wait. It is rounded up, so that they never come back too early.
 * @param {number} ms
 */
export function wait(ms) {
  if (ms > 0 && ms < 1000) return `${Math.ceil(ms)}\u00a0ms`;
  const seconds = Math.max(Math.ceil(ms / 1000), 0);
  const units = WAIT_UNITS.find(({ from }) => seconds >= from);
  if (!units) return `${seconds}\u00a0s`;
  const [[large, largeLength], [small, smallLength]] = [units.large, units.small];
  const rounded = Math.ceil(seconds / smallLength) * smallLength;
  const rest = (rounded % largeLength) / smallLength;
  return `${Math.floor(rounded / largeLength)}\u00a0${large}${rest > 0 ? `\u00a0${rest}\u00a0${small}` : ""}`;
}

/** @type {(now: string, until: string) => string} */
export const timeLeft = (now, until) => wait(Date.parse(until) - Date.parse(now));

/** @type {(ms: number) => string} */
export const clock = (ms) => timeOfDay.format(ms);

/** Puts the times in one of Weir's sentences into the reader's zone, as all others are. @type {(text: string) => string} */
export const localTimes = (text) =>
  text.replace(/(?<=(?:since|at|until|least) )\d{4}-\d\d-\d\dT[\d:]{8}(?:Z|[+-]\d\d:\d\d)/g, (time) => {
    const date = new Date(time);
    const isToday = date.toDateString() === new Date().toDateString();
    return `${isToday ? "" : `${date.toLocaleDateString("en", { dateStyle: "medium" })}, `}${clock(date.getTime())}`;
  });

/** @type {(numbers: number[]) => number} */
export const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

/** @type {(...parts: (string | false | undefined)[]) => string} */
export const joinFacts = (...parts) => parts.filter(Boolean).join(" · ");
