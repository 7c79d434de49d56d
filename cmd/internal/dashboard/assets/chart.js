// Draws the charts. A drawing stretches and its labels are HTML, so that it fits any width.

/** @import { Content } from "./dom.js" */
import { html, svg, tag } from "./dom.js";
import { clock, compact, count, sum } from "./format.js";
import { pointerOn } from "./view.js";

/** @typedef {{allowed: number[], refused: number[]}} Lines */

/** A history with fewer points leaves the left of the chart empty, so that they are not stretched over it. */
const MIN_POINTS = 30;
const HEIGHT = 100;

/** @type {(lines: Lines) => number} */
const widthOf = (lines) => Math.max(lines.allowed.length, MIN_POINTS) - 1;

/** Returns the top of a scale: a round number whose half is round too. @type {(values: number[]) => number} */
function scaleTop(values) {
  const peak = Math.max(1, ...values);
  const unit = 10 ** Math.floor(Math.log10(peak));
  return unit * ([1, 2, 3, 4, 6, 8].find((n) => n * unit >= peak) ?? 10);
}

/** @type {(lines: Lines) => number} */
const ceilingOf = (lines) => scaleTop([...lines.allowed, ...lines.refused]);

/**
 * Puts a caption and both axes around a drawing.
 * @param {{name: string, caption: Content, top: number, times: string[], description: string}} frame
 * @param {Element} drawing
 */
function figure({ name, caption, top, times, description }, drawing) {
  const labels = (/** @type {string[]} */ texts) => texts.map((text) => tag("span", text));
  return tag(
    "figure.chart",
    tag("figcaption", caption),
    html("div.scale", { "aria-hidden": true }, labels([top, top / 2, 0].map(compact))),
    html("div.canvas", { role: "img", "aria-label": description, "data-chart": name }, drawing),
    html("div.times", { "aria-hidden": true }, labels(times)),
  );
}

/** @type {(lines: Lines, ...over: (Element | false)[]) => Element} */
export function plot(lines, ...over) {
  const [width, ceiling] = [widthOf(lines), ceilingOf(lines)];
  const shapes = /** @type {const} */ (["allowed", "refused"]).map((kind) => {
    const left = width + 1 - lines[kind].length;
    const points = lines[kind].map((rate, i) => `${left + i},${(HEIGHT * (1 - rate / ceiling)).toFixed(1)}`).join(" ");
    return (
      lines[kind].some((rate) => rate > 0) &&
      svg(
        `g.${kind}`,
        {},
        svg("polygon", { points: `${left},${HEIGHT} ${points} ${width},${HEIGHT}` }),
        svg("polyline", { points }),
      )
    );
  });
  return svg(
    "svg.plot",
    { viewBox: `0 0 ${width} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true },
    shapes,
    over,
  );
}

/**
 * @param {Lines} lines
 * @param {string} title
 * @param {{until: number, step: number}} time When the last point is, and how far apart points are.
 */
export function trafficChart(lines, title, { until, step }) {
  const pointer = pointerOn("traffic");
  const [width, last] = [widthOf(lines), lines.allowed.length - 1];
  const back = Math.max(Math.min(Math.round((1 - (pointer ?? 1)) * width), last), 0);
  const legend = (/** @type {keyof Lines} */ kind) =>
    tag(`span.key.${kind}`, tag("b", `${compact(lines[kind][last - back] ?? 0)}/s`), ` ${kind}`);
  const cursor = pointer !== undefined && svg("line.cursor", { x1: width - back, x2: width - back, y1: 0, y2: HEIGHT });
  const peak = (/** @type {keyof Lines} */ kind) => `${compact(Math.max(...lines[kind]))} ${kind}`;
  const frame = {
    name: "traffic",
    caption: [
      tag("strong", title),
      legend("allowed"),
      legend("refused"),
      tag("span.details", clock(until - back * step)),
    ],
    top: ceilingOf(lines),
    times: [1, 0.5, 0].map((share) => clock(until - share * width * step)),
    description: `At most ${peak("allowed")} and ${peak("refused")} a second`,
  };
  return figure(frame, plot(lines, cursor));
}

/**
 * Draws a bar for each day. The caption gives the day that the reader points at, or else today.
 * @param {string} title
 * @param {string[]} days
 * @param {number[]} used
 */
export function dailyChart(title, days, used) {
  const [top, last] = [scaleTop(used), days.length - 1];
  const picked = Math.max(Math.min(Math.floor((pointerOn(title) ?? 1) * days.length), last), 0);
  const bars = used.map((amount, day) => {
    const height = amount > 0 ? Math.max((HEIGHT * amount) / top, 1) : 0;
    return svg(day === picked ? "rect.picked" : "rect", { x: day + 0.15, width: 0.7, y: HEIGHT - height, height });
  });
  const frame = {
    name: title,
    caption: [
      tag("strong", title),
      tag("span.key.allowed", tag("b", count(used[picked] ?? 0)), picked === last ? " today" : ` on ${days[picked]}`),
      tag("span.details", `${count(sum(used))} in ${days.length} days`),
    ],
    top,
    times: [days[0] ?? "", days[last] ?? ""],
    description: `At most ${count(Math.max(...used))} a day`,
  };
  const box = { viewBox: `0 0 ${days.length} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true };
  return figure(frame, svg("svg.plot", box, bars));
}
