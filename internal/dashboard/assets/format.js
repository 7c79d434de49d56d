// Numbers and times, as people read them.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const timeOfDay = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

/** @type {(n: number) => string} */
export const count = (n) => whole.format(n);

/** @type {(n: number, noun: string) => string} */
export const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

/**
 * Never rounds something down to nothing.
 * @param {number} n
 */
export function brief(n) {
  if (n > 0 && n < 0.1) return "<0.1";
  return short.format(n < 10 ? Math.round(n * 10) / 10 : n);
}

/** @type {(share: number) => string} */
export const percent = (share) => `${share < 0.1 ? brief(share * 100) : count(share * 100)}%`;

/** @type {(ms: number) => string} */
export function duration(ms) {
  const seconds = Math.max(Math.round(ms / 1000), 0);
  const minutes = Math.round(seconds / 60);
  const hours = Math.round(minutes / 60);
  if (seconds < 100) return `${seconds}\u00a0s`;
  if (minutes < 100) return `${minutes}\u00a0min`;
  return hours < 48 ? `${hours}\u00a0h` : `${count(hours / 24)}\u00a0days`;
}

/** @type {(from: string, to: string) => string} */
export const between = (from, to) => duration(Date.parse(to) - Date.parse(from));

/** @type {(ms: number) => string} */
export const clock = (ms) => timeOfDay.format(ms);

/** @type {(numbers: number[]) => number} */
export const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

/** @type {(...parts: (string | false | undefined)[]) => string} */
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");
