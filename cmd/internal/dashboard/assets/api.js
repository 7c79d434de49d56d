// Requests to the process that served the page.

/** @import { Answer, Explained, Policy, SearchResult, State } from "./messages.js" */

const TIMEOUT_MS = 8000;

/**
 * @param {string} path
 * @param {RequestInit} [init]
 */
async function request(path, init) {
  // The document's own URL may carry a password, which fetch refuses. The location's does not.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { ...init, signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => {
    throw new Error("Weir does not answer");
  });
  if (response.ok) return response.json();
  if (response.status === 401) throw new Error("the token is no longer accepted; reload the page");
  const failure = await response.json().catch(() => undefined);
  throw new Error(failure?.error?.message ?? `the server answers with status ${response.status}`);
}

/** @type {(span: string) => Promise<State>} */
export const fetchState = (span) => request(`api/state?span=${span}`);

/** @type {() => Promise<Answer<Policy>>} */
export const fetchPolicy = () => request("api/policy");

/** @type {(search: string, query: string) => Promise<SearchResult>} */
export const fetchSearch = (search, query) => request(`api/find?${new URLSearchParams({ q: search })}&${query}`);

/** @type {(check: object, lease: boolean) => Promise<Explained & {at: string}>} */
export const explain = (check, lease) =>
  request("api/explain", { method: "POST", body: JSON.stringify({ check, lease }) });

/** @type {(error: unknown) => string} */
export const causeOf = (error) => (error instanceof Error ? error.message : String(error));
