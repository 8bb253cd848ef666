// A panel's legend. It shows each curve's value at the cursor, or its last value.

import { el, squeezed, svg } from "./dom.js";
import * as format from "./format.js";
import { highlight } from "./highlight.js";
import { state, update } from "./state.js";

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

function spread({ low, high, y }) {
  if (low === null || high - low <= Math.abs(y) * 1e-12) return "";
  return state.band === "std"
    ? `±${format.number(high - y, 2)}`
    : `${format.number(low, 3)}–${format.number(high, 3)}`;
}

function explain(point, axisTitle) {
  const place = `${point.planned ? "planned for" : "at"} ${axisTitle} ${format.coordinate(point.x)}`;
  const step = point.step !== null && point.step !== point.x ? ` (step ${format.count(point.step)})` : "";
  const band = point.low === null ? "" : `, band ${point.low} to ${point.high}`;
  const runs = point.step === null && !point.planned ? `, mean of ${format.plural(point.n, "run")}` : "";
  return `${format.exact(point.y)} ${place}${step}${runs}${band}`;
}

function item({ entry, curve, number, colour, pattern, title, name, part, value, aside }) {
  const singleOut = () => update({ part: state.part === curve.group ? "" : curve.group });
  return el(
    "li",
    {
      title,
      class: [curve.run && "apart", curve.group && "clickable"].filter(Boolean).join(" "),
      onpointerenter: () => highlight(entry.slot, curve.group || curve.run ? number : undefined),
      onpointerleave: () => highlight(),
      onclick: () => curve.group && getSelection().isCollapsed && singleOut(),
    },
    lineSample(colour, pattern),
    name ? squeezed(name, "name") : null,
    part ? squeezed(part, "group") : null,
    value,
    aside,
  );
}

const heading = ({ heading, entry }) =>
  heading && el("li", { class: "heading", title: entry.label }, squeezed(heading));

export class Readout {
  node = el("ul", { class: "readout" });
  #rows = [];

  setStrokes(strokes) {
    this.#rows = strokes.map((stroke) => ({
      ...stroke,
      value: el("span", { class: "value number" }),
      aside: el("span", { class: "spread number" }),
    }));
    const scrolled = this.node.scrollTop;
    this.node.replaceChildren(...this.#rows.flatMap((row) => [heading(row), item(row)].filter(Boolean)));
    this.node.scrollTop = scrolled;
  }

  /** `readings` are by entry. A pinned cursor gives every digit of a run's value. */
  show(readings, { axisTitle, pinned, signed }) {
    const points = this.#rows.map(({ entry, number }) => readings?.[entry.key]?.[number]);
    this.node.classList.toggle("pinned", pinned);
    const brief = format.distinctly(points.map((point) => point?.y));
    this.#rows.forEach(({ curve, value, aside }, row) => {
      const point = points[row];
      const text = point && (pinned && point.step !== null && !signed ? format.exact : brief)(point.y);
      value.textContent = point ? `${signed && point.y > 0 ? "+" : ""}${text}` : "–";
      value.title = point ? explain(point, axisTitle) : "";
      value.classList.toggle("aside", !point?.exact);
      if (curve.run) aside.textContent = curve.diverged ? "diverged" : "stopped";
      else if (curve.band)
        aside.textContent = point && !point.planned ? `${spread(point)} n=${point.n}`.trim() : "";
    });
    const widest = Math.max(0, ...this.#rows.map(({ aside }) => aside.textContent.length));
    this.node.style.setProperty("--spread", `${widest * 0.92}ch`);
  }
}
