// Allowed and refused over time, for all services or one.

/** @import { Content } from "./dom.js" */
/** @import { Service, State, Traffic } from "./messages.js" */
import { chart, plot } from "./chart.js";
import { html, tag } from "./dom.js";
import { count, percent, sum } from "./format.js";
import { answered, command, empty, stacked, table } from "./parts.js";

/** @typedef {{service?: string, pointer?: number}} Focus What the reader has picked, and points at. */

/** @type {(service: Service) => string} */
const nameOf = ({ name }) => (name === "none" ? "(no service)" : name);

/** @type {(services: Service[], kind: "allowed" | "refused") => number[]} */
const together = (services, kind) => services[0]?.[kind].map((_, i) => sum(services.map((s) => s[kind][i] ?? 0))) ?? [];

/** @type {(traffic: Traffic, focus: Focus) => Content} */
function draw({ services, until, step_ms }, focus) {
  if (services.length === 0 || !until) {
    return empty(
      "No checks in this time",
      "Send a few, and they appear here: ",
      command("weir check mcp.tool.send_message --user ada -n 61"),
    );
  }
  const picked = services.find((service) => service.name === focus.service);
  const lines = picked ?? { allowed: together(services, "allowed"), refused: together(services, "refused") };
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
      cell: ({ total }) => stacked(count(total.refused), percent(total.refused / (total.allowed + total.refused))),
    },
  ]);
  const time = { until: Date.parse(until), step: step_ms };
  return tag(
    "div.split",
    chart(lines, picked ? nameOf(picked) : "All services", time, focus.pointer),
    tag("div", rows),
  );
}

/** @type {(state: State, focus: Focus) => Content} */
export const traffic = (state, focus) =>
  answered(state.replicas, "limiter", state.now, () => draw(state.traffic, focus));
