// Allowed and refused over time, for all services or one.

/** @import { Content } from "./dom.js" */
/** @import { Service, State, Traffic } from "./messages.js" */
import { plot, trafficChart } from "./chart.js";
import { html, tag } from "./dom.js";
import { clock, count, percent, sum } from "./format.js";
import { badge, drawAnswer, empty, note, table, view, withDetails } from "./parts.js";

/** How many points a full chart has. */
const POINTS = 150;

/** @type {(service: Service) => string} */
const nameOf = ({ name }) => (name === "none" ? "(no service)" : name);

/** @type {(services: Service[], kind: "allowed" | "refused") => number[]} */
const sumOver = (services, kind) => services[0]?.[kind].map((_, i) => sum(services.map((s) => s[kind][i] ?? 0))) ?? [];

/** @type {(traffic: Traffic) => Content} */
function draw({ services, since, until, step_ms, gaps = [] }) {
  if (services.length === 0 || !since || !until) {
    // A process that has just started knows nothing of earlier checks, so it must not say that there were none.
    const began = since ? Date.parse(since) : Date.now();
    return Date.parse(until ?? "") - began >= POINTS * step_ms
      ? empty("No checks in this time", "Checks appear here within a few seconds.")
      : empty(`The history began at ${clock(began)}`, "No check has been seen since.");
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
  const lost = gaps.slice(0, 3).map(({ process, from }) => `${process} after ${clock(Date.parse(from))}`);
  if (gaps.length > lost.length) lost.push(`and ${gaps.length - lost.length} more`);
  return [
    tag("div.split", trafficChart(lines, picked ? nameOf(picked) : "All services", time), tag("div", rows)),
    gaps.length > 0 &&
      note(
        badge("warn", "Gap"),
        ` These figures lack the last decisions of limiters that stopped: ${lost.join(", ")}.`,
      ),
  ];
}

/** @type {(state: State) => Content} */
export const traffic = (state) => drawAnswer(state.replicas, "limiter", state, () => draw(state.traffic));
