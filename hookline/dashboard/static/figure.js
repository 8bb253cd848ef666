// Turns curves into a plotly figure. plotly reads markup in labels, so it is given none of the user's text.

export const MARGIN = { l: 58, r: 22, t: 4 };
export const DASHES = ["", "6 3", "2 3", "8 3 2 3", "12 4"];
export const MARK_DASHES = { warmup: "1 3", resumes: "6 4" };
const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false, showAxisDragHandles: false };
const FEW_POINTS = 40;

const dash = (pattern) => (pattern ? pattern.replaceAll(" ", "px,") + "px" : "solid");

function lines({ run, curve, pattern }, crowd) {
  const style = (width) => ({ color: run.colour, width, dash: dash(pattern), simplify: crowd > 8 });
  const width = crowd > 8 ? 1.25 : 1.75;
  const main = curve.smooth ?? curve.line;
  return {
    behind: [
      curve.smooth && { ...curve.line, run, mode: "lines", line: style(1), opacity: crowd > 8 ? 0.07 : 0.16 },
      curve.planned && { ...curve.planned, run, mode: "lines", line: style(width), opacity: 0.35 },
    ],
    front: {
      ...main,
      run,
      mode: curve.count <= FEW_POINTS ? "lines+markers" : "lines",
      line: style(width),
      marker: { size: 4.5 },
    },
  };
}

// Marks are placed on a second, hidden axis from 0 to 1, so that they do not stretch the first.
const rules = (run, xs, pattern) => ({
  run,
  yaxis: "y2",
  x: xs.flatMap((x) => [x, x, null]),
  y: xs.flatMap(() => [0, 1, null]),
  mode: "lines",
  line: { color: run.colour, width: 1, dash: dash(pattern) },
});

const symbols = (run, xs, y, symbol) => ({
  run,
  yaxis: "y2",
  x: xs,
  y: xs.map(() => y),
  mode: "markers",
  marker: { color: run.colour, size: 7, symbol },
});

function marks(strokes, { runs, overview, first, last, stacked }) {
  return [
    ...runs.flatMap((run, number) => {
      const { warmup = [], resumes = [], checkpoints = [] } = overview.marks[run.id] ?? {};
      return [
        first && rules(run, warmup, MARK_DASHES.warmup),
        stacked && rules(run, resumes, MARK_DASHES.resumes),
        last && symbols(run, checkpoints, 0.03 + 0.05 * (number % 4), "triangle-up"),
      ];
    }),
    ...strokes.map(({ run, curve }) => symbols(run, curve.not_finite, 0.94, "x")),
  ];
}

/** Where plotly's own choice would mislead or be hard to read. */
function valueAxis(traces, log) {
  let [low, high] = [Infinity, -Infinity];
  for (const trace of traces) {
    for (const y of trace.y) {
      if (y !== null && (!log || y > 0)) [low, high] = [Math.min(low, y), Math.max(high, y)];
    }
  }
  // A constant, such as an LR of 2e-7, would get an axis from -1 to 1.
  if (high >= low && high - low <= Math.abs(high) * 1e-9 && high !== 0) {
    const range = [high - Math.abs(high) / 8, high + Math.abs(high) / 8];
    return { autorange: false, range: log ? range.map(Math.log10) : range };
  }
  // Across a few powers of ten, a label for every digit would be a heap.
  const decades = log ? Math.log10(high / low) : 0;
  return { autorange: true, ...(decades > 0.7 && decades < 5 && { dtick: decades < 2 ? "D2" : 1 }) };
}

/** The ends are padded so that a point on either is drawn whole. */
const paddedRange = (zoom, end) => zoom ?? [-end * 0.005, end * 1.005];

export function figure(strokes, view) {
  const drawn = strokes.map((stroke) => lines(stroke, view.runs.length));
  const curves = [...drawn.flatMap((one) => one.behind), ...drawn.map((one) => one.front)].filter(Boolean);
  const data = [...curves, ...marks(strokes, view)]
    .filter((trace) => trace && trace.x.length > 0)
    .map(({ run, ...trace }, number) => ({ ...trace, type: "scatter", uid: `run${run.slot}x${number}` }));
  const labelled = view.last || !view.stacked;
  const layout = {
    width: view.width,
    height: view.height,
    margin: { ...MARGIN, b: view.last ? 38 : labelled ? 22 : 5, autoexpand: false },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { size: 11 },
    showlegend: false,
    hovermode: false,
    xaxis: {
      range: [...paddedRange(view.zoom, view.overview.end)],
      zeroline: false,
      showticklabels: labelled,
      nticks: Math.round(view.width / (view.stacked ? 80 : 55)),
      tickformat: view.stacked || view.zoom || view.overview.end < 1e4 ? ",~f" : "~s",
      title: { text: view.last ? view.overview.axisTitle : "", standoff: 5, font: { size: 11 } },
    },
    yaxis: {
      ...valueAxis(curves, view.log),
      type: view.log ? "log" : "linear",
      fixedrange: true,
      zeroline: false,
      nticks: (view.height > 150 ? 7 : 5) - (view.log ? 1 : 0),
      exponentformat: "e",
      minorloglabels: "complete",
      ticklabelstandoff: 4,
    },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
  return { data, layout, config: CONFIG };
}
