// Talks to the server. Paths are relative, so the page works behind a proxy's prefix.

export function address(route, parameters = {}) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(parameters)) {
    for (const item of [value].flat()) if (item != null) query.append(name, item);
  }
  return `api/${route}?${query}`;
}

export async function get(route, parameters) {
  let response;
  try {
    response = await fetch(address(route, parameters));
  } catch {
    throw new Error("The server does not answer. Is `hookline ui` still running? Trying again…");
  }
  if (response.ok) return response.json();
  const isJson = response.headers.get("content-type") === "application/json";
  throw new Error(isJson ? (await response.json()).error : `The server answered ${response.status}.`);
}

/** Runs `task` one at a time. Calls that come meanwhile share one more run, which sees the newest state. */
export function coalesced(task) {
  let running = Promise.resolve();
  let waiting = null;
  const next = () => {
    waiting = null;
    return task();
  };
  return () => (waiting ??= running = running.then(next, next));
}
