// Draws the charts. A drawing stretches and its labels are HTML, so that it fits any width.

/** @import { Content } from "./dom.js" */
import { html, svg, tag, update } from "./dom.js";
import { amount, clock, compact, sum } from "./format.js";

/** @typedef {{allowed: number[], refused: number[]}} Lines */

/** A history with fewer points leaves the left of the chart empty, so that they are not stretched over it. */
const MIN_POINTS = 30;
const HEIGHT = 100;

/** The chart that is pointed at, and where: 0 is its left edge and 1 its right. @type {{chart?: string, share?: number}} */
let pointer = {};

/** The function that draws each chart on the page, by the chart's name. @type {Map<string, (share?: number) => Element>} */
const drawers = new Map();

/** @type {(name: string, draw: (share?: number) => Element) => Element} */
function pointable(name, draw) {
  drawers.set(name, draw);
  return draw(pointer.chart === name ? pointer.share : undefined);
}

/**
 * Redraws only the chart that the pointer is on, and the one that it has left. A finger does not hover, so the
 * place that it tapped stays marked until the next tap.
 * @param {PointerEvent} event
 */
export function pointAtChart({ target, clientX }) {
  const [before, canvas] = [pointer.chart, target instanceof Element && target.closest(".canvas")];
  const box = canvas instanceof HTMLElement && canvas.getBoundingClientRect();
  pointer = box ? { chart: canvas.dataset.chart, share: (clientX - box.left) / box.width } : {};
  for (const name of new Set([before, pointer.chart])) {
    const draw = name && drawers.get(name);
    const figure = draw && document.querySelector(`[data-chart="${CSS.escape(name)}"]`)?.parentElement;
    if (figure) update(figure, [...pointable(name, draw).childNodes]);
  }
}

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
 * @param {{name: string, caption: Content, top: number, unit?: string, times: string[], description: string}} frame
 * @param {Element} drawing
 */
function figure({ name, caption, top, unit, times, description }, drawing) {
  const labels = (/** @type {string[]} */ texts) => texts.map((text) => tag("span", text));
  return tag(
    "figure.chart",
    tag("figcaption", caption),
    html(
      "div.scale",
      { "aria-hidden": true },
      labels([top, top / 2, 0].map((n) => (unit === "microusd" ? amount(n, unit) : compact(n)))),
    ),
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

/** The time has when the last point is, and how far apart points are. @type {(lines: Lines, title: string, time: {until: number, step: number}) => Element} */
export const trafficChart = (lines, title, { until, step }) =>
  pointable("traffic", (share) => {
    const [width, last] = [widthOf(lines), lines.allowed.length - 1];
    const back = Math.max(Math.min(Math.round((1 - (share ?? 1)) * width), last), 0);
    const legend = (/** @type {keyof Lines} */ kind) =>
      tag(`span.key.${kind}`, tag("b", `${compact(lines[kind][last - back] ?? 0)}/s`), ` ${kind}`);
    const cursor = share !== undefined && svg("line.cursor", { x1: width - back, x2: width - back, y1: 0, y2: HEIGHT });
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
      times: [1, 0.5, 0].map((part) => clock(until - part * width * step)),
      description: `At most ${peak("allowed")} and ${peak("refused")} a second`,
    };
    return figure(frame, plot(lines, cursor));
  });

/**
 * Draws a bar for each day. The caption gives the day that the reader points at, or else today.
 * @type {(title: string, days: string[], used: number[], unit?: string) => Element}
 */
export const dailyChart = (title, days, used, unit) =>
  pointable(title, (share) => {
    const [top, last] = [scaleTop(used), days.length - 1];
    const picked = Math.max(Math.min(Math.floor((share ?? 1) * days.length), last), 0);
    const bars = used.map((n, day) => {
      const height = n > 0 ? Math.max((HEIGHT * n) / top, 1) : 0;
      return svg(day === picked ? "rect.picked" : "rect", { x: day + 0.15, width: 0.7, y: HEIGHT - height, height });
    });
    const frame = {
      name: title,
      caption: [
        tag("strong", title),
        tag(
          "span.key.allowed",
          tag("b", amount(used[picked] ?? 0, unit)),
          picked === last ? " today" : ` on ${days[picked]}`,
        ),
        tag("span.details", `${amount(sum(used), unit)} in ${days.length} days`),
      ],
      top,
      unit,
      times: [days[0] ?? "", days[last] ?? ""],
      description: `At most ${amount(Math.max(...used), unit)} a day`,
    };
    const box = { viewBox: `0 0 ${days.length} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true };
    return figure(frame, svg("svg.plot", box, bars));
  });
