// Decides how each curve of a panel looks, and what the readout calls it.

import { state } from "./state.js";

export const DASHES = ["", "6 3", "2 3", "8 3 2 3", "12 4"];
const APART = "1 2";

export const paramGroups = (chart) =>
  Object.keys(chart.short).sort((a, b) => chart.dashes[a] - chart.dashes[b]);

/**
 * A colour is a run and a dash is a param group. With more param groups than dashes they swap.
 * `number` is the curve's place in the server's readings.
 */
export function strokesOf(chart, { entries, labels }) {
  const parts = paramGroups(chart);
  const only = parts.includes(state.part) ? state.part : null;
  const drawn = entries.filter((entry) => chart.runs[entry.key]?.length);
  const swapped = only === null && Object.keys(chart.shades).length > 0;
  const strokes = drawn.flatMap((entry, place) =>
    chart.runs[entry.key].map((curve, number) => {
      const dash = only === null ? chart.dashes[curve.group] : 0;
      const isAlone = (drawn.length === 1 || swapped) && curve.group && !curve.run;
      return {
        entry,
        curve,
        number,
        heading: swapped && drawn.length > 1 && number === 0 && entry.short,
        colour: swapped && curve.group ? chart.shades[curve.group] : entry.colour,
        pattern: curve.run ? APART : DASHES[(swapped ? place : dash) % DASHES.length],
        title: [curve.run ? labels[curve.run].label : entry.label, curve.group].join(" ").trim(),
        name: isAlone ? "" : curve.run ? labels[curve.run].short : entry.short,
        part: isAlone ? curve.group : curve.group && chart.short[curve.group],
      };
    }),
  );
  return {
    swapped,
    strokes: strokes.filter(({ curve }) => only === null || [only, ""].includes(curve.group)),
  };
}
