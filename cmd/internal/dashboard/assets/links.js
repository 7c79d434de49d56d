// The addresses of subjects' pages, and the links to them.

/** @import { Content } from "./dom.js" */
import { html } from "./dom.js";

const PREFIX = "#/find/";

/** @typedef {{text: string, tenant: string}} Search The tenant says whose webhook is meant, and may be empty. */

/** @type {(text: string, tenant?: string) => string} */
export const searchHash = (text, tenant) =>
  `${PREFIX}${encodeURIComponent(text)}${tenant ? `?${new URLSearchParams({ tenant })}` : ""}`;

/** Returns the search in the page's address, or undefined on the front page. @type {() => Search | undefined} */
export function currentSearch() {
  if (!location.hash.startsWith(PREFIX)) return undefined;
  const [, encoded = "", query] = /^(.*?)(?:\?(tenant=.*))?$/.exec(location.hash.slice(PREFIX.length)) ?? [];
  // URLSearchParams decodes without failing on a stray "%", but it gives "+" and "&" a meaning.
  const text = new URLSearchParams(`q=${encoded.replace(/[+&]/g, encodeURIComponent)}`).get("q");
  return text ? { text, tenant: new URLSearchParams(query).get("tenant") ?? "" } : undefined;
}

/** Links a subject, written as alerts show it, to its page. @type {(subject: string, label?: string) => Element} */
export const link = (subject, label = subject) => html("a", { href: searchHash(subject) }, label);

/** @type {(id: string, tenant: string, label?: string) => Element} */
export const webhookLink = (id, tenant, label = id) => html("a", { href: searchHash(id, tenant) }, label);

/** @type {(subjects: string[]) => Content} */
export const linkList = (subjects) => subjects.map((subject, i) => [i > 0 && ", ", link(subject)]);
