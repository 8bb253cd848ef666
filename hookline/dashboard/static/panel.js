// One chart with its readout. It fetches and draws only while it is in sight.

import { coalesced, get } from "./api.js";
import { cursor, moveCursor, nearest, steer, zoomTo } from "./cursor.js";
import { el } from "./dom.js";
import { DASHES, MARGIN, figure } from "./figure.js";
import * as format from "./format.js";
import { plotly } from "./plotly.js";
import { Readout } from "./readout.js";
import { state, update } from "./state.js";

export class Panel {
  #plot = el("div", { class: "plot" });
  #cursor = el("div", { class: "cursor", hidden: true });
  #note = el("span", { class: "note clip" });
  #readout = new Readout();
  #frame;
  #log;
  #wanted;
  #drawn = null;
  #fetched = {};
  #xs = [];

  constructor({ key, title, stacked, schedule }) {
    Object.assign(this, { key, stacked, schedule });
    const toggleLog = () =>
      update({ log: this.#isLog ? state.log.filter((other) => other !== key) : [...state.log, key] });
    this.#log = el(
      "button",
      { class: "log", "aria-label": `Log scale for ${title}`, onclick: toggleLog },
      "log",
    );
    this.#frame = el(
      "div",
      {
        class: "frame",
        tabindex: 0,
        role: "application",
        "aria-label": `Chart of ${title}`,
        "aria-describedby": "keys",
        onpointermove: (event) => this.#point(event),
        onpointerleave: () => moveCursor(null),
        onblur: () => moveCursor(null),
        onkeydown: (event) => this.#drawn && steer(event, this.#xs, this.#drawn.overview.end),
      },
      this.#plot,
      this.#cursor,
    );
    const header = el("header", {}, el("h3", { class: "clip", title }, title), this.#note, this.#log);
    this.node = el(
      "div",
      { class: stacked ? "panel" : "panel card", "data-panel": key },
      header,
      this.#frame,
      this.#readout.node,
    );
  }

  get #isLog() {
    return state.log.includes(this.key);
  }

  show(wanted) {
    this.#wanted = wanted;
    this.#log.setAttribute("aria-pressed", this.#isLog);
    return this.refresh();
  }

  refresh = coalesced(async () => {
    const { top, bottom, width, height } = this.#frame.getBoundingClientRect();
    if (!width || top > innerHeight || bottom < 0) return;
    const view = { ...this.#wanted, stacked: this.stacked, log: this.#isLog, width, height };
    if (JSON.stringify(view) === JSON.stringify(this.#drawn)) return this.showCursor();
    try {
      await this.#draw(view, await this.#fetch(view));
    } catch (error) {
      this.#say(error.message, true);
    }
  });

  async #fetch({ runs, axis, zoom, smoothing, width }) {
    const parameters = {
      run: runs.map((run) => run.id),
      panel: this.key,
      axis,
      from: zoom?.[0],
      to: zoom?.[1],
      smoothing: this.schedule ? 0 : smoothing,
      buckets: Math.round(width / (runs.length > 8 ? 3 : 1.5)),
    };
    const key = JSON.stringify([parameters, runs.map((run) => run.revision)]);
    if (this.#fetched.key !== key) this.#fetched = { key, curves: await get("curves", parameters) };
    return this.#fetched.curves;
  }

  async #draw(view, { runs, dashes }) {
    const strokes = view.runs.flatMap((run) =>
      (runs[run.id] ?? []).map((curve) => ({
        run,
        curve,
        pattern: DASHES[dashes[curve.group] % DASHES.length],
      })),
    );
    const library = await plotly();
    await new Promise((resume) => setTimeout(resume)); // lets the browser paint between two panels
    if (!this.node.isConnected) return;
    const isNew = !this.#plot.data;
    await library.react(this.#plot, figure(strokes, view));
    if (isNew) this.#listenToPlot();
    this.#drawn = view;
    const xs = strokes.flatMap(({ curve }) => [...curve.line.x, ...(curve.planned?.x ?? [])]);
    this.#xs = Float64Array.from(new Set(xs)).sort();
    this.#readout.setStrokes(strokes);
    this.#say(notes(strokes, view.log), false);
    this.showCursor();
    this.node.dataset.drawn = strokes.length;
  }

  #listenToPlot() {
    this.#plot.on("plotly_doubleclick", () => update({ zoom: null }));
    this.#plot.on("plotly_relayout", (change) => {
      if (!("xaxis.range[0]" in change)) return;
      const { end } = this.#drawn.overview;
      this.#drawn = { ...this.#drawn, zoom: "dragged" };
      zoomTo(change["xaxis.range[0]"], change["xaxis.range[1]"], end);
    });
  }

  #say(text, failed) {
    Object.assign(this.#note, { textContent: text, title: text });
    this.#note.classList.toggle("bad", failed);
  }

  get #scale() {
    const { layout } = this.#plot;
    const [low, high] = layout.xaxis.range;
    return { low, high, pixel: (high - low) / (layout.width - MARGIN.l - MARGIN.r) };
  }

  /** The cursor snaps to this panel's nearest point, if one is close. */
  #point(event) {
    if (!this.#drawn) return;
    const { low, high, pixel } = this.#scale;
    const x = low + (event.clientX - this.#frame.getBoundingClientRect().left - MARGIN.l) * pixel;
    const point = this.#xs[nearest(this.#xs, x)];
    moveCursor(x < low || x > high ? null : Math.abs(point - x) < 25 * pixel ? point : x);
  }

  showCursor() {
    if (!this.#drawn) return;
    const scale = this.#scale;
    this.#cursor.hidden = cursor.x === null || cursor.x < scale.low || cursor.x > scale.high;
    this.#cursor.style.left = `${MARGIN.l + (cursor.x - scale.low) / scale.pixel}px`;
    this.#cursor.style.bottom = `${this.#plot.layout.margin.b}px`;
    this.#readout.show(cursor.x, scale, this.#drawn.axis);
  }

  dispose() {
    this.#drawn = null;
    if (this.#plot.data) window.Plotly.purge(this.#plot);
  }
}

function notes(strokes, log) {
  const curves = strokes.map((stroke) => stroke.curve);
  const reduced = curves.filter((curve) => curve.count > curve.line.x.length).map((curve) => curve.count);
  return [
    curves.some((curve) => curve.not_finite.length > 0) && "✕ NaN or Inf",
    log &&
      curves.some((curve) => curve.line.y.some((y) => y !== null && y <= 0)) &&
      "values ≤ 0 are off the scale",
    reduced.length > 0 && `reduced from ${format.count(Math.max(...reduced))} points`,
  ]
    .filter(Boolean)
    .join(" · ");
}
