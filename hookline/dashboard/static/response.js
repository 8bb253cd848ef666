// The plot above the run table: a result against a hyperparameter.

import { address, remembering } from "./api.js";
import { byId, el, showIfChanged, showOptions } from "./dom.js";
import { logTicks } from "./figure.js";
import * as format from "./format.js";
import { CONFIG, LOOK, plain, plotly } from "./plotly.js";
import { lineSample } from "./readout.js";
import { state, update } from "./state.js";
import { tableParameters } from "./sweep.js";

const getResponse = remembering("response");
const plot = byId("response-plot");
let drawn;

byId("against").addEventListener("change", ({ target }) => update({ against: target.value }));
byId("result").addEventListener("change", ({ target }) => update({ result: target.value }));

const describe = ({ label, mean, std, n, notes }) =>
  [
    `${label}: ${format.number(mean, 6)}${std === null ? "" : ` ± ${format.number(std, 2)} (n=${n})`}`,
    ...notes,
  ]
    .map(plain)
    .join("<br>");

/** A setting whose runs all diverged has no mean. It is marked at the top, and not passed over. */
function traces({ points }, color) {
  const lost = points.filter((point) => point.troubled);
  const column = (name) => points.map((point) => point[name]);
  return [
    {
      x: column("x"),
      y: column("mean"),
      error_y: { array: column("std"), color, thickness: 1, width: 3 },
      mode: "lines+markers",
      line: { color, width: 1.5 },
      hovertext: points.map(describe),
    },
    {
      x: lost.map((point) => point.x),
      y: lost.map(() => 0.96),
      yaxis: "y2",
      mode: "markers",
      marker: { color, symbol: "x", size: 8 },
      hovertext: lost.map((point) => point.notes.map(plain).join("<br>")),
    },
  ].map((trace) => ({ ...trace, hoverinfo: "text" }));
}

function figure({ key, lines, categories, log, title }, palette, { width, height }) {
  const xs = lines.flatMap((line) => line.points.map((point) => point.x));
  const values = [...new Set(xs)];
  const ticks = categories.length
    ? { tickvals: categories.map((_, at) => at), ticktext: categories.map(plain) }
    : values.length <= 12
      ? { tickvals: values, ticktext: values.map(format.distinctly(values)) }
      : log && logTicks(Math.min(...xs), Math.max(...xs));
  const axis = (text) => ({
    title: { text: plain(text), standoff: 6, font: { size: 11 } },
    zeroline: false,
    fixedrange: true,
  });
  const layout = {
    ...LOOK,
    width,
    height,
    hovermode: "closest",
    margin: { l: 64, r: 22, t: 8, b: 44 },
    xaxis: { ...axis(key), type: log ? "log" : "linear", exponentformat: "e", ...ticks },
    yaxis: { ...axis(title), exponentformat: "e" },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
  const data = lines.flatMap((line, number) => traces(line, palette[number % palette.length]));
  return { data, layout, config: CONFIG };
}

export async function showResponse(listing) {
  const keys = [...new Set([...listing.differing, state.against].filter(Boolean))];
  const options = keys.map((key) => [key, `against ${key}`]);
  showOptions(
    byId("against"),
    [["", state.against ? "No plot" : "Plot a result…"], ...options],
    state.against,
  );
  byId("against").hidden = keys.length === 0;
  const results = listing.columns
    .toReversed()
    .flatMap(({ tag, best }) =>
      (best ? ["last", "best"] : ["last"]).map((kind) => [`${kind}:${tag}`, `${kind} ${tag}`]),
    );
  const [result] = results.find(([key]) => key === state.result) ?? results[0] ?? [];
  byId("response").hidden = !state.against || !result;
  if (byId("response").hidden) return;
  showOptions(byId("result"), results, result);

  const parameters = { ...tableParameters(), against: state.against, result };
  for (const link of document.querySelectorAll("[data-response]"))
    link.href = address("response", { ...parameters, format: link.dataset.response });
  try {
    const response = await getResponse(
      parameters,
      listing.runs.map((run) => run.indexed && run.revision),
    );
    const [library, size] = [await plotly(), plot.parentNode.getBoundingClientRect()];
    if (drawn?.response !== response || drawn.width !== size.width)
      await library.react(plot, figure(response, listing.palette, size));
    drawn = { response, width: size.width };
    const labels = response.lines.map((line) => line.label);
    showIfChanged(byId("response-key"), labels, () =>
      labels.map((label, number) =>
        el(
          "li",
          {},
          lineSample(listing.palette[number % listing.palette.length]),
          el("span", { class: "wrap" }, label),
        ),
      ),
    );
    const isTroubled = response.lines.some((line) => line.points.some((point) => point.troubled));
    byId("response-note").textContent = isTroubled
      ? "✕ a run diverged or stopped early, and is not in the mean"
      : "";
  } catch (error) {
    window.Plotly?.purge(plot);
    drawn = null;
    byId("response-note").textContent = error.message;
  }
}
