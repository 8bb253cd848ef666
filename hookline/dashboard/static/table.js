// The run table. It is the narrow list beside the charts and, widened, the Runs tab.

import { choose } from "./choice.js";
import { allColumns, briefColumns, searchText } from "./columns.js";
import { highlight } from "./cursor.js";
import { arrange, byId, el, showIfChanged } from "./dom.js";
import * as format from "./format.js";
import { state, update } from "./state.js";

const PAGE = { wide: 1000, brief: 200 };
const collator = new Intl.Collator(undefined, { numeric: true, sensitivity: "base" });
const table = byId("runs");
let rows = new Map();
let pages = 1;
let current;

byId("search").addEventListener("input", ({ target }) => update({ search: target.value }, { typing: true }));
byId("add-column").addEventListener("change", ({ target }) => {
  update({ column: [...shownTags(), target.value] });
  target.value = "";
});

const shownTags = () => current.listing.columns.map((column) => column.tag);

function matching(listing, columns) {
  const words = state.search.toLowerCase().split(/\s+/).filter(Boolean);
  const runs = listing.runs.filter((run) => words.every((word) => searchText(run).includes(word)));
  const sign = state.sort.startsWith("-") ? -1 : 1;
  const value = columns.find((column) => column.key === state.sort.replace(/^-/, ""))?.value ?? (() => 0);
  return runs.sort((one, other) => {
    const [a, b] = [value(one), value(other)];
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined); // blanks go last
    return sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
  });
}

function heading({ key, tag, title, class: style }) {
  const order = { [key]: "ascending", [`-${key}`]: "descending" }[state.sort];
  const sort = () => update({ sort: state.sort === key ? `-${key}` : key });
  const remove = () => update({ column: shownTags().map((other) => (other === tag ? "" : other)) });
  return el(
    "th",
    {
      scope: "col",
      class: style?.includes("number") && "number",
      "aria-sort": typeof order === "string" && order,
    },
    key.startsWith("last:") &&
      el("button", { class: "remove", "aria-label": `Remove ${tag}`, onclick: remove }, "×"),
    el("button", { class: "sort", "data-focus": key, onclick: sort }, tag && el("small", {}, tag), title),
  );
}

function chooseAll() {
  const { listing, runs, chosen } = current;
  const toggle = () => {
    const { listing, runs, chosen } = current;
    choose(
      listing,
      runs.map((run) => run.id),
      !runs.some((run) => chosen.has(run.id)),
    );
  };
  const picked = runs.filter((run) => chosen.has(run.id)).length;
  const title = picked ? "Clear these runs" : `Compare these runs (up to ${listing.maxChosen})`;
  const box = el("input", {
    type: "checkbox",
    "aria-label": title,
    title,
    "data-focus": "all",
    onchange: toggle,
  });
  return Object.assign(box, { checked: picked > 0, indeterminate: picked > 0 && picked < runs.length });
}

function newRow(id) {
  const toggle = () => choose(current.listing, [id], !current.chosen.has(id));
  return el("tr", {
    "data-run": id,
    onclick: ({ target }) => (target.matches("input") || getSelection().isCollapsed) && toggle(),
    onpointerenter: () => highlight(current.chosen.get(id)?.slot),
    onpointerleave: () => highlight(),
  });
}

function fillRow(row, run, columns) {
  const colour = current.chosen.get(run.id)?.colour;
  const full = !colour && current.chosen.size >= current.listing.maxChosen;
  showIfChanged(row, [run, colour, full, columns.map((column) => column.key)], () => {
    row.style.cssText = colour ? `--run: ${colour}` : "";
    const box = el("input", {
      type: "checkbox",
      "aria-label": run.label,
      "data-focus": "box",
      checked: !!colour,
      disabled: full,
    });
    return [
      el("td", {}, box),
      ...columns.map((column) => el("td", { class: column.class }, column.cell(run))),
    ];
  });
  return row;
}

export function showTable(listing, chosenRuns) {
  const wide = state.tab === "runs";
  const runs = matching(listing, allColumns(listing));
  const columns = wide ? allColumns(listing) : briefColumns;
  current = { listing, runs, chosen: new Map(chosenRuns.map((run) => [run.id, run])) };

  const picked = runs.filter((run) => current.chosen.has(run.id)).length;
  showIfChanged(table.tHead, [columns, state.sort, picked, runs.length], () =>
    el("tr", {}, el("th", {}, chooseAll()), columns.map(heading)),
  );
  const visible = runs.slice(0, pages * PAGE[wide ? "wide" : "brief"]);
  rows = new Map(visible.map((run) => [run.id, fillRow(rows.get(run.id) ?? newRow(run.id), run, columns)]));
  arrange(table.tBodies[0], [...rows.values()]);

  const more = () => {
    pages += 1;
    showTable(current.listing, [...current.chosen.values()]);
  };
  showIfChanged(byId("table-note"), [runs.length, visible.length], () => [
    runs.length === 0 && "No run matches this search.",
    visible.length < runs.length &&
      el(
        "button",
        { class: "button", onclick: more },
        `Show more (${format.count(runs.length - visible.length)} left)`,
      ),
  ]);
  byId("search").value = state.search;
  byId("count").textContent =
    `${chosenRuns.length} of ${format.count(listing.runs.length)}${wide ? " chosen" : ""}`;
  const others = listing.tags.filter((tag) => !shownTags().includes(tag));
  showIfChanged(byId("add-column"), others, () => [
    el("option", { value: "" }, "Add a column…"),
    ...others.map((tag) => el("option", { value: tag }, tag)),
  ]);
}
