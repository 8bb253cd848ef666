// The Config tab: the chosen runs' settings side by side, and where each run came from.

import { remembering } from "./api.js";
import { byId, el, runName, showIfChanged } from "./dom.js";
import * as format from "./format.js";
import { state, update } from "./state.js";

const LONG_LINES = 12;
const [getConfig, getAbout] = [remembering("config"), remembering("about")];

byId("all-config").addEventListener("change", ({ target }) =>
  update({ config: target.checked ? "all" : "different" }),
);

/** Lines far from any change are folded away until they are asked for. */
function stretch([kind, lines]) {
  const text = lines.join("\n");
  if (kind !== "far" || lines.length < 3)
    return el("pre", {}, kind === "changed" ? el("mark", {}, text) : text);
  return el("details", {}, el("summary", {}, `${lines.length} lines the same`), el("pre", {}, text));
}

function whole(value, marked) {
  const text = el("pre", {}, marked ? el("mark", {}, value) : value);
  const lines = value.split("\n").length;
  return lines > LONG_LINES ? el("details", {}, el("summary", {}, `${lines} lines`), text) : text;
}

function row({ key, values, stretches, differs }, marking) {
  const cells = values.map((value, column) => {
    if (value === null) return el("td", { class: "muted", title: "not set" }, "–");
    return el("td", {}, stretches ? stretches[column].map(stretch) : whole(value, marking && differs));
  });
  return el("tr", {}, el("th", { scope: "row" }, key), cells);
}

const isTelling = ({ key, differs }) => differs || !key.startsWith("packages.");

function table(runs, rows, facts, all, nothing) {
  const remark = (text, style) =>
    el("tr", { class: style }, el("th"), el("td", { colspan: runs.length }, text));
  const head = el(
    "tr",
    {},
    el("th", { scope: "col" }, "Key"),
    runs.map((run) => el("th", { scope: "col" }, runName(run))),
  );
  const settings = rows.length ? rows.map((one) => row(one, all)) : remark(nothing, "muted");
  const title = el(
    "tr",
    { class: "section" },
    el("th", {}, "About the runs"),
    el("td", { colspan: runs.length }),
  );
  return el(
    "div",
    { class: "card" },
    el(
      "table",
      {},
      el("thead", {}, head),
      el("tbody", { class: "settings" }, settings),
      el(
        "tbody",
        { class: "about" },
        title,
        facts.map((one) => row(one, false)),
      ),
    ),
  );
}

export async function showConfig(runs) {
  const asked = [{ run: runs.map((run) => run.id) }, runs.map((run) => run.revision)];
  const [rows, facts] = await Promise.all([getConfig(...asked), getAbout(...asked)]);
  const different = rows.filter((row) => row.differs);
  const all = state.config === "all" || runs.length === 1;
  Object.assign(byId("all-config"), { checked: all, disabled: runs.length === 1 });
  const verb = different.length === 1 ? "differs" : "differ";
  byId("config-count").textContent = `${different.length} of ${format.plural(rows.length, "key")} ${verb}`;
  const nothing = rows.length
    ? "The chosen runs have the same config."
    : "The chosen runs recorded no config.";
  showIfChanged(byId("config-table"), [rows, facts, all, runs.map((run) => [run.label, run.colour])], () =>
    table(runs, all ? rows : different, all ? facts : facts.filter(isTelling), all, nothing),
  );
}
