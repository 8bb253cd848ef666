// The heat map of layers by steps. It is a panel of the stack, on the same axis and the same cursor.

import { coalesced, remembering } from "./api.js";
import { readingsFor } from "./cursor.js";
import { el, showOptions, wrapped } from "./dom.js";
import { MARGIN, frame } from "./figure.js";
import * as format from "./format.js";
import { Frame } from "./frame.js";
import { CONFIG } from "./plotly.js";
import { update } from "./state.js";
import { shownRange } from "./zoom.js";

export const LAYERS = ":layers";
const QUANTITIES = { grad: "gradient norm", weight: "weight norm", update: "update ratio" };
const [BLANK, NOT_FINITE] = [0, 255];
// A layer at its early level is clear, so that the card shows through in either theme.
const [LOW, HIGH, BROKEN] = [
  [59, 130, 246],
  [240, 90, 30],
  [160, 100, 210],
];

function colour(cell) {
  if (cell === BLANK) return [0, 0, 0, 0];
  if (cell === NOT_FINITE) return [...BROKEN, 255];
  // Norms fall in any healthy run, so the low side is the paler.
  return cell < 127.5 ? [...LOW, 127.5 - cell] : [...HIGH, 2 * (cell - 127.5)];
}
const COLOURS = Array.from({ length: 256 }, (_, cell) => colour(cell));

function paint(canvas, { cells, rows }) {
  const bytes = atob(cells);
  Object.assign(canvas, { width: bytes.length / rows, height: rows });
  const image = new ImageData(canvas.width, rows);
  for (let at = 0; at < bytes.length; at++) image.data.set(COLOURS[bytes.charCodeAt(at)], 4 * at);
  canvas.getContext("2d").putImageData(image, 0, 0);
}

const key = (decades) => [
  el("span", {}, `÷${10 ** decades}`),
  el("span", { class: "ramp", style: `--low: rgba(${LOW}, 0.5); --high: rgb(${HIGH})` }),
  el("span", {}, `×${10 ** decades} of each layer's early level`),
  el("span", { class: "swatch", style: `--run: rgb(${BROKEN})` }),
  el("span", {}, "NaN or inf"),
];

const item = ({ name, value, ratio }, { exact, step }, isPointed) =>
  el(
    "li",
    { class: isPointed && "pointed", title: `${name}: ${format.exact(value)} at step ${format.count(step)}` },
    el("span", { class: "wrap" }, wrapped(name)),
    el("span", { class: `value number ${exact ? "" : "aside"}` }, format.number(value, 3) || "–"),
    ratio !== null && el("span", { class: "spread number" }, `×${format.number(ratio, 2)}`),
  );

export class LayerPanel {
  key = LAYERS;
  stacked = true;
  #getPicture = remembering("layers");
  #frame = new Frame(LAYERS, "layers");
  #canvas = el("canvas");
  #note = el("span", { class: "note" });
  #readout = el("ul", { class: "readout" });
  #run = el("select", {
    "aria-label": "Layers of",
    onchange: ({ target }) => update({ layers: target.value }),
  });
  #quantity = el("select", {
    "aria-label": "Norm",
    onchange: ({ target }) => update({ norm: target.value }),
  });
  #drawn = null;

  constructor() {
    this.#frame.node.prepend(this.#canvas);
    const header = el("header", {}, el("h3", {}, "Layers"), this.#note, this.#run, this.#quantity);
    this.node = el(
      "div",
      { class: "panel layers", "data-panel": LAYERS },
      header,
      this.#frame.node,
      this.#readout,
    );
  }

  refresh = coalesced(async () => {
    const { width, height } = this.#frame.node.getBoundingClientRect();
    const view = { ...this.wanted, stacked: true, width, height };
    if (!width || (!this.#frame.isDragged && JSON.stringify(view) === JSON.stringify(this.#drawn))) return;
    this.#frame.isDragged = false;
    try {
      await this.#draw(view);
    } catch (error) {
      this.#note.replaceChildren(el("span", { class: "bad clip" }, error.message));
    }
  });

  async #draw(view) {
    const { parameters, watched, labels, zoom, whole, logx, width, height } = view;
    const [from, to] = shownRange(zoom, whole, logx);
    const inner = width - MARGIN.l - MARGIN.r;
    const picture = await this.#getPicture({
      ...parameters,
      from,
      to,
      logx: logx || null,
      buckets: inner >> 1,
    });
    const count = Math.max(picture.layers, 1);
    const ends = {
      tickvals: [0.5 + 0.08 * count, 0.5 + 0.92 * count],
      ticktext: ["first", "last"],
      ticklabelstandoff: 4,
      showgrid: false,
    };
    const yaxis = { ...ends, range: [count + 0.5, 0.5], fixedrange: true, zeroline: false };
    const layout = { ...frame(view), yaxis };
    layout.xaxis.showgrid = false;
    await this.#frame.draw({ data: [{ x: [], y: [] }], layout, config: CONFIG }, view, view.alerts);
    const bottom = layout.margin.b;
    this.#canvas.style.cssText = `left: ${MARGIN.l}px; top: ${MARGIN.t}px; width: ${inner}px; height: ${height - MARGIN.t - bottom}px`;
    paint(this.#canvas, picture);
    this.#note.replaceChildren(...key(picture.decades));
    const runs = watched.map(({ run }) => [run, labels[run].short]);
    const { quantities } = watched.find(({ run }) => run === parameters.layers);
    showOptions(this.#run, runs, parameters.layers);
    showOptions(
      this.#quantity,
      quantities.map((name) => [name, QUANTITIES[name]]),
      parameters.norm,
    );
    this.#run.hidden = Object.keys(labels).length < 2;
    this.#drawn = view;
    this.showReadings();
    this.node.dataset.drawn = picture.layers;
  }

  showCursor() {
    this.#frame.showCursor();
  }

  showReadings() {
    const read = this.#drawn && readingsFor(this.#drawn.parameters)?.layers;
    const others = read?.highest.filter((layer) => layer.name !== read.pointed?.name) ?? [];
    const pointed = read?.pointed ? [item(read.pointed, read, true)] : [];
    this.#readout.replaceChildren(...pointed, ...others.map((layer) => item(layer, read, false)));
  }

  dispose() {
    this.#drawn = null;
    this.#frame.dispose();
  }
}
