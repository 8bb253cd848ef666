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

function row(run, item) {
  const href = address("download", { run: run.id, key: item.key });
  const isHere = item.places.length > 0;
  const name = isHere ? el("a", { href, download: true, "data-focus": href }, item.name) : item.name;
  const badges = [...item.tags, ...(item.kind === "checkpoint" ? [] : [item.kind])];
  const metrics = Object.entries(item.metrics)
    .map(([tag, value]) => `${tag} ${format.number(value)}`)
    .join(", ");
  const gone = el(
    "span",
    { title: "Deleted, overwritten, or outside the folders that are served" },
    "not here",
  );
  return el(
    "tr",
    { class: !isHere && "muted" },
    el(
      "td",
      { class: "clip", title: item.name },
      name,
      " ",
      badges.map((badge) => el("span", { class: "badge" }, badge)),
    ),
    el("td", { class: "number" }, format.count(item.step)),
    el("td", { class: "number" }, item.epoch),
    el("td", { class: "number" }, item.size !== null && format.bytes(item.size)),
    el("td", { class: "clip", title: metrics }, metrics),
    el("td", { class: "muted" }, isHere ? item.places.join(", ") : gone),
  );
}

function section(run, items) {
  const head = el(
    "tr",
    {},
    COLUMNS.map(([title, style]) => el("th", { scope: "col", class: style }, title)),
  );
  const table = el(
    "table",
    {},
    el("thead", {}, head),
    el(
      "tbody",
      {},
      items.map((item) => row(run, item)),
    ),
  );
  return [
    el("h2", {}, runName(run)),
    items.length ? el("div", { class: "card" }, table) : el("p", { class: "muted" }, "None."),
  ];
}

export async function showSnapshots(runs) {
  const byRun = await get("snapshots", { run: runs.map((run) => run.id) });
  showIfChanged(byId("snapshots"), [byRun, runs.map((run) => [run.label, run.colour])], () =>
    runs.some((run) => byRun[run.id].length > 0)
      ? runs.flatMap((run) => section(run, byRun[run.id]))
      : emptyState(
          "No snapshots",
          "The chosen runs logged no checkpoint or file.",
          'run.log_checkpoint("work/a/last.pth", step=step)',
        ),
  );
}
