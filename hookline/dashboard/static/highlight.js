// Singles out a run, a group or one curve, and fades the others.

/** plotly makes a class of each trace's uid, which is how a trace is found again. */
export const traceId = (slot, part, number) => `s${slot}p${part}n${number}`;

export function highlight(slot, part) {
  const own = `traces${slot}p${part === undefined ? "" : `${part}n`}`;
  for (const trace of document.querySelectorAll("#charts .plot .trace")) {
    trace.classList.toggle("dimmed", slot !== undefined && !trace.getAttribute("class").includes(own));
  }
}
