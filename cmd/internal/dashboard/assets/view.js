// What the reader has chosen on the page. It outlasts a refresh of the data.

export const view = {
  /** The names of the lists that are expanded. @type {Set<string>} */
  expanded: new Set(),
  /** The service that the traffic chart shows alone. @type {string | undefined} */
  service: undefined,
  /** The chart that is pointed at, and where: 0 is its left edge and 1 its right. @type {{chart?: string, share: number} | undefined} */
  pointer: undefined,
};

/** @type {(chart: string) => number | undefined} */
export const pointerOn = (chart) => (view.pointer?.chart === chart ? view.pointer.share : undefined);
