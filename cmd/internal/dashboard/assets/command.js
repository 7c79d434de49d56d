// The commands that the page offers for copying. Callers' text in them stays one argument, in which a
// shell expands nothing.

import { html, tag } from "./dom.js";

/** The --nats that commands need to reach this deployment. It is empty if the default does. */
let natsUrl = "";

/** @type {(url?: string) => void} */
export function setCommandNats(url = "") {
  natsUrl = url;
}

/** @param {string} text */
export function shellWord(text) {
  if (/^[\p{L}\p{N}_@%+:,./-]+$/u.test(text)) return text;
  // The fish shell takes a backslash as an escape even within single quotes, and the page shows
  // unprintable characters as escapes. Both need the $'…' form.
  if (!/[\\\p{C}]|[^\P{Z} ]/u.test(text)) return `'${text.replaceAll("'", "'\\''")}'`;
  const escapes = [...new TextEncoder().encode(text)].map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`);
  return `$'${escapes.join("")}'`;
}

/** A value that starts with a dash is joined to its flag, so that it is not read as another. @type {(name: string, value: string) => string} */
export const flag = (name, value) => `${name}${value.startsWith("-") ? "=" : " "}${shellWord(value)}`;

/** Writes the last argument of a command. @type {(value: string) => string} */
export const lastArgument = (value) => `${value.startsWith("-") ? "-- " : ""}${shellWord(value)}`;

/** No flag may follow "--", so in such a command --nats goes after the subcommand. @param {string} text */
function withNats(text) {
  if (!natsUrl) return text;
  const end = text.includes(" -- ") ? (/^weir(?: [a-z]+(?= ))*/.exec(text)?.[0].length ?? 0) : text.length;
  return `${text.slice(0, end)} ${flag("--nats", natsUrl)}${text.slice(end)}`;
}

/**
 * Shows a command, which one click selects. It wraps between words and not inside a flag. Its key keeps
 * a refresh from putting another command under the selection.
 * @param {string} text
 */
export function command(text) {
  const words = withNats(text)
    .split(/( )/)
    .map((word) => (word.trim() ? tag("span", word) : word));
  return html("code.command", { "data-key": text }, words);
}
