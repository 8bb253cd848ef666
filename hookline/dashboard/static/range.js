// A panel's menu for the range of its values.

import { el, setValue } from "./dom.js";
import * as format from "./format.js";
import { state, update, valueFor, withValue } from "./state.js";

export const EVERYTHING = "all";

/** `all`, `low,high` with either end left empty, or undefined for a range that leaves outliers out. */
export const rangeOf = (key) => valueFor(state.y, key);
export const setRange = (key, range) => update({ y: withValue(state.y, key, range) });

export function rangeMenu(key, title) {
  const apply = () => {
    const ends = inputs.map((input) => format.parse(input.value));
    const [low, high] = ends;
    problem.textContent = ends.some(Number.isNaN)
      ? "Type a number, such as 0.5 or 1e-3."
      : low !== null && high !== null && low >= high
        ? "The lower end must be below the upper."
        : "";
    if (!problem.textContent) setRange(key, low === null && high === null ? "" : ends.join(","));
  };
  const inputs = ["Lowest", "Highest"].map((end) =>
    el("input", { type: "text", placeholder: "auto", "aria-label": `${end} ${title}`, onchange: apply }),
  );
  const problem = el("p", { class: "bad", role: "status" });
  const button = (text, range) =>
    el("button", { class: "button", onclick: () => setRange(key, range) }, text);
  const node = el(
    "details",
    { class: "menu right range" },
    el("summary", { class: "toggle", "aria-label": `Range of ${title}` }, "range"),
    el(
      "div",
      {},
      el("div", { class: "row" }, inputs[0], "to", inputs[1]),
      problem,
      el("div", { class: "row" }, button("Automatic", ""), button("Every value", EVERYTHING)),
    ),
  );
  const show = () => {
    const range = rangeOf(key);
    node.classList.toggle("set", range !== undefined);
    const ends = range?.includes(",") ? range.split(",") : ["", ""];
    if (!problem.textContent) inputs.forEach((input, side) => setValue(input, ends[side]));
  };
  return { node, show };
}
