// The pieces that panels are made of.

/** @import { Content } from "./dom.js" */
/** @import { Reading } from "./messages.js" */
import { html, svg, tag } from "./dom.js";
import { between, count } from "./format.js";

/** @typedef {"good" | "warn" | "bad" | "plain"} Tone */

/** How many rows a list has until it is unfolded. */
const FOLDED_ROWS = 5;
/** An answer older than this is marked, even if nothing has failed yet. */
const OLD_MS = 15_000;

/** The names of the lists that the reader has unfolded. @type {Set<string>} */
export const unfolded = new Set();

/** @type {(tone: Tone, text: string) => Element} */
export const badge = (tone, text) => tag(`span.badge.${tone}`, text);

/**
 * A command, which one click selects. It wraps between words, not inside a flag. Its key keeps a refresh
 * from putting another command under the selection.
 * @param {string} text
 */
export function command(text) {
  const words = text.split(/( )/).map((word) => (word.trim() ? tag("span", word) : word));
  return html("code.command", { "data-key": text }, words);
}

/** @type {(...content: Content[]) => Element} */
export const note = (...content) => tag("p.note", content);

/** @type {(title: string, ...advice: Content[]) => Element} */
export const empty = (title, ...advice) => tag("div.empty", tag("strong", title), tag("p", advice));

/** A cell's main text, with details under it. @type {(main: Content, details: Content) => Content} */
export const stacked = (main, details) => [tag("div.main", main), details && tag("div.details", details)];

/** @type {(share: number, tone: Tone, mark?: number) => Element} */
export function meter(share, tone, mark) {
  const at = `${(mark ?? 0) * 100}%`;
  return svg(
    `svg.meter.${tone}`,
    { "aria-hidden": true },
    svg("rect.track", { width: "100%", y: 2, height: 6, rx: 3 }),
    svg("rect.level", { width: `${Math.min(share, 1) * 100}%`, y: 2, height: 6, rx: 3 }),
    mark !== undefined && svg("line", { x1: at, x2: at, y1: 0, y2: 10 }),
  );
}

/**
 * Cuts a long list short, and makes the button that shows the rest.
 * @template T
 * @param {string} name
 * @param {T[]} items
 * @returns {[T[], Content]}
 */
export function fold(name, items, most = FOLDED_ROWS) {
  if (items.length <= most) return [items, false];
  const open = unfolded.has(name);
  const label = open ? "Show fewer" : `Show all ${count(items.length)}`;
  return [
    open ? items : items.slice(0, most),
    html("button.more", { "data-fold": name, "aria-expanded": open }, label),
  ];
}

/**
 * @template T
 * @typedef {{title: string, kind?: "number" | "graphic", cell: (row: T) => Content}} Column
 */

/**
 * @template T
 * @param {string} name
 * @param {T[]} rows
 * @param {Column<T>[]} columns
 * @returns {Content}
 */
export function table(name, rows, columns, most = FOLDED_ROWS) {
  const [shown, button] = fold(name, rows, most);
  const titles = columns.map((column) => html("th", { scope: "col", class: column.kind }, column.title));
  const cells = (/** @type {T} */ row) => columns.map((column) => html("td", { class: column.kind }, column.cell(row)));
  const body = shown.map((row) => tag("tr", cells(row)));
  return [tag("table", tag("thead", tag("tr", titles)), tag("tbody", body)), button];
}

/** @type {(reading: Reading<unknown>, now: string) => boolean} */
export const isOld = (reading, now) =>
  reading.trouble !== undefined || (reading.at !== undefined && Date.parse(now) - Date.parse(reading.at) > OLD_MS);

/** The data of a reading, if it can be trusted to be current. @type {<T>(reading: Reading<T>, now: string) => T | undefined} */
export const current = (reading, now) => (isOld(reading, now) ? undefined : reading.data);

/** @type {(reading: Reading<unknown>, role: string) => [string, Content]} */
function troubleWith(reading, role) {
  switch (reading.trouble) {
    case "no_nats":
      return ["NATS does not answer", "It catches up when the connection is back."];
    case "no_role":
      return [`The ${role} role is not running`, ["Start it on this NATS: ", command(`weir serve --roles ${role}`)]];
    case "failed":
      return [
        `The ${role} role did not answer`,
        `See its log, and whether NATS lets this process ask it. The error was: ${reading.error}`,
      ];
    default:
      return [`Waiting for the ${role} role`, "It has been asked, and has not answered yet."];
  }
}

/**
 * Draws what a role answered. If the answer is missing or old, it says why and what to do.
 * @template T
 * @param {Reading<T>} reading
 * @param {string} role
 * @param {string} now
 * @param {(data: T) => Content} draw
 * @returns {Content}
 */
export function answered(reading, role, now, draw) {
  const [title, advice] = troubleWith(reading, role);
  if (!reading.data || !reading.at) return empty(title, advice);
  if (!isOld(reading, now)) return draw(reading.data);
  const age = ` What follows is ${between(reading.at, now)} old. `;
  return [tag("p.notice", tag("strong", `${title}.`), age, advice), tag("div.old", draw(reading.data))];
}
