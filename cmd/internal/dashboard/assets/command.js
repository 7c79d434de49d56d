// The commands that the page offers. Weir writes them, with callers' text already quoted for a shell.

/** @import { Content } from "./dom.js" */
/** @import { Offer } from "./messages.js" */
import { html, tag } from "./dom.js";
import { view } from "./parts.js";

/** No flag may follow "--", so in such a command --nats goes after the subcommand. @param {string} text */
function withNats(text) {
  if (!view.natsFlag || !text.startsWith("weir ")) return text;
  const end = text.includes(" -- ") ? (/^weir(?: [a-z]+(?= ))*/.exec(text)?.[0].length ?? 0) : text.length;
  return `${text.slice(0, end)} ${view.natsFlag}${text.slice(end)}`;
}

/**
 * Shows a command, with a button that copies it. It wraps between words and not inside a flag. Its key keeps
 * a refresh from putting another command under the selection or the focus.
 * @param {string} text
 */
export function command(text) {
  const words = withNats(text)
    .split(/( )/)
    .map((word) => (word.trim() ? tag("span", word) : word));
  const button = html("button.copy", { title: "Copy the command" }, view.copied === text ? "Copied" : "Copy");
  return html("span.offer", { "data-key": text }, tag("code.command", words), button);
}

/** @type {(offer: Offer) => Content} */
export const offer = ({ text, command: line }) => html("p.next", { "data-key": line }, text, " ", command(line));

/** Copies the command beside a button. The newer clipboard API would not work on a page served without TLS. @param {Element} button */
export function copyCommand({ parentElement: both, previousElementSibling: code }) {
  if (code) getSelection()?.selectAllChildren(code);
  view.copied = document.execCommand("copy") ? both?.dataset.key : undefined;
}
