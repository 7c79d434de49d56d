// Connects the requests, the panels and the reader's clicks.

/** @import { Content } from "./dom.js" */
/** @import { State } from "./messages.js" */
import { fetchPolicy, fetchSearch, fetchState } from "./api.js";
import { budgets, principals } from "./callers.js";
import { changes } from "./changes.js";
import { pointAtChart } from "./chart.js";
import { copyCommand } from "./command.js";
import { find, update } from "./dom.js";
import { explainOnSubmit } from "./explain.js";
import { clock } from "./format.js";
import { checkToExplain, currentSearch, searchHash } from "./links.js";
import { attention, figures, firstChecks } from "./overview.js";
import { view } from "./parts.js";
import { policy } from "./policy.js";
import { Poller } from "./poller.js";
import { adaptive, cooldowns, turns } from "./protection.js";
import { gateways, limiters, processes } from "./replicas.js";
import { searchPage } from "./search.js";
import { traffic } from "./traffic.js";
import { spend } from "./usage.js";
import { backlogs, deadLetters } from "./webhooks.js";

/** Data older than this is marked as stale, even if no request has failed yet. */
const STALE_MS = 7000;

const [frontPage, foundPage] = [find("#front", HTMLElement), find("#found", HTMLElement)];
const ruleFilter = find("#filter", HTMLInputElement);
const searchBox = find("#search input", HTMLInputElement);
const checkForm = find("#check", HTMLFormElement);

const statePoller = new Poller(() => fetchState(find("#span :checked", HTMLInputElement).value), 2000, draw);
const policyPoller = new Poller(fetchPolicy, 5000, draw);
const searchPoller = new Poller(
  async () => {
    const search = currentSearch();
    return search && fetchSearch(search.text, search.query);
  },
  2000,
  () => currentSearch() && draw(),
);

function draw() {
  drawFreshness();
  const [state, search] = [statePoller.value, currentSearch()];
  frontPage.hidden = Boolean(search && state);
  foundPage.hidden = !frontPage.hidden;
  if (!state) return;
  view.natsFlag = state.nats_flag;
  const open = state.problems.filter((problem) => !problem.dealt_with).length;
  const title = search ? `${search.text} · Weir` : "Weir";
  document.title = statePoller.failure ? `(stale) ${title}` : open > 0 ? `(${open}) ${title}` : title;
  if (search) {
    const { value: result, failure } = searchPoller;
    update(foundPage, searchPage({ text: search.text, result, failure }, state));
  } else {
    update(foundPage, false);
    drawFrontPage(state);
  }
}

/** @type {(state: State) => void} */
function drawFrontPage(state) {
  const { tone, label } = state.headline;
  find("#attention", HTMLElement).dataset.tone = tone;
  update(find("#verdict", HTMLElement), label);
  /** A panel whose content is false is about a feature that is not in use, and is hidden. @type {Record<string, Content>} */
  const panels = {
    attention: attention(state),
    start: firstChecks(state),
    figures: figures(state),
    traffic: traffic(state),
    principals: principals(state),
    budgets: budgets(state, policyPoller.value?.data),
    cooldowns: cooldowns(state, policyPoller.value?.data),
    adaptive: adaptive(state),
    spend: spend(state.spend, state),
    turns: turns(state, policyPoller.value?.data),
    backlogs: backlogs(state),
    dead: deadLetters(state),
    processes: processes(state),
    replicas: limiters(state),
    gateways: gateways(state),
    changes: changes(state),
    policy: policy(policyPoller.value ?? {}, state, ruleFilter.value),
  };
  for (const [id, content] of Object.entries(panels)) {
    find(`#${id}`, HTMLElement).hidden = content === false;
    update(find(`#${id} .body`, HTMLElement), content);
  }
}

function drawFreshness() {
  const { value, failure, received } = statePoller;
  const frozen = failure !== "" || Date.now() - received > STALE_MS;
  const since = value ? ` This is how things stood at ${clock(received)}.` : "";
  const why = frozen
    ? `${failure || "waiting for Weir"}.${since}`
    : value?.replicas.trouble === "no_nats" && "Weir cannot reach NATS.";
  const [banner, indicator] = [find("#stale", HTMLElement), find("#freshness", HTMLElement)];
  banner.hidden = !why;
  update(banner, why && `Not live: ${why} Trying again.`);
  update(indicator, why ? "Stale" : value ? "Live" : "Connecting");
  indicator.dataset.tone = why ? "bad" : value ? "good" : "plain";
  document.body.classList.toggle("frozen", frozen);
}

function navigate() {
  searchPoller.restart();
  draw();
  searchBox.value = currentSearch()?.text ?? "";
  const fields = checkToExplain();
  if (fields) {
    for (const input of checkForm.querySelectorAll("input")) {
      if (input.type === "checkbox") input.checked = fields.has(input.name);
      else input.value = fields.get(input.name) ?? "";
    }
    find("#check details", HTMLDetailsElement).open = true;
    checkForm.requestSubmit();
  }
  // The browser could not scroll to a section while the front page was hidden.
  const section = document.getElementById(location.hash.slice(1).replace(/\?.*/, ""));
  if (section) section.scrollIntoView();
  else scrollTo(0, 0);
}

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  if (target.matches(".copy")) copyCommand(target);
  const { list, service } = target.dataset;
  if (list && !view.expanded.delete(list)) view.expanded.add(list);
  if (service) view.service = view.service === service ? undefined : service;
  draw();
});
document.addEventListener("pointermove", pointAtChart);
document.addEventListener("pointerdown", pointAtChart);
find("#search", HTMLFormElement).addEventListener("submit", async (event) => {
  event.preventDefault();
  // An API key must stay out of the address, which the browser keeps. The page itself reports a search that fails.
  const typed = searchBox.value;
  const result = await fetchSearch(typed, "pasted").catch(() => undefined);
  location.hash = searchHash(result?.search ?? typed);
});
addEventListener("hashchange", navigate);
find("#span", HTMLElement).addEventListener("change", () => statePoller.refresh());
ruleFilter.addEventListener("input", draw);
explainOnSubmit(checkForm, find("#explain .body", HTMLElement));
navigate();
setInterval(drawFreshness, 1000);
