// Draws allowed and refused over time. The drawing stretches, and its labels are HTML, so it fits any width.

import { html, svg, tag } from "./dom.js";
import { brief, clock } from "./format.js";

/** @typedef {{allowed: number[], refused: number[]}} Lines */

/** A young history leaves the left of the chart empty, rather than stretch a few points over it. */
const MIN_POINTS = 30;
const HEIGHT = 100;

/** @type {(lines: Lines) => number} */
const widthOf = (lines) => Math.max(lines.allowed.length, MIN_POINTS) - 1;

/** The top of the scale: a round number whose half is round too. @type {(lines: Lines) => number} */
function ceilingOf(lines) {
  const peak = Math.max(1, ...lines.allowed, ...lines.refused);
  const unit = 10 ** Math.floor(Math.log10(peak));
  return unit * ([1, 2, 3, 4, 6, 8].find((n) => n * unit >= peak) ?? 10);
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
 * @param {number} [pointer] Where the reader points, from 0 at the left to 1 at the right.
 */
export function chart(lines, title, { until, step }, pointer) {
  const [width, ceiling, last] = [widthOf(lines), ceilingOf(lines), lines.allowed.length - 1];
  const back = Math.max(Math.min(Math.round((1 - (pointer ?? 1)) * width), last), 0);
  const key = (/** @type {keyof Lines} */ kind) =>
    tag(`span.key.${kind}`, tag("b", `${brief(lines[kind][last - back] ?? 0)}/s`), ` ${kind}`);
  const cursor = pointer !== undefined && svg("line.cursor", { x1: width - back, x2: width - back, y1: 0, y2: HEIGHT });
  const peak = (/** @type {keyof Lines} */ kind) => `${brief(Math.max(...lines[kind]))} ${kind}`;
  return tag(
    "figure.chart",
    tag(
      "figcaption",
      tag("strong", title),
      key("allowed"),
      key("refused"),
      tag("span.details", clock(until - back * step)),
    ),
    html(
      "div.scale",
      { "aria-hidden": true },
      [ceiling, ceiling / 2, 0].map((rate) => tag("span", brief(rate))),
    ),
    html(
      "div.canvas",
      { role: "img", "aria-label": `At most ${peak("allowed")} and ${peak("refused")} a second` },
      plot(lines, cursor),
    ),
    html(
      "div.times",
      { "aria-hidden": true },
      [1, 0.5, 0].map((share) => tag("span", clock(until - share * width * step))),
    ),
  );
}
