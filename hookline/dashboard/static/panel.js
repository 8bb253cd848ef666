// One chart with its readout. It is built, fetched and drawn only once it is in sight.

import { coalesced, remembering } from "./api.js";
import { readingsFor } from "./cursor.js";
import { el, showOptions, squeezed } from "./dom.js";
import { figure } from "./figure.js";
import * as format from "./format.js";
import { Frame } from "./frame.js";
import { rangeMenu, rangeOf } from "./range.js";
import { Readout } from "./readout.js";
import { state, toggled, update } from "./state.js";
import { paramGroups, strokesOf } from "./strokes.js";
import { tracesOf } from "./traces.js";

const MOST_ROWS = 14;

export class Panel {
  #getChart = remembering("curves");
  #parts;
  #drawn = null;

  constructor({ key, title, stacked, schedule }) {
    Object.assign(this, { key, title, stacked, schedule });
    this.node = el(
      "div",
      { class: stacked ? "panel" : "panel card", "data-panel": key },
      el("header", {}, el("h3", { title }, squeezed(title))),
    );
  }

  #build() {
    const { key, title } = this;
    const parts = {
      note: el("span", { class: "note clip" }),
      part: el("select", {
        hidden: true,
        "aria-label": `Param group of ${title}`,
        onchange: ({ target }) => update({ part: target.value }),
      }),
      range: rangeMenu(key, title),
      log: el(
        "button",
        {
          class: "toggle",
          "aria-label": `Log scale for ${title}`,
          onclick: () => update({ log: toggled(state.log, key) }),
        },
        "log",
      ),
      frame: new Frame(key, title),
      readout: new Readout(),
    };
    this.node.firstChild.append(parts.note, parts.part, parts.range.node, parts.log);
    this.node.append(parts.frame.node, parts.readout.node);
    return parts;
  }

  /** `wanted` is set by the tab, for every panel. */
  refresh = coalesced(async () => {
    const { frame, log, range } = (this.#parts ??= this.#build());
    const own = { log: state.log.includes(this.key), y: rangeOf(this.key), part: state.part };
    log.setAttribute("aria-pressed", own.log);
    range.show();
    try {
      const { width } = frame.node.getBoundingClientRect();
      if (width) await this.#draw({ ...this.wanted, ...own, stacked: this.stacked, width });
    } catch (error) {
      this.#drawn = null;
      this.#say(error.message, true);
    }
  });

  #fetch({ parameters, entries, zoom, logx, smoothing, width, log, y }) {
    return this.#getChart({
      ...parameters,
      panel: this.key,
      from: zoom?.[0],
      to: zoom?.[1],
      logx: logx || null,
      log: log ? this.key : null,
      y: y && `${this.key}:${y}`,
      smoothing: this.schedule ? 0 : smoothing,
      buckets: Math.round(width / (entries.length > 8 ? 3 : 1.5)),
    });
  }

  async #draw(wanted) {
    const { frame, readout, part } = this.#parts;
    const chart = await this.#fetch(wanted);
    const { strokes, swapped } = strokesOf(chart, wanted);
    const groups = paramGroups(chart);
    this.node.style.setProperty("--rows", groups.length > 1 ? Math.min(strokes.length, MOST_ROWS) : 0);
    const view = { ...wanted, height: frame.node.getBoundingClientRect().height };
    if (!frame.isDragged && JSON.stringify(view) === JSON.stringify(this.#drawn?.view)) return;
    frame.isDragged = false;
    await frame.draw(figure(tracesOf(strokes, view), chart, view), view, [
      ...landmarks(strokes),
      ...view.alerts,
    ]);
    this.#drawn = { view, signed: chart.differences };
    part.hidden = groups.length < 2;
    const options = [["", `all ${groups.length} groups`], ...groups.map((group) => [group, group])];
    showOptions(part, options, groups.includes(state.part) ? state.part : "");
    readout.setStrokes(strokes);
    this.#say(notes(strokes, chart, view, swapped), false);
    this.showReadings();
    this.node.dataset.drawn = strokes.length;
  }

  #say(text, failed) {
    Object.assign(this.#parts.note, { textContent: text, title: text });
    this.#parts.note.classList.toggle("bad", failed);
  }

  showCursor() {
    this.#parts?.frame.showCursor();
  }

  showReadings() {
    if (!this.#drawn) return;
    const { view, signed } = this.#drawn;
    const read = readingsFor(view.parameters);
    const pinned = state.at !== null && read?.x === state.at;
    this.#parts.readout.show(read?.panels[this.key], { axisTitle: view.axisTitle, pinned, signed });
  }

  dispose() {
    this.#drawn = null;
    this.#parts?.frame.dispose();
  }
}

/** A stretch of NaN is one landmark: its start. */
const landmarks = (strokes) =>
  strokes.flatMap(({ curve }) => [
    ...(curve.spikes?.x ?? []),
    ...curve.line.x.filter((_, at) => curve.line.y[at] === null && curve.line.y[at - 1] !== null),
  ]);

function notes(strokes, chart, view, swapped) {
  const curves = strokes.map((stroke) => stroke.curve);
  const reduced = curves.filter((curve) => curve.count > curve.line.x.length).map((curve) => curve.count);
  const isCut = curves.some((curve) => curve.above.length + curve.below.length > 0);
  return [
    ...chart.problems.slice(0, 1),
    chart.differences && `difference from ${view.baseline}`,
    swapped && view.entries.length > 1 && "a colour is a param group, a dash a run",
    curves.some((curve) => curve.not_finite.length > 0) && "✕ NaN or inf",
    isCut && "values beyond the range",
    view.log &&
      curves.some((curve) => curve.line.y.some((y) => y !== null && y <= 0)) &&
      "values ≤ 0 are off the scale",
    reduced.length > 0 && `reduced from ${format.count(Math.max(...reduced))} points`,
  ]
    .filter(Boolean)
    .join(" · ");
}
