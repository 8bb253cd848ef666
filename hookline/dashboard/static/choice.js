// Which runs are compared, and in what colour.

import { state, update } from "./state.js";

const USUAL_COUNT = 6;

const slots = (listing) =>
  state.runs ??
  listing.runs
    .slice(0, USUAL_COUNT)
    .map((run) => run.id)
    .reverse();

export function chosenRuns(listing) {
  const known = new Map(listing.runs.map((run) => [run.id, run]));
  const ids = slots(listing);
  return ids
    .map((id, slot) => ({ ...known.get(id), slot, colour: listing.palette[slot % listing.palette.length] }))
    .filter((run) => run.id && ids.indexOf(run.id) === run.slot)
    .slice(0, listing.maxChosen);
}

export const missingRuns = (listing) =>
  (state.runs ?? []).filter((id) => id && !listing.runs.some((run) => run.id === id));

export function choose(listing, ids, chosen) {
  const dropped = new Set([...missingRuns(listing), ...(chosen ? [] : ids)]);
  const runs = slots(listing).map((id) => (dropped.has(id) ? "" : id));
  for (const id of chosen ? ids : []) {
    if (runs.includes(id) || runs.filter(Boolean).length >= listing.maxChosen) continue;
    runs[runs.includes("") ? runs.indexOf("") : runs.length] = id;
  }
  while (runs.at(-1) === "") runs.pop();
  update({ runs });
}

/** A zoom means little without its runs, so from then on the link names them. */
export function pinChoice(listing) {
  if (state.runs === null && state.zoom) update({ runs: slots(listing) }, { replace: true });
}
