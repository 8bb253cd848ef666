// The Config tab: the chosen runs' settings side by side.

import { get } from "./api.js";
import { byId, el, emptyState, runName, showIfChanged } from "./dom.js";
import * as format from "./format.js";
import { state, update } from "./state.js";

byId("all-config").addEventListener("change", ({ target }) =>
  update({ config: target.checked ? "all" : "different" }),
);

/** Marks the lines that not every run has, which finds the change in a config that is kept as text. */
function cells({ values }) {
  const lines = values.map((value) => new Set(value?.split("\n")));
  const shown = (line) => (lines.every((own) => own.has(line)) ? line : el("mark", {}, line));
  return values.map((value) =>
    value === null
      ? el("td", { class: "muted", title: "not set" }, "–")
      : el(
          "td",
          {},
          el(
            "pre",
            {},
            value.split("\n").flatMap((line) => [shown(line), "\n"]),
          ),
        ),
  );
}

function table(rows, runs) {
  const head = el(
    "tr",
    {},
    el("th", { scope: "col" }, "Key"),
    runs.map((run) => el("th", { scope: "col" }, runName(run))),
  );
  const body = rows.map((row) => el("tr", {}, el("th", { scope: "row" }, row.key), cells(row)));
  return el("div", { class: "card" }, el("table", {}, el("thead", {}, head), el("tbody", {}, body)));
}

export async function showConfig(runs) {
  const rows = await get("config", { run: runs.map((run) => run.id) });
  const different = rows.filter((row) => row.differs);
  const all = state.config === "all" || runs.length === 1;
  Object.assign(byId("all-config"), { checked: all, disabled: runs.length === 1 });
  byId("config-count").textContent = `${different.length} of ${format.plural(rows.length, "key")} differ`;
  showIfChanged(byId("config-table"), [rows, all, runs.map((run) => [run.label, run.colour])], () => {
    if (rows.length === 0)
      return emptyState("No config", "The chosen runs recorded none.", 'Run("work/a", config={"lr": 0.1})');
    if (!all && different.length === 0)
      return emptyState("No difference", "The chosen runs have the same config.");
    return table(all ? rows : different, runs);
  });
}
