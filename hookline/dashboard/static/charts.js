// The Charts tab: its toolbar, the stack of main panels and the grid of the others.

import { address, get } from "./api.js";
import { cursor, moveCursor, onCursor } from "./cursor.js";
import { arrange, byId, el, emptyState, showIfChanged, svg } from "./dom.js";
import { MARK_DASHES } from "./figure.js";
import * as format from "./format.js";
import { Panel } from "./panel.js";
import { lineSample } from "./readout.js";
import { state, update } from "./state.js";

const axisButtons = [...byId("axes").children];
let panels = new Map();
let fetched = {};

for (const button of axisButtons) {
  button.addEventListener("click", () => {
    moveCursor(null);
    if (button.dataset.axis !== state.axis) update({ axis: button.dataset.axis, zoom: null });
  });
}
byId("smoothing").addEventListener("input", ({ target }) =>
  update({ smoothing: Number(target.value) }, { typing: true }),
);
byId("filter").addEventListener("input", ({ target }) => update({ filter: target.value }, { typing: true }));
byId("reset-zoom").addEventListener("click", () => update({ zoom: null }));

const refreshPanels = () => panels.forEach((panel) => panel.refresh());
byId("main").addEventListener("scroll", refreshPanels, { passive: true });
const resizing = new ResizeObserver(refreshPanels);
for (const id of ["main", "charts"]) resizing.observe(byId(id));

onCursor(() => {
  byId("position").textContent = cursor.x === null ? "" : format.position(cursor.x, state.axis);
  for (const panel of panels.values()) panel.showCursor();
});

export function showChartControls(runs) {
  for (const button of axisButtons) button.setAttribute("aria-pressed", button.dataset.axis === state.axis);
  byId("smoothing").value = state.smoothing;
  byId("smoothing-value").textContent = state.smoothing ? `${state.smoothing}%` : "off";
  byId("filter").value = state.filter;
  byId("reset-zoom").hidden = !state.zoom;
  const [from, to] = state.zoom ?? [];
  byId("csv").href = address("csv", {
    run: runs.map((run) => run.id),
    axis: state.axis,
    filter: state.filter,
    from,
    to,
  });
}

const glyph = (attributes) =>
  svg("svg", { width: 10, height: 12, "aria-hidden": "true" }, svg("path", attributes));
const rule = (pattern) =>
  glyph({ d: "M5 0V12", stroke: "currentColor", "stroke-width": 1.5, "stroke-dasharray": pattern });

function showMarkKey(overview, runs) {
  const has = (kind) => Object.values(overview.marks).some((marks) => marks[kind].length > 0);
  const used = [
    has("warmup"),
    has("resumes"),
    has("checkpoints"),
    runs.some((run) => run.status === "running"),
  ];
  showIfChanged(byId("mark-key"), used, () =>
    [
      el("span", {}, rule(MARK_DASHES.warmup), "end of warm-up"),
      el("span", {}, rule("4 4"), "resume"),
      el("span", {}, glyph({ d: "M1 10 5 3 9 10Z", fill: "currentColor" }), "checkpoint"),
      el("span", {}, lineSample("currentColor", "", 0.35), "planned"),
    ].filter((_, number) => used[number]),
  );
}

function showNotes(overview, runs) {
  const notes = runs.flatMap((run) => [
    ...(Object.hasOwn(overview.leftOut, run.id)
      ? [`${run.label} is not drawn: ${overview.leftOut[run.id]}.`]
      : []),
    ...run.problems.map((problem) => `${run.label}: ${problem}`),
  ]);
  const isEmpty = overview.panels.length + overview.others === 0 && notes.length === 0;
  showIfChanged(byId("left-out"), [notes, isEmpty], () => [
    ...notes.map((note) => el("p", {}, note)),
    isEmpty &&
      emptyState(
        "No numbers yet",
        "They appear here as soon as a chosen run logs any.",
        'run.log({"loss": loss}, step=step)',
      ),
  ]);
  const shown = overview.panels.filter((panel) => !panel.stacked).length;
  byId("others-bar").hidden = overview.others === 0;
  byId("keys").hidden = overview.panels.length === 0;
  byId("others-count").textContent = shown
    ? `${shown} of ${overview.others}`
    : "No metric matches this filter.";
}

export async function showCharts(runs) {
  const { axis, zoom, smoothing, filter } = state;
  const parameters = { run: runs.map((run) => run.id), axis, filter };
  const key = JSON.stringify([parameters, runs.map((run) => run.revision)]);
  if (fetched.key !== key || Object.keys(fetched.overview.leftOut).length > 0) {
    fetched = { key, overview: await get("view", parameters) };
  }
  const { overview } = fetched;
  showNotes(overview, runs);
  showMarkKey(overview, runs);

  const before = panels;
  panels = new Map();
  for (const spec of overview.panels) {
    const id = `${spec.stacked} ${spec.key}`;
    panels.set(id, before.get(id) ?? new Panel(spec));
  }
  for (const [id, panel] of before) if (!panels.has(id)) panel.dispose();
  const stack = [...panels.values()].filter((panel) => panel.stacked);
  byId("stack").style.setProperty("--panels", stack.length);
  arrange(
    byId("stack"),
    stack.map((panel) => panel.node),
  );
  arrange(
    byId("grid"),
    [...panels.values()].filter((panel) => !panel.stacked).map((panel) => panel.node),
  );

  const { end, axisTitle, marks } = overview;
  const shared = {
    runs: runs.map(({ id, label, slot, colour, revision }) => ({ id, label, slot, colour, revision })),
    overview: { end, axisTitle, marks },
    axis,
    zoom,
    smoothing,
  };
  const show = (panel) => panel.show({ ...shared, first: panel === stack[0], last: panel === stack.at(-1) });
  await Promise.all([...panels.values()].map(show));
}
