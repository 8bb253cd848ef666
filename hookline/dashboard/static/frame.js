// The part of a panel that holds a chart on the shared axis: its cursor line, and what pointer and keys do to it.

import { cursor, hover, pin, step, unpin } from "./cursor.js";
import { el } from "./dom.js";
import { MARGIN } from "./figure.js";
import { plotly } from "./plotly.js";
import { state, update } from "./state.js";
import { even, pan, scale, uneven, zoomTo } from "./zoom.js";

const PULL_PIXELS = { landmark: 8, point: 25 };
const DOUBLE_CLICK_MILLISECONDS = 300;

export class Frame {
  #plot = el("div", { class: "plot" });
  #line = el("div", { class: "cursor", hidden: true });
  #key;
  #view = null;
  #landmarks = [];
  #click;
  #pressed = -Infinity;
  isDragged = false;

  constructor(key, title) {
    this.#key = key;
    this.node = el(
      "div",
      {
        class: "frame",
        tabindex: 0,
        role: "application",
        "aria-label": `Chart of ${title}`,
        "aria-describedby": "keys",
        onpointermove: (event) => this.#view && hover(this.#place(event)),
        onpointerdown: (event) => this.#view && this.#press(event),
        onpointerleave: () => hover(null),
        onkeydown: (event) => this.#view && this.#steer(event),
      },
      this.#plot,
      this.#line,
    );
  }

  /** The cursor is drawn to `landmarks`, such as spikes, which would be too narrow to hit. */
  async draw(figure, view, landmarks = []) {
    const library = await plotly();
    await new Promise((resume) => setTimeout(resume)); // lets the browser paint between two panels
    if (!this.node.isConnected) return;
    const isNew = !this.#plot.data;
    await library.react(this.#plot, figure);
    if (isNew) this.#listen();
    [this.#view, this.#landmarks] = [view, landmarks];
    this.showCursor();
  }

  #listen() {
    this.#plot.on("plotly_doubleclick", () => {
      clearTimeout(this.#click);
      update({ zoom: null });
    });
    this.#plot.on("plotly_relayout", (change) => {
      if (!("xaxis.range[0]" in change)) return;
      this.isDragged = true; // so it must be drawn again, even if the zoom comes out as it was
      zoomTo(change["xaxis.range[0]"], change["xaxis.range[1]"], this.#view.whole);
    });
  }

  /** In even units. */
  get #ruler() {
    const { layout } = this.#plot;
    const [low, high] = layout.xaxis.range;
    return { low, high, pixel: (high - low) / (layout.width - MARGIN.l - MARGIN.r) };
  }

  #place({ clientX, clientY }) {
    const [{ low, high, pixel }, { logx }] = [this.#ruler, this.#view];
    const { left, top, height } = this.node.getBoundingClientRect();
    const x = low + (clientX - left - MARGIN.l) * pixel;
    const depth = (clientY - top - MARGIN.t) / (height - MARGIN.t - this.#plot.layout.margin.b);
    const where = { over: this.#key, depth };
    if (x < low || x > high) return null;
    const distance = (landmark) => Math.abs(even(landmark, logx) - x) / pixel;
    const near = this.#landmarks.filter((landmark) => distance(landmark) < PULL_PIXELS.landmark);
    if (near.length) return { ...where, at: near.sort((a, b) => distance(a) - distance(b))[0] };
    const at = uneven(x, logx);
    return { ...where, at, lead: this.#key, reach: uneven(x + PULL_PIXELS.point * pixel, logx) - at };
  }

  /** A press that is no drag, and no half of a double click, pins the cursor. */
  #press(down) {
    const place = down.button === 0 && this.#place(down);
    const isSecond = performance.now() - this.#pressed < DOUBLE_CLICK_MILLISECONDS;
    this.#pressed = performance.now();
    clearTimeout(this.#click);
    const release = (up) => {
      if (place && !isSecond && Math.abs(up.clientX - down.clientX) < 4)
        this.#click = setTimeout(() => pin(place), DOUBLE_CLICK_MILLISECONDS);
    };
    this.node.focus({ preventScroll: true });
    addEventListener("pointerup", release, { once: true });
  }

  #steer(event) {
    const { whole } = this.#view;
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const leap = { PageUp: -100, PageDown: 100 }[event.key];
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    const { low, high } = this.#ruler;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (direction && event.shiftKey) pan(direction / 4, whole);
    else if (direction || leap) step(this.#key, direction ?? leap, uneven((low + high) / 2));
    else if (factor) scale(factor, cursor.x, whole);
    else if (event.key === "Escape" && state.at !== null) unpin();
    else if (event.key === "0" || event.key === "Escape") update({ zoom: null });
    else return;
    event.preventDefault();
  }

  showCursor() {
    if (!this.#view) return;
    const { low, high, pixel } = this.#ruler;
    const x = cursor.x === null ? NaN : even(cursor.x, this.#view.logx);
    this.#line.hidden = !(low <= x && x <= high);
    this.#line.classList.toggle("pinned", cursor.x === state.at);
    this.#line.style.transform = `translateX(${MARGIN.l + (x - low) / pixel}px)`;
    this.#line.style.bottom = `${this.#plot.layout.margin.b}px`;
  }

  dispose() {
    this.#view = null;
    if (this.#plot.data) window.Plotly.purge(this.#plot);
  }
}
