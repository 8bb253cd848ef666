// A panel's legend. It shows each curve's value at the cursor, or its last value.

import { highlight, nearest } from "./cursor.js";
import { el, svg } from "./dom.js";
import * as format from "./format.js";

export const lineSample = (colour, pattern, opacity = 1) =>
  svg(
    "svg",
    { width: 18, height: 10, "aria-hidden": "true" },
    svg("path", {
      d: "M0 5H18",
      stroke: colour,
      "stroke-width": 2.5,
      "stroke-dasharray": pattern || null,
      opacity,
    }),
  );

/** Always a point that was logged or planned. `exact` is false if the nearest one is not under the cursor. */
function pointAt({ line, planned }, x, { low, high, pixel }) {
  if (x === null) {
    const index = line.x.findLastIndex((at) => at <= high);
    return index < 0 ? null : { x: line.x[index], y: line.y[index], exact: line.x[index] >= low };
  }
  const ahead = planned?.x.length > 0 && !(x <= line.x.at(-1) + pixel);
  const source = ahead ? planned : line;
  if (source.x.length === 0 || x > source.x.at(-1) + 3 * pixel) return null;
  const index = nearest(source.x, x);
  return {
    x: source.x[index],
    y: source.y[index],
    exact: !ahead && Math.abs(source.x[index] - x) <= 3 * pixel,
    ahead,
  };
}

export class Readout {
  node = el("ul", { class: "readout" });
  #rows = [];

  setStrokes(strokes) {
    this.#rows = strokes.map((stroke) => ({ ...stroke, value: el("span", { class: "value number" }) }));
    const items = this.#rows.map(({ run, curve, pattern, value }) =>
      el(
        "li",
        {
          title: `${run.label} ${curve.group}`,
          onpointerenter: () => highlight(run.slot),
          onpointerleave: () => highlight(),
        },
        lineSample(run.colour, pattern),
        el("span", { class: "clip" }, run.label),
        curve.group && el("span", { class: "group clip" }, curve.group),
        value,
      ),
    );
    const scrolled = this.node.scrollTop;
    this.node.replaceChildren(...items);
    this.node.scrollTop = scrolled;
  }

  show(x, scale, axis) {
    for (const { curve, value } of this.#rows) {
      const point = pointAt(curve, x, scale);
      value.textContent = point ? format.number(point.y) : "–";
      value.title = point
        ? `${point.y ?? "NaN or Inf"}, ${point.ahead ? "planned for " : ""}${format.position(point.x, axis)}`
        : "";
      value.classList.toggle("aside", !point?.exact);
    }
  }
}
