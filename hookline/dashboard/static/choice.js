// Which runs are compared, and in what colour.

import { follow, isFollowing, state, update } from "./state.js";

const [USUAL_RUNS, USUAL_GROUPS] = [6, 20];

export const mostRuns = (listing) => (state.group.length ? listing.maxGrouped : listing.maxChosen);

/** Each new run takes the first free place, so that the others keep their colours. */
function placed(slots, ids, limit) {
  const runs = [...slots];
  for (const id of ids) {
    if (runs.includes(id) || runs.filter(Boolean).length >= limit) continue;
    runs[runs.includes("") ? runs.indexOf("") : runs.length] = id;
  }
  while (runs.at(-1) === "") runs.pop();
  return runs;
}

const keeping = (wanted) => (state.runs ?? []).map((id) => (wanted(id) ? id : ""));

/** A group is taken whole: the newest runs alone may hold only some of its seeds. */
function newest(listing) {
  if (!listing.groups) return listing.runs.slice(0, USUAL_RUNS);
  const groups = [...new Set(listing.runs.map((run) => run.group))].slice(0, USUAL_GROUPS);
  return listing.runs.filter((run) => groups.includes(run.group));
}

export function followNewest(listing) {
  if (!isFollowing() || listing.runs.length === 0) return;
  const ids = newest(listing).map((run) => run.id);
  const slots = keeping((id) => ids.includes(id));
  follow(placed(slots.length > 2 * ids.length ? [] : slots, ids.reverse(), mostRuns(listing)));
}

/** The runs of a group share a slot, and so a colour. */
export function chosenRuns(listing) {
  const known = new Map(listing.runs.map((run) => [run.id, run]));
  const ids = state.runs ?? [];
  const runs = ids
    .map((id, slot) => ({ ...known.get(id), slot }))
    .filter((run) => run.id && ids.indexOf(run.id) === run.slot)
    .slice(0, mostRuns(listing));
  const groups = (listing.groups ?? []).map((group) => group.label);
  const shown = [...new Set(runs.map((run) => run.group))].sort(
    (a, b) => groups.indexOf(a) - groups.indexOf(b),
  );
  return runs.map((run) => {
    const slot = run.group === null ? run.slot : shown.indexOf(run.group);
    return { ...run, slot, colour: listing.palette[slot % listing.palette.length] };
  });
}

export function missingRuns(listing) {
  const known = new Set(listing.runs.map((run) => run.id));
  return (state.runs ?? []).filter((id) => id && !known.has(id));
}

export function choose(listing, ids, chosen) {
  const dropped = new Set([...missingRuns(listing), ...(chosen ? [] : ids)]);
  const slots = keeping((id) => !dropped.has(id));
  update({ runs: placed(slots, chosen ? ids : [], mostRuns(listing)) });
}

export const chooseOnly = (listing, ids) => update({ runs: placed([], ids, mostRuns(listing)) });

/** What every request for a chart says about the runs. */
export const comparison = (runs) => ({
  run: runs.map((run) => run.id),
  axis: state.axis,
  group: state.group,
  band: state.band,
  baseline: state.baseline || null,
});
