// Turns curves and marks into plotly's traces.

import { traceId } from "./highlight.js";

export const MARK_DASHES = { warmup: "1 3", resumes: "6 4", alerts: "6 2 1 2" };
const FEW_POINTS = 40;
const CROWD = 8;

const dash = (pattern) => (pattern ? pattern.replaceAll(" ", "px,") + "px" : "solid");
const mainLine = (curve) => curve.smooth ?? curve.line;

/** One closed outline for each stretch in which the group has a band. */
function outline(xs, { low, high }) {
  const [x, y] = [[], []];
  for (let start = 0, end = 0; start < xs.length; start = ++end) {
    while (end < xs.length && low[end] !== null) end++;
    if (end === start) continue;
    x.push(...xs.slice(start, end), ...xs.slice(start, end).reverse(), null);
    y.push(...high.slice(start, end), ...low.slice(start, end).reverse(), null);
  }
  return { x, y };
}

/** By depth: bands, then faint lines, then the curves. */
function layers({ curve, colour, pattern }, crowded) {
  const style = (width) => ({ color: colour, width, dash: dash(pattern), simplify: crowded });
  const width = crowded || curve.run ? 1.25 : 1.75;
  const band = curve.band && outline(mainLine(curve).x, curve.band);
  const faint = (line, width, opacity) => ({ ...line, mode: "lines", line: style(width), opacity });
  return [
    band && { ...band, mode: "none", fill: "toself", fillcolor: colour + (crowded ? "1c" : "30") },
    curve.smooth && !curve.band && !curve.run && faint(curve.line, 1, crowded ? 0.07 : 0.16),
    curve.planned && faint(curve.planned, width, 0.35),
    {
      ...mainLine(curve),
      mode: curve.count <= (curve.run ? 1 : FEW_POINTS) ? "lines+markers" : "lines",
      line: style(width),
      marker: { size: 4.5 },
    },
    curve.spikes && {
      ...curve.spikes,
      mode: "markers",
      marker: { color: colour, size: 7, symbol: "circle-open" },
    },
  ];
}

/** Where a fork leaves its trunk, on its own line. */
function branchPoints({ entry, curve, colour }) {
  const { x, y } = mainLine(curve);
  const forks = curve.run ? [] : entry.marks.forks.filter((fork) => x[0] <= fork && fork <= x.at(-1));
  const height = (fork) => {
    const at = x.findLastIndex((own) => own <= fork);
    if (x[at] === fork) return y[at];
    return y[at] === null || y[at + 1] === null
      ? null
      : y[at] + ((y[at + 1] - y[at]) * (fork - x[at])) / (x[at + 1] - x[at]);
  };
  return {
    x: forks,
    y: forks.map(height),
    mode: "markers",
    marker: { color: colour, size: 8, symbol: "diamond" },
  };
}

// These marks are placed on a second, hidden axis from 0 to 1, so that they do not stretch the first.
const rules = (xs, color, pattern) => ({
  yaxis: "y2",
  x: xs.flatMap((x) => [x, x, null]),
  y: xs.flatMap(() => [0, 1, null]),
  mode: "lines",
  line: { color, width: 1, dash: dash(pattern) },
});

const symbols = (xs, y, color, symbol) => ({
  yaxis: "y2",
  x: xs,
  y: xs.map(() => y),
  mode: "markers",
  marker: { color, size: 7, symbol },
});

const edgeMarks = ({ curve, colour }) => [
  symbols(curve.not_finite, 0.94, colour, "x"),
  symbols(curve.above, 1, colour, "arrow-up"),
  symbols(curve.below, 0, colour, "arrow-down"),
];

const entryMarks = ({ marks, colour }, place, { first, last, stacked }) => [
  first && rules(marks.warmup, colour, MARK_DASHES.warmup),
  stacked && rules(marks.resumes, colour, MARK_DASHES.resumes),
  rules(marks.alerts, colour, MARK_DASHES.alerts),
  last && symbols(marks.checkpoints, 0.03 + 0.05 * (place % 4), colour, "triangle-up"),
];

export function tracesOf(strokes, view) {
  const crowded = view.entries.length > CROWD;
  const owned = (traces, entry, part) => traces.map((trace) => trace && { ...trace, slot: entry.slot, part });
  const drawn = strokes.map((stroke) =>
    owned(
      [...layers(stroke, crowded), branchPoints(stroke), ...edgeMarks(stroke)],
      stroke.entry,
      stroke.number,
    ),
  );
  return [
    ...(drawn[0] ?? []).flatMap((_, depth) => drawn.map((traces) => traces[depth])),
    ...view.entries.flatMap((entry, place) => owned(entryMarks(entry, place, view), entry, "m")),
  ]
    .filter((trace) => trace && trace.x.length > 0)
    .map(({ slot, part, ...trace }, at) => ({ ...trace, type: "scatter", uid: traceId(slot, part, at) }));
}
