// Draws histograms that stand side by side over one range, so that their widths can be compared.

import { el, svg } from "./dom.js";
import * as format from "./format.js";

export const rangeOf = (histograms) => [
  Math.min(...histograms.map(({ edges }) => edges[0])),
  Math.max(...histograms.map(({ edges }) => edges.at(-1))),
];

export function histogram({ edges, counts }, [low, high], tag, colour) {
  const share = (edge) => (edge - low) / (high - low || 1);
  const highest = counts.reduce((a, b) => Math.max(a, b), 1);
  const bars = counts.map((count, bin) => {
    const range = `${format.number(edges[bin])} to ${format.number(edges[bin + 1])}`;
    // An outlier, and a histogram far narrower than its neighbour, stay visible.
    const height = count && Math.max(count / highest, 0.01);
    const width = Math.max(0.9 * (share(edges[bin + 1]) - share(edges[bin])), 0.004);
    const box = { x: Math.min(share(edges[bin]), 1 - width), y: 1 - height, width, height };
    return svg("rect", box, svg("title", {}, `${range}: ${format.count(count)}`));
  });
  const frame = { viewBox: "0 0 1 1", preserveAspectRatio: "none", fill: colour };
  return el(
    "div",
    { class: "histogram" },
    svg("svg", { ...frame, role: "img", "aria-label": `Histogram of ${tag}` }, bars),
    el(
      "div",
      { class: "muted number" },
      [low, high].map((edge) => el("span", {}, format.number(edge))),
    ),
  );
}
