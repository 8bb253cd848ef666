// The Media tab: images, text and histograms at one step, a run beside a run.

import { address, get } from "./api.js";
import { arrange, byId, el, emptyState, runName, showIfChanged, svg } from "./dom.js";
import * as format from "./format.js";
import { state, update } from "./state.js";

const slider = byId("media-step");
const nothing = emptyState(
  "No images, text or histograms",
  "The chosen runs logged none.",
  'run.log_image("sample", image, step=step)\nrun.log_text("answer", text, step=step)',
);
let steps = [];
let galleries = new Map();

// At the right end the slider follows a live run.
slider.addEventListener("input", () =>
  update({ step: slider.value === slider.max ? null : steps[slider.value] }, { typing: true }),
);

function image(item, tag) {
  const src = address("item", item);
  const onload = ({ target }) => target.classList.toggle("tiny", target.naturalHeight < 120);
  const onerror = ({ target }) =>
    target.parentNode.replaceWith(el("p", { class: "bad" }, "The image's file is missing or damaged."));
  return el(
    "a",
    { href: src, target: "_blank" },
    el("img", { src, alt: tag, loading: "lazy", onload, onerror }),
  );
}

function text(item) {
  const node = el("pre", { tabindex: 0 });
  get("item", item).then(
    (content) => node.append(content),
    (error) => node.append(el("span", { class: "bad" }, error.message)),
  );
  return node;
}

function histogram(item, tag, colour) {
  const node = el("div", { class: "histogram" });
  const draw = ({ edges, counts }) => {
    const highest = counts.reduce((a, b) => Math.max(a, b), 1);
    const bars = counts.map((count, bin) => {
      const range = `${format.number(edges[bin])} to ${format.number(edges[bin + 1])}`;
      const height = count && Math.max(count / highest, 0.01); // an outlier stays visible
      const box = { x: bin, y: 1 - height, width: 0.9, height };
      return svg("rect", box, svg("title", {}, `${range}: ${format.count(count)}`));
    });
    const frame = { viewBox: `0 0 ${counts.length} 1`, preserveAspectRatio: "none", fill: colour };
    const ends = [edges[0], edges.at(-1)].map((edge) => el("span", {}, format.number(edge)));
    node.append(
      svg("svg", { ...frame, role: "img", "aria-label": `Histogram of ${tag}` }, bars),
      el("div", { class: "muted number" }, ends),
    );
  };
  get("item", item).then(draw, (error) => node.append(el("span", { class: "bad" }, error.message)));
  return node;
}

function card({ run, tag, kind, step, seq }) {
  const logged = seq !== undefined;
  const when = el("span", { class: "muted number" }, logged ? `step ${format.count(step)}` : "none yet");
  const content = logged && { image, text, histogram }[kind]({ run: run.id, seq }, tag, run.colour);
  return el("figure", { class: "card" }, el("figcaption", {}, runName(run), when), content);
}

export async function showMedia(runs) {
  const byRun = await get("media", { run: runs.map((run) => run.id) });
  const series = runs.flatMap(({ id, label, colour }) =>
    byRun[id].map((one) => ({ ...one, run: { id, label, colour } })),
  );
  steps = [...new Set(series.flatMap((one) => one.steps))].sort((a, b) => a - b);
  const index = Math.max(
    steps.findLastIndex((step) => step <= (state.step ?? Infinity)),
    0,
  );
  Object.assign(slider, { max: Math.max(steps.length - 1, 0), value: index });
  slider.setAttribute("aria-valuetext", steps[index] ?? "");
  byId("media-bar").hidden = steps.length === 0;
  byId("media-step-value").textContent = format.count(steps[index] ?? 0);

  const tags = [...new Set(series.map((one) => one.tag))].sort();
  galleries = new Map(tags.map((tag) => [tag, galleries.get(tag) ?? el("div")]));
  for (const [tag, gallery] of galleries) {
    const items = series
      .filter((one) => one.tag === tag)
      .map((one) => {
        const at = one.steps.findLastIndex((step) => step <= steps[index]);
        return { run: one.run, tag, kind: one.kind, step: one.steps[at], seq: one.seqs[at] };
      });
    showIfChanged(gallery, items, () => [
      el("h2", {}, tag),
      el("div", { class: "gallery" }, items.map(card)),
    ]);
  }
  arrange(byId("media-list"), tags.length ? [...galleries.values()] : [nothing]);
}
