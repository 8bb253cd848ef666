// The run table's columns: what each sorts by and what it shows.

import { el } from "./dom.js";
import * as format from "./format.js";

const undelivered = (run) => Object.values(run.backlog).reduce((sum, events) => sum + events, 0);
const tagText = (run) =>
  Object.entries(run.tags)
    .map((pair) => pair.join("="))
    .join(", ");
const status = (run) => el("span", { class: `status ${run.status}` }, run.status);
const share = (run) => (run.total ? Math.min((run.step ?? 0) / run.total, 1) : undefined);
const bar = (run) =>
  run.total && el("span", { class: "bar" }, el("span", { style: `width: ${100 * share(run)}%` }));

export const searchText = (run) =>
  [run.label, run.id, run.where, run.status, tagText(run)].join("\n").toLowerCase();

function steps(run) {
  if (run.step === null) return run.indexed ? "" : "reading…";
  return format.count(run.step) + (run.total ? ` / ${format.count(run.total)}` : "");
}

function backlog(run, text) {
  const each = Object.entries(run.backlog).map(
    ([name, events]) => `${name}: ${format.plural(events, "event")}`,
  );
  const title = `Not yet delivered. \`hookline sync\` finishes a delivery.\n${each.join("\n")}`;
  return each.length > 0 && el("span", { class: run.status === "running" ? "muted" : "warn", title }, text);
}

const name = (run) =>
  el(
    "div",
    { class: "name clip", title: [run.label, run.id, run.where, ...run.problems].join("\n") },
    run.problems.length > 0 && el("span", { class: "warn" }, "⚠ "),
    run.label,
  );

function brief(run) {
  const stopped = run.status !== "running";
  const partial = run.total && run.status !== "finished";
  const progress = partial
    ? `${Math.floor(100 * share(run))}%`
    : run.step === null
      ? steps(run)
      : format.plural(run.step, "step");
  const details = [status(run), partial && bar(run), el("span", { class: "number" }, progress)];
  return [name(run), el("div", { class: "details" }, details, stopped && backlog(run, "undelivered"))];
}

function metric(tag, kind, title) {
  const value = (run) => (typeof run[kind][tag] === "number" ? run[kind][tag] : undefined);
  return {
    key: `${kind}:${tag}`,
    tag,
    title,
    class: "number",
    value,
    cell: (run) => format.number(run[kind][tag]),
  };
}

const text = (key, title, value) => ({ key, title, value, cell: value, class: "text clip muted" });

export function allColumns(listing) {
  return [
    { key: "name", title: "Run", class: "text", value: (run) => run.label, cell: name },
    { key: "status", title: "Status", value: (run) => run.status, cell: status },
    {
      key: "progress",
      title: "Progress",
      value: (run) => run.step ?? undefined,
      cell: (run) => el("div", { class: "progress number" }, bar(run) || null, steps(run)),
    },
    ...listing.columns.flatMap(({ tag, best }) => [
      metric(tag, "last", "last"),
      ...(best ? [metric(tag, "best", `best (${best})`)] : []),
    ]),
    {
      key: "backlog",
      title: "Undelivered",
      class: "number",
      value: undelivered,
      cell: (run) => backlog(run, format.count(undelivered(run))),
    },
    {
      key: "started",
      title: "Started",
      class: "number muted",
      value: (run) => run.started,
      cell: (run) => format.date(run.started),
    },
    ...(listing.runs.some((run) => tagText(run)) ? [text("tags", "Tags", tagText)] : []),
    text("where", "Where", (run) => run.where),
  ];
}

/** Beside the charts there is room for one. */
export const briefColumns = [{ key: "name", title: "Run", cell: brief }];
