// What every panel shares: the cursor's position, the zoom and the run that is pointed at.

import { state, update } from "./state.js";

export const cursor = { x: null };
const listeners = [];
export const onCursor = (listener) => listeners.push(listener);

export function moveCursor(x) {
  cursor.x = x;
  for (const listener of listeners) listener();
}

/** Fades every other run. plotly gives each trace a class that is made of its uid. */
export function highlight(slot) {
  for (const trace of document.querySelectorAll(".plot .trace")) {
    const own = trace.getAttribute("class").includes(`tracerun${slot}x`);
    trace.classList.toggle("dimmed", slot !== undefined && !own);
  }
}

/** Keeps the zoom within the runs, and rounds it so that the URL stays short. */
export function zoomTo(low, high, end) {
  const width = high - low;
  if (!(width > end * 1e-9)) return;
  if (width >= end) return update({ zoom: null });
  const start = Math.min(Math.max(low, 0), end - width);
  const decimals = Math.min(Math.max(3 - Math.floor(Math.log10(width)), 0), 20);
  update({ zoom: [start, start + width].map((x) => Number(x.toFixed(decimals))) });
}

/** The index of the point of rising `xs` that is nearest to `x`. */
export function nearest(xs, x) {
  let [low, high] = [0, xs.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (xs[middle] <= x) low = middle;
    else high = middle;
  }
  return x - xs[low] <= xs[high] - x ? low : high;
}

/** Everything that the pointer can do to a panel, by keyboard. `xs` are the positions of its points. */
export function steer(event, xs, end) {
  const [low, high] = state.zoom ?? [0, end];
  const at = cursor.x ?? (low + high) / 2;
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const scale = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (direction && event.shiftKey) {
    const shift = (direction * (high - low)) / 4;
    zoomTo(low + shift, high + shift, end);
  } else if (direction) {
    const inView = xs.filter((x) => x >= low && x <= high);
    const stride = cursor.x === null ? 0 : Math.ceil(inView.length / 100);
    const index = Math.min(Math.max(nearest(inView, at) + direction * stride, 0), inView.length - 1);
    moveCursor(inView[index] ?? null);
  } else if (scale) zoomTo(at - (at - low) * scale, at + (high - at) * scale, end);
  else if (event.key === "0" || event.key === "Escape") update({ zoom: null });
  else return;
  event.preventDefault();
}
