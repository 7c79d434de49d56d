// Connects the feeds, the panels and the reader's clicks.

/** @import { Focus } from "./traffic.js" */
import { fetchPolicy, fetchState } from "./api.js";
import { budgets, principals } from "./callers.js";
import { changes } from "./changes.js";
import { find, update } from "./dom.js";
import { explainOnSubmit } from "./explain.js";
import { Feed } from "./feed.js";
import { clock } from "./format.js";
import { attention, figures, verdict } from "./overview.js";
import { unfolded } from "./parts.js";
import { policy } from "./policy.js";
import { problemsOf } from "./problems.js";
import { replicas } from "./replicas.js";
import { traffic } from "./traffic.js";
import { backlogs, deadLetters } from "./webhooks.js";

/** Data older than this is marked as stale, even if no request has failed yet. */
const STALE_MS = 7000;

const panel = (/** @type {string} */ id) => find(`#${id} .body`, HTMLElement);
const filter = find("#filter", HTMLInputElement);
/** @type {Focus} */
const focus = {};

const stateFeed = new Feed(() => fetchState(find("#span :checked", HTMLInputElement).value), 2000, draw);
const policyFeed = new Feed(fetchPolicy, 5000, draw);

function draw() {
  drawFreshness();
  const state = stateFeed.value;
  if (!state) return;
  const problems = problemsOf(state);
  const { tone, text } = verdict(problems);
  document.title = stateFeed.failure ? "(stale) Weir" : problems.length > 0 ? `(${problems.length}) Weir` : "Weir";
  find("#attention", HTMLElement).dataset.tone = tone;
  update(find("#verdict", HTMLElement), text);
  update(panel("attention"), attention(state, problems));
  update(panel("figures"), figures(state));
  update(panel("traffic"), traffic(state, focus));
  update(panel("principals"), principals(state));
  update(panel("budgets"), budgets(state, policyFeed.value?.data));
  update(panel("backlogs"), backlogs(state));
  update(panel("dead"), deadLetters(state));
  update(panel("replicas"), replicas(state));
  update(panel("changes"), changes(state));
  update(panel("policy"), policy(policyFeed.value ?? {}, state.now, filter.value));
}

function drawFreshness() {
  const { value, failure, received } = stateFeed;
  const frozen = failure !== "" || Date.now() - received > STALE_MS;
  const since = value ? ` This is how things stood at ${clock(received)}.` : "";
  const why = frozen
    ? `${failure || "waiting for Weir"}.${since}`
    : value?.replicas.trouble === "no_nats" && "Weir cannot reach NATS.";
  const [banner, pulse] = [find("#stale", HTMLElement), find("#pulse", HTMLElement)];
  banner.hidden = !why;
  update(banner, why && `Not live: ${why} Trying again.`);
  update(pulse, why ? "Stale" : value ? "Live" : "Connecting");
  pulse.dataset.tone = why ? "bad" : value ? "good" : "plain";
  document.body.classList.toggle("frozen", frozen);
}

/** @param {PointerEvent} event */
function pointAtChart({ type, target, clientX }) {
  const box =
    type !== "pointerleave" && target instanceof Element && target.closest(".canvas")?.getBoundingClientRect();
  const pointer = box ? (clientX - box.left) / box.width : undefined;
  if (pointer === focus.pointer || !stateFeed.value) return;
  focus.pointer = pointer;
  update(panel("traffic"), traffic(stateFeed.value, focus));
}

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  const { fold, service } = target.dataset;
  if (fold && !unfolded.delete(fold)) unfolded.add(fold);
  if (service) focus.service = focus.service === service ? undefined : service;
  draw();
});
panel("traffic").addEventListener("pointermove", pointAtChart);
panel("traffic").addEventListener("pointerleave", pointAtChart);
find("#span", HTMLElement).addEventListener("change", () => stateFeed.refresh());
filter.addEventListener("input", draw);
explainOnSubmit(find("#check", HTMLFormElement), panel("explain"));
setInterval(drawFreshness, 1000);
