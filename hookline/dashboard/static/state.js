// The view, which lives in the URL: a link shows what its sender saw, and Back undoes a change.

const text = (fallback) => ({ read: (values) => values[0] ?? fallback, write: (value) => [value] });
const oneOf = (...options) => ({
  ...text(),
  read: ([value]) => (options.includes(value) ? value : options[0]),
});
const list = { read: (values) => values, write: (value) => value };
const amount = (fallback, low, high) => ({
  ...text(),
  read: ([value]) => (value && Number(value) >= low && Number(value) <= high ? Number(value) : fallback),
});

const FIELDS = {
  tab: oneOf("charts", "runs", "config", "media", "snapshots"),
  // A run's place in the list is its colour, so a removed run leaves a hole. Null means the newest runs.
  runs: { read: ([value]) => value?.split(",") ?? null, write: (ids) => [ids.join(",")] },
  axis: oneOf("iteration", "epoch", "percent", "time"),
  zoom: {
    read([value]) {
      const ends = value?.split(",").map(Number) ?? [];
      return ends.length === 2 && ends.every(Number.isFinite) && ends[0] < ends[1] ? ends : null;
    },
    write: (ends) => [ends.join(",")],
  },
  smoothing: amount(2, 0, 10),
  log: list,
  filter: text(""),
  search: text(""),
  sort: text("-started"),
  column: list,
  config: oneOf("different", "all"),
  step: amount(null, 0, Infinity),
};

export const state = {};
const listeners = [];
export const onChange = (listener) => listeners.push(listener);

function readLocation() {
  const query = new URLSearchParams(location.search);
  for (const [name, field] of Object.entries(FIELDS)) state[name] = field.read(query.getAll(name));
}

function search() {
  const query = new URLSearchParams();
  for (const [name, field] of Object.entries(FIELDS)) {
    if (JSON.stringify(state[name]) === JSON.stringify(field.read([]))) continue;
    for (const value of field.write(state[name])) query.append(name, value);
  }
  return query.size ? `?${query}`.replaceAll("%2C", ",").replaceAll("%2F", "/") : "";
}

let lastChanged = "";

/** With `typing`, a burst of changes to one field is one entry in the history. */
export function update(changes, { typing = false, replace = false } = {}) {
  Object.assign(state, changes);
  const names = Object.keys(changes).join();
  if (search() !== location.search) {
    const inPlace = replace || (typing && names === lastChanged);
    history[inPlace ? "replaceState" : "pushState"](null, "", location.pathname + search());
  }
  lastChanged = names;
  for (const listener of listeners) listener(changes);
}

readLocation();
addEventListener("popstate", () => {
  readLocation();
  for (const listener of listeners) listener(state);
});
