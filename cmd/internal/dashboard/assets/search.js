// The result of a search: the page of each subject that it names, or else why there is none.

/** @import { Content } from "./dom.js" */
/** @import { SearchResult, State } from "./messages.js" */
import { html, tag } from "./dom.js";
import { link, tenantLink } from "./links.js";
import { problemList } from "./overview.js";
import { badge, note } from "./parts.js";
import { processTable } from "./replicas.js";
import { callerPage, headPanel } from "./subject.js";
import { webhookPage } from "./webhook-status.js";

/** Alerts can also be about a process, a role, Redis or an on-call target. @type {(name: string, state: State) => Content} */
function partOfWeir(name, state) {
  const own = state.problems.filter((problem) => problem.subject === name && !problem.about);
  const replicas = state.roster.data?.replicas.filter((r) => [r.process, r.role, r.replica].includes(name)) ?? [];
  if (own.length + replicas.length === 0 && name !== "redis") return false;
  return headPanel("Part of Weir", name, "plain", [
    problemList("own problems", own, state.now) || tag("p", "No problem of it is listed."),
    replicas.length > 0 && processTable(replicas, state),
  ]);
}

/** @type {(name: string, result: SearchResult) => Content} */
const notFound = (name, { unsearched = [] }) =>
  headPanel("Nothing found for", name, "plain", [
    tag("p", "No tenant, user or webhook of this name has a recent trace. Names are compared exactly."),
    unsearched.map((gap) => note(gap)),
    note("Open it anyway as ", tenantLink(name, "a tenant"), " or as ", link(`user:${name}`, "a user"), "."),
  ]);

/** @type {(search: {text: string, result?: SearchResult, failure: string}, state: State) => Content} */
export function searchPage({ text, result, failure }, state) {
  const { tone, label } = state.headline;
  const back = tag("p.wide", html("a", { href: "#" }, "← The whole deployment"), " ", badge(tone, label));
  const error = failure && html("p.notice.bad.wide", { role: "alert" }, tag("strong", "The search failed: "), failure);
  const searching = headPanel("Searching for", text, "plain", false);
  if (!result) return [back, error || searching];
  const pages = result.pages.map((page) =>
    html(
      "article.subject.wide",
      { "data-key": `${page.kind} ${page.name}` },
      page.kind === "webhook" ? webhookPage(page, state) : callerPage(page, state),
    ),
  );
  const part = partOfWeir(text, state);
  return [
    back,
    error,
    part,
    pages,
    !part && pages.length === 0 && (result.searching ? searching : notFound(text, result)),
  ];
}
