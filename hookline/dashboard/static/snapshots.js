// The Snapshots tab: each chosen run's checkpoints and files.

import { address, get } from "./api.js";
import { byId, el, emptyState, runName, showIfChanged } from "./dom.js";
import * as format from "./format.js";

const COLUMNS = [
  ["File"],
  ["Step", "number"],
  ["Epoch", "number"],
  ["Size", "number"],
  ["Metrics"],
  ["From"],
];
const SUPERSEDED = "A resume went back to an earlier step, so this is no longer part of the run's curve.";

/** The server remembers why a download failed, and says so in the next listing. */
function file(run, item) {
  const href = address("download", { run: run.id, key: item.key });
  const name = item.places.length
    ? el("a", { href, download: true, "data-focus": href }, item.name)
    : item.name;
  const badges = [...item.tags, ...(item.kind === "checkpoint" ? [] : [item.kind])];
  return [
    name,
    " ",
    badges.map((badge) => el("span", { class: "badge" }, badge)),
    item.superseded && el("span", { class: "badge plain", title: SUPERSEDED }, "superseded"),
    item.path && el("div", { class: "muted" }, item.path),
    item.problem && el("div", { class: item.places.length ? "bad" : "muted", role: "status" }, item.problem),
  ].flat();
}

function table(run, items) {
  const tags = new Set(items.flatMap((item) => Object.keys(item.metrics)));
  const formats = new Map(
    [...tags].map((tag) => [tag, format.distinctly(items.map((it) => it.metrics[tag]))]),
  );
  const rows = items.map((item) => {
    const metrics = Object.entries(item.metrics)
      .map(([tag, value]) => `${tag} ${formats.get(tag)(value)}`)
      .join(", ");
    return el(
      "tr",
      { class: (item.places.length === 0 || item.superseded) && "muted" },
      el("td", { class: "file" }, file(run, item)),
      el("td", { class: "number" }, format.count(item.step)),
      el("td", { class: "number" }, item.epoch),
      el("td", { class: "number" }, item.size !== null && format.bytes(item.size)),
      el("td", { class: "clip", title: metrics }, metrics),
      el("td", { class: "muted" }, item.places.join(", ") || "not here"),
    );
  });
  const head = COLUMNS.map(([title, style]) => el("th", { scope: "col", class: style }, title));
  return el(
    "div",
    { class: "card" },
    el("table", {}, el("thead", {}, el("tr", {}, head)), el("tbody", {}, rows)),
  );
}

export async function showSnapshots(runs) {
  const byRun = await get("snapshots", { run: runs.map((run) => run.id) });
  showIfChanged(byId("snapshots"), [byRun, runs.map((run) => [run.label, run.colour])], () =>
    runs.some((run) => byRun[run.id].length > 0)
      ? runs.flatMap((run) => [
          el("h2", {}, runName(run)),
          byRun[run.id].length ? table(run, byRun[run.id]) : el("p", { class: "muted" }, "None."),
        ])
      : emptyState(
          "No snapshots",
          "The chosen runs logged no checkpoint or file.",
          'run.log_checkpoint("work/a/last.pth", step=step)',
        ),
  );
}
