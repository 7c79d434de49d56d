// Connects the requests, the panels and the reader's clicks.

/** @import { Content } from "./dom.js" */
/** @import { State } from "./messages.js" */
/** @import { Problem } from "./problems.js" */
import { fetchPolicy, fetchSearch, fetchState } from "./api.js";
import { budgets, principals } from "./callers.js";
import { changes } from "./changes.js";
import { setCommandNats } from "./command.js";
import { find, update } from "./dom.js";
import { explainOnSubmit } from "./explain.js";
import { clock } from "./format.js";
import { currentSearch, searchHash } from "./links.js";
import { attention, figures, verdict } from "./overview.js";
import { policy } from "./policy.js";
import { Poller } from "./poller.js";
import { isOpen, problemsOf } from "./problems.js";
import { adaptive, cooldowns } from "./protection.js";
import { gateways, limiters, processes } from "./replicas.js";
import { searchPage } from "./search.js";
import { traffic } from "./traffic.js";
import { view } from "./view.js";
import { backlogs, deadLetters } from "./webhooks.js";

/** Data older than this is marked as stale, even if no request has failed yet. */
const STALE_MS = 7000;

const [frontPage, foundPage] = [find("#front", HTMLElement), find("#found", HTMLElement)];
const ruleFilter = find("#filter", HTMLInputElement);
const searchBox = find("#search input", HTMLInputElement);

const statePoller = new Poller(() => fetchState(find("#span :checked", HTMLInputElement).value), 2000, draw);
const policyPoller = new Poller(fetchPolicy, 5000, draw);
const searchPoller = new Poller(
  async () => {
    const search = currentSearch();
    return search && fetchSearch(search.text, search.tenant);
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
  setCommandNats(state.command_nats);
  const problems = problemsOf(state);
  const open = problems.filter(isOpen).length;
  const title = search ? `${searchPoller.value?.name ?? search.text} · Weir` : "Weir";
  document.title = statePoller.failure ? `(stale) ${title}` : open > 0 ? `(${open}) ${title}` : title;
  if (search) {
    const { value: result, failure } = searchPoller;
    update(foundPage, searchPage({ text: search.text, result, failure }, state, problems, policyPoller.value?.data));
  } else {
    update(foundPage, false);
    drawFrontPage(state, problems);
  }
}

/** @type {(state: State, problems: Problem[]) => void} */
function drawFrontPage(state, problems) {
  const { tone, text } = verdict(state, problems);
  find("#attention", HTMLElement).dataset.tone = tone;
  update(find("#verdict", HTMLElement), text);
  /** A panel whose content is false is about a feature that is not in use, and is hidden. @type {Record<string, Content>} */
  const panels = {
    attention: attention(state, problems),
    figures: figures(state),
    traffic: traffic(state),
    principals: principals(state),
    budgets: budgets(state, policyPoller.value?.data),
    cooldowns: cooldowns(state, policyPoller.value?.data),
    adaptive: adaptive(state),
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

/** A finger does not hover, so the place that it tapped stays marked until the next tap. @param {PointerEvent} event */
function pointAtChart({ target, clientX }) {
  const canvas = target instanceof Element ? target.closest(".canvas") : null;
  if (canvas instanceof HTMLElement) {
    const box = canvas.getBoundingClientRect();
    view.pointer = { chart: canvas.dataset.chart, share: (clientX - box.left) / box.width };
  } else if (view.pointer) {
    view.pointer = undefined;
  } else {
    return;
  }
  draw();
}

function navigate() {
  searchPoller.restart();
  draw();
  searchBox.value = currentSearch()?.text ?? "";
  // The browser could not scroll to a section while the front page was hidden.
  const section = document.getElementById(location.hash.slice(1));
  if (section) section.scrollIntoView();
  else scrollTo(0, 0);
}

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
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
  const result = await fetchSearch(typed, "").catch(() => undefined);
  location.hash = searchHash(result?.instead_of_key ?? typed);
});
addEventListener("hashchange", navigate);
find("#span", HTMLElement).addEventListener("change", () => statePoller.refresh());
ruleFilter.addEventListener("input", draw);
searchBox.value = currentSearch()?.text ?? "";
explainOnSubmit(find("#check", HTMLFormElement), find("#explain .body", HTMLElement));
setInterval(drawFreshness, 1000);
