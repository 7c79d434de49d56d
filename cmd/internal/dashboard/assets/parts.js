// The small pieces that panels are made of.

/** @import { Content } from "./dom.js" */
/** @import { Answer, Source, State, Tone } from "./messages.js" */
import { html, svg, tag } from "./dom.js";
import { count, elapsed } from "./format.js";

/**
 * What outlasts a refresh of the data: the lists that are expanded, the service that is charted alone, the command
 * that was copied, and the flag that commands need.
 * @type {{expanded: Set<string>, service?: string, copied?: string, natsFlag?: string}}
 */
export const view = { expanded: new Set() };

/** How many rows a list shows until the reader expands it. */
const COLLAPSED_ROWS = 5;

/** @type {(tone: Tone, text: string) => Element} */
export const badge = (tone, text) => tag(`span.badge.${tone}`, text);

/** Shows what a receiver answered. Someone else wrote it, so it is set apart. @type {(text?: string) => Content} */
export const response = (text) => text && tag("samp.response", text.replace(/\s+/g, " "));

/** @type {(...content: Content[]) => Element} */
export const note = (...content) => tag("p.note", content);

/** @type {(title: string, ...advice: Content[]) => Element} */
export const empty = (title, ...advice) => tag("div.empty", tag("strong", title), tag("p", advice));

/** Says whose an answer is, while limiters have different policies. @type {(source?: Source) => Content} */
export const sourceNotice = (source) =>
  source?.others &&
  tag(
    "p.notice",
    `This is policy ${source.policy}, as process ${source.process} has it. Another is in force in ${source.others.join(", ")}.`,
  );

/** A cell's main text, with details under it. @type {(main: Content, details: Content) => Content} */
export const withDetails = (main, details) => [tag("div.main", main), details && tag("div.details", details)];

/** A bar that is filled to a share of its width, and may have a mark. @type {(share: number, tone: Tone, mark?: number) => Element} */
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
 * Returns the items of a list that are shown, and the button that shows or hides the rest.
 * @template T
 * @param {string} name
 * @param {T[]} items
 * @returns {[T[], Content]}
 */
export function collapse(name, items, most = COLLAPSED_ROWS) {
  if (items.length <= most) return [items, false];
  const open = view.expanded.has(name);
  const label = open ? "Show fewer" : `Show all ${count(items.length)}`;
  return [
    open ? items : items.slice(0, most),
    html("button.more", { "data-list": name, "aria-expanded": open }, label),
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
export function table(name, rows, columns, most = COLLAPSED_ROWS) {
  const [shown, button] = collapse(name, rows, most);
  const titles = columns.map((column) => html("th", { scope: "col", class: column.kind }, column.title));
  const cells = (/** @type {T} */ row) => columns.map((column) => html("td", { class: column.kind }, column.cell(row)));
  const body = shown.map((row) => {
    // A row is keyed by its first link and its command, so that they stay selected when rows arrive.
    const element = tag("tr", cells(row));
    const key = ["a", ".command"].map((selector) => element.querySelector(selector)?.textContent);
    element.setAttribute("data-key", key.join(" "));
    return element;
  });
  return [tag("table", tag("thead", tag("tr", titles)), tag("tbody", body)), button];
}

/** Returns an answer's data, unless something has gone wrong since. @type {<T>(answer: Answer<T>) => T | undefined} */
export const current = (answer) => (answer.trouble ? undefined : answer.data);

/**
 * Draws what a role answered. If the answer is missing or old, it says why and what to do.
 * @type {<T>(answer: Answer<T>, role: string, state: State, draw: (data: T) => Content) => Content}
 */
export function drawAnswer({ data, at, trouble, error }, role, { absences, now }, draw) {
  if (data && !trouble) return draw(data);
  const [title = "", advice] = {
    no_nats: ["NATS does not answer", "This catches up when the connection is back."],
    no_role: [absences[role]?.title, absences[role]?.advice],
    not_allowed: ["This process may not ask for this", `${error}. Add that to its NATS user’s permissions.`],
    failed: [`The ${role} role did not answer`, `See its log. The error was: ${error}`],
    awaited: [`Waiting for the ${role} role`, "It has been asked, and has not answered yet."],
  }[trouble ?? "awaited"];
  if (!data || !at) return empty(title, advice);
  const age = ` What follows is ${elapsed(at, now)} old. `;
  return [tag("p.notice", tag("strong", `${title}.`), age, advice), tag("div.old", draw(data))];
}
