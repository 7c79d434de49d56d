// The result of a search: the page of each subject that it names, or else why there is none.

/** @import { Content } from "./dom.js" */
/** @import { Answer, Policy, SearchResult, State, SubjectPage } from "./messages.js" */
/** @import { Problem } from "./problems.js" */
import { isAwaited, troubleWith } from "./answer.js";
import { html, tag } from "./dom.js";
import { link } from "./links.js";
import { problemList, verdict } from "./overview.js";
import { badge, note } from "./parts.js";
import { processTable } from "./replicas.js";
import { callerPage, headPanel } from "./subject.js";
import { webhookPage } from "./webhook-status.js";

/** Alerts can also be about a process, a role, Redis or an on-call target. @type {(name: string, state: State, problems: Problem[]) => Content} */
function partOfWeir(name, state, problems) {
  const own = problems.filter((problem) => problem.subject === name);
  const replicas = state.roster.data?.replicas.filter(({ process, role }) => [process, role].includes(name)) ?? [];
  if (own.length + replicas.length === 0 && name !== "redis") return false;
  return headPanel("Part of Weir", name, "plain", [
    own.length > 0 ? problemList("own problems", own) : tag("p", "It has no problem now."),
    replicas.length > 0 && processTable(replicas, state),
  ]);
}

/** A search that found nothing says where it could not look. @type {(result: SearchResult, state: State) => Content} */
function notFound({ name, pages }, state) {
  /** @type {[Answer<unknown> | undefined, string, string][]} */
  const sources = pages.flatMap((page) => [
    [page.changes, "limiter", "Live changes"],
    [page.usage, "limiter", "Use of limits"],
    [page.hits, "audit", "Recent hits"],
    [page.webhooks, "outbound", "Backlogs"],
    [page.statuses, "outbound", "Webhook ids"],
  ]);
  if (sources.some(([answer]) => answer && isAwaited(answer))) return searching(name);
  const gaps = sources.flatMap(([answer, role, what]) =>
    answer?.trouble ? `${what} could not be searched. ${troubleWith(answer, role, state).join(". ")}` : [],
  );
  return headPanel("Nothing found for", name, "plain", [
    tag(
      "p",
      "No tenant, user or webhook of this name has a recent trace. Names are compared exactly, with their case.",
    ),
    [...new Set(gaps)].map((gap) => note(gap)),
    note(
      "To see the limits that it would have, open it as ",
      link(`tenant:${name}`, "a tenant"),
      " or as ",
      link(`user:${name}`, "a user"),
      ".",
    ),
  ]);
}

/** @type {(text: string) => Content} */
const searching = (text) => headPanel("Searching for", text, "plain", false);

/**
 * @param {{text: string, result?: SearchResult, failure: string}} search
 * @param {State} state
 * @param {Problem[]} problems
 * @param {Policy} [policy]
 * @returns {Content}
 */
export function searchPage({ text, result, failure }, state, problems, policy) {
  const headline = verdict(state, problems);
  const back = tag(
    "p.wide",
    html("a", { href: "#" }, "← The whole deployment"),
    " ",
    badge(headline.tone, headline.text),
  );
  const error = failure && html("p.notice.bad.wide", { role: "alert" }, tag("strong", "The search failed: "), failure);
  if (!result) return [back, error || searching(text)];
  const draw = (/** @type {SubjectPage} */ page) =>
    html(
      "article.subject.wide",
      { "data-key": `${page.kind} ${page.name}` },
      page.kind === "webhook" ? webhookPage(page, state) : callerPage(page, state, policy),
    );
  // A pasted sentence that begins with "user:" can also be read as one long name. Beside the user that
  // was meant, that reading would show a second user who is "not blocked".
  const found = result.pages.filter((page) => page.known);
  const pages = result.pages
    .filter((page) => page.known || (page.certain && !found.some(({ kind }) => kind === page.kind)))
    .map(draw);
  const part = partOfWeir(result.name, state, problems);
  return [back, error, part, pages, !part && pages.length === 0 && notFound(result, state)];
}
