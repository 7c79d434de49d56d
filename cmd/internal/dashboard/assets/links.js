// The addresses of subjects' pages, and the links to them.

/** @import { Check } from "./messages.js" */
import { html } from "./dom.js";

const [FIND, EXPLAIN] = ["#/find/", "#explain?"];

/** @type {(text: string) => string} */
export const searchHash = (text) => FIND + encodeURIComponent(text);

/** Returns the search in the page's address, if it has one. Its query says which webhook is meant. */
export function currentSearch() {
  if (!location.hash.startsWith(FIND)) return undefined;
  const [, encoded = "", query = ""] = /^(.*?)(?:\?(tenant=.*))?$/.exec(location.hash.slice(FIND.length)) ?? [];
  // URLSearchParams decodes without failing on a stray "%", but it gives "+" and "&" a meaning.
  const text = new URLSearchParams(`q=${encoded.replace(/[+&]/g, encodeURIComponent)}`).get("q");
  return text ? { text, query } : undefined;
}

/** Links a subject, written as alerts show it, to its page. @type {(subject: string, label?: string) => Element} */
export const link = (subject, label = subject) => html("a", { href: searchHash(subject) }, label);

/** @type {(tenant: string, label?: string) => Element} */
export const tenantLink = (tenant, label = tenant) => link(`tenant:${tenant}`, label);

/** @type {(webhook: {id: string, tenant: string, queue?: string}, label?: string) => Element} */
export const webhookLink = ({ id, tenant, queue = "" }, label = id) =>
  html("a", { href: `${searchHash(id)}?${new URLSearchParams({ tenant, queue })}` }, label);

/** Writes a check's fields as the Explain form takes them. @type {(check: Check) => [string, string][]} */
export const fieldsOf = (check) =>
  Object.entries(check).map(([name, value]) => {
    const pairs = typeof value === "object" && !Array.isArray(value) && Object.entries(value);
    return [name, (pairs ? pairs.map((pair) => pair.join("=")) : [value].flat()).join(", ")];
  });

/** @type {(check: Check, lease?: boolean) => Element} */
export const explainLink = (check, lease) =>
  html("a", { href: `${EXPLAIN}${new URLSearchParams(fieldsOf(check))}${lease ? "&lease=on" : ""}` }, "Explain");

/** Returns the fields of a check that the page's address asks to have explained. */
export const checkToExplain = () =>
  location.hash.startsWith(EXPLAIN) && new URLSearchParams(location.hash.slice(EXPLAIN.length));
