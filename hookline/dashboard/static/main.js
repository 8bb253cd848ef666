// Keeps the list of runs fresh, and shows the tab that the URL names.

import { coalesced, get } from "./api.js";
import { showChartControls, showCharts } from "./charts.js";
import { chosenRuns, missingRuns, pinChoice } from "./choice.js";
import { showConfig } from "./config.js";
import { byId, el, explanation, showIfChanged } from "./dom.js";
import { showMedia } from "./media.js";
import { plotly } from "./plotly.js";
import { showSnapshots } from "./snapshots.js";
import { onChange, state, update } from "./state.js";
import { showTable } from "./table.js";
import { startTheme } from "./theme.js";

const POLL_MILLISECONDS = 1500;
const TABS = { charts: showCharts, config: showConfig, media: showMedia, snapshots: showSnapshots };
const tabButtons = document.querySelectorAll("nav button");
let listing = null;
let failure = "";
let failedView = null;

function showProblems() {
  const missing = listing ? missingRuns(listing) : [];
  const problems = [
    failure,
    ...(listing?.problems ?? []),
    missing.length > 0 && `This link names runs that are not here: ${missing.join(", ")}`,
  ].filter(Boolean);
  showIfChanged(byId("problems"), problems, () => problems.map((problem) => el("p", {}, problem)));
}

/** All that needs no request, so that a click is answered at once. */
function showFrame() {
  document.body.dataset.tab = state.tab;
  for (const button of tabButtons) button.setAttribute("aria-current", button.dataset.tab === state.tab);
  showProblems();
  if (!listing) return;
  const sources = listing.sources.join(", ");
  const running = listing.runs.filter((run) => run.status === "running").length;
  Object.assign(byId("sources"), { textContent: sources, title: sources });
  Object.assign(byId("live"), { textContent: `${running} running`, hidden: running === 0 || failure !== "" });
  byId("workspace").hidden = listing.runs.length === 0;
  byId("welcome").hidden = listing.runs.length > 0;
  showIfChanged(byId("welcome"), sources, () =>
    explanation(
      "No runs yet",
      `A run appears here by itself as soon as it starts in ${sources}. Or try:`,
      "hookline demo --out DIR\nhookline import old.log.json --out DIR",
    ),
  );
  const runs = chosenRuns(listing);
  showTable(listing, runs);
  showChartControls(runs);
}

function showMessage(...parts) {
  byId("message").hidden = parts.length === 0;
  showIfChanged(byId("message"), parts, () => (parts.length ? explanation(...parts) : []));
  for (const name of Object.keys(TABS)) byId(name).hidden = parts.length > 0 || name !== state.tab;
}

const showTab = coalesced(async () => {
  const runs = listing ? chosenRuns(listing) : [];
  if (runs.length === 0) return showMessage("No run is chosen", "Tick runs in the list to compare them.");
  if (failedView !== location.search) showMessage(); // a retry leaves the error up until it succeeds
  byId("main").ariaBusy = "true";
  try {
    await TABS[state.tab]?.(runs);
    if (failedView !== null) showMessage();
    failedView = null;
  } catch (error) {
    failedView = location.search;
    // What was drawn stays while the server is away: the banner says why it has stopped moving.
    if (!failure) showMessage("This view could not be loaded", error.message);
  }
  byId("main").ariaBusy = "false";
});

const refresh = coalesced(async () => {
  try {
    listing = await get("runs", { column: state.column });
    failure = "";
  } catch (error) {
    failure = error.message;
  }
  showFrame();
  const isDragging = document.querySelector(".dragcover") !== null; // a redraw would end the drag
  if (!failure && !isDragging) await showTab();
});

async function poll() {
  const began = performance.now();
  try {
    if (!document.hidden || !listing) await refresh();
  } finally {
    const isIndexing = !failure && !document.hidden && listing?.runs.some((run) => !run.indexed);
    const restful = Math.max(POLL_MILLISECONDS, Math.min(2 * (performance.now() - began), 10_000));
    setTimeout(poll, isIndexing ? 400 : restful);
  }
}

onChange((changes) => {
  if (listing) pinChoice(listing);
  showFrame();
  if ("column" in changes) refresh();
  else showTab();
});
for (const button of tabButtons) button.addEventListener("click", () => update({ tab: button.dataset.tab }));
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input[type=search], select")) return;
  event.preventDefault();
  byId("search").focus();
});
if (state.tab === "charts") plotly().catch(() => {}); // a head start; each panel reports a failure
startTheme();
showFrame();
poll();
