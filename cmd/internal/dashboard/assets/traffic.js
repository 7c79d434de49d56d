// Allowed and refused over time, for all services or one.

/** @import { Content } from "./dom.js" */
/** @import { Service, State, Traffic } from "./messages.js" */
import { drawAnswer } from "./answer.js";
import { plot, trafficChart } from "./chart.js";
import { html, tag } from "./dom.js";
import { clock, count, percent, sum } from "./format.js";
import { empty, table, withDetails } from "./parts.js";
import { view } from "./view.js";

/** How many points a full chart has. */
const POINTS = 150;

/** @type {(service: Service) => string} */
const nameOf = ({ name }) => (name === "none" ? "(no service)" : name);

/** @type {(services: Service[], kind: "allowed" | "refused") => number[]} */
const sumOver = (services, kind) => services[0]?.[kind].map((_, i) => sum(services.map((s) => s[kind][i] ?? 0))) ?? [];

/** @type {(traffic: Traffic) => Content} */
function draw({ services, since, until, step_ms }) {
  if (services.length === 0 || !since || !until) {
    // A process that has just started knows nothing of earlier checks, so it must not say that there were none.
    const began = since ? Date.parse(since) : Date.now();
    return Date.parse(until ?? "") - began >= POINTS * step_ms
      ? empty("No checks in this time", "Checks appear here within a few seconds.")
      : empty(`The history began at ${clock(began)}`, "That is when this process started. It has seen no check since.");
  }
  const picked = services.find((service) => service.name === view.service);
  const lines = picked ?? { allowed: sumOver(services, "allowed"), refused: sumOver(services, "refused") };
  const mostRefused = services.toSorted(
    (a, b) => b.total.refused - a.total.refused || b.total.allowed - a.total.allowed,
  );
  const rows = table("services", mostRefused, [
    {
      title: "Service",
      cell: (s) => [
        html("button.pick", { "data-service": s.name, "aria-pressed": s === picked }, nameOf(s)),
        s.total.degraded > 0 && tag("div.details", `${count(s.total.degraded)} without Redis`),
      ],
    },
    { title: "Trend", kind: "graphic", cell: (s) => plot(s) },
    { title: "Allowed", kind: "number", cell: (s) => count(s.total.allowed) },
    {
      title: "Refused",
      kind: "number",
      cell: ({ total }) => withDetails(count(total.refused), percent(total.refused / (total.allowed + total.refused))),
    },
  ]);
  const time = { until: Date.parse(until), step: step_ms };
  return tag("div.split", trafficChart(lines, picked ? nameOf(picked) : "All services", time), tag("div", rows));
}

/** @type {(state: State) => Content} */
export const traffic = (state) => drawAnswer(state.replicas, "limiter", state, () => draw(state.traffic));
