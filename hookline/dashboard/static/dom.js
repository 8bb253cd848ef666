// Builds elements. Strings always become text nodes: nothing in this page parses HTML.

export const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat().filter((child) => child !== false && child != null));
  return node;
}

export const el = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Like replaceChildren, but leaves a node that is already in place alone, so that it keeps focus. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

const shown = new WeakMap();

/** Rebuilds `parent` only if `data` has changed, so that a live page keeps selections and scrolling. */
export function showIfChanged(parent, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(parent) === key) return;
  shown.set(parent, key);
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.focus;
  parent.replaceChildren(...[build()].flat().filter(Boolean));
  if (focused) parent.querySelector(`[data-focus="${CSS.escape(focused)}"]`)?.focus();
}

/** Leaves a field alone while it is being typed in. */
export function setValue(input, value) {
  if (input !== document.activeElement) input.value = value;
}

/** `options` are [value, title]. */
export function showOptions(select, options, chosen) {
  showIfChanged(select, options, () => options.map(([value, title]) => el("option", { value }, title)));
  select.value = chosen;
}

/** A name that may go on in the next line after any of its separators. */
export const wrapped = (name) => name.split(/(?<=[_/]|\.(?!\d))/).flatMap((part) => [part, el("wbr")]);

/** A name that loses its middle where there is no room: names tend to differ at the end. */
export function squeezed(name, style = "") {
  const letters = [...name];
  const tail = letters.splice(-Math.min(7, letters.length >> 1) || letters.length);
  return el(
    "span",
    { class: `squeezed ${style}` },
    el("span", {}, letters.join("")),
    el("span", {}, tail.join("")),
  );
}

export const runName = (run) =>
  el(
    "span",
    { class: "run-name" },
    el("span", { class: "swatch", style: `--run: ${run.colour}` }),
    el("span", { class: "wrap" }, wrapped(run.label)),
  );

export const explanation = (title, text, example) => [
  el("h2", {}, title),
  el("p", {}, text),
  example && el("pre", { class: "card" }, example),
];

export const emptyState = (...parts) => el("div", { class: "empty" }, explanation(...parts));
