// Numbers, sizes and dates as people read and type them.

const [USUAL_DIGITS, MOST_DIGITS] = [4, 7];
const SUFFIXES = { "": 1, k: 1e3, m: 1e6, b: 1e9, g: 1e9, t: 1e12 };
const NOT_FINITE = { NaN: "NaN", Infinity: "inf", "-Infinity": "-inf" };

const grouped = (value) => String(value).replace(/(?<!\.\d*)\B(?=(\d{3})+\b)/g, ",");
export const count = (value) => grouped(Number(value.toFixed(2)));
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const natural = new Intl.Collator("en", { numeric: true, sensitivity: "base" }).compare;

/** 2e-7 is never shown as 0. The server spells NaN and the infinities as strings. */
export function number(value, digits = USUAL_DIGITS) {
  if (value == null) return "";
  if (!Number.isFinite(value)) return NOT_FINITE[value];
  const size = Math.abs(value);
  if (size === 0 || (size >= 1e-3 && size < 10 ** Math.max(digits, 5)))
    return String(Number(value.toPrecision(size < 1e4 ? digits : Math.max(digits, 5))));
  const [mantissa, exponent] = value.toExponential(digits - 1).split("e");
  return `${Number(mantissa)}e${Number(exponent)}`;
}

/** Every digit, as the journal has it. */
export const exact = (value) => (Number.isFinite(value) ? String(value) : number(value));

/** Formats any of `values`, each with the digits that tell it from its neighbours. */
export function distinctly(values) {
  const sorted = Float64Array.from(new Set(values.filter(Number.isFinite))).sort();
  const digits = new Map();
  for (let at = 1; at < sorted.length; at++) {
    const [low, high] = [sorted[at - 1], sorted[at]];
    let needed = USUAL_DIGITS;
    while (needed <= MOST_DIGITS && low.toPrecision(needed) === high.toPrecision(needed)) needed++;
    // A gap that fine is float32's rounding, and the two are a tie.
    if (needed > MOST_DIGITS || high - low < 3e-7 * Math.abs(high)) needed = USUAL_DIGITS;
    digits.set(low, Math.max(digits.get(low) ?? 0, needed)).set(high, needed);
  }
  return (value) => number(value, digits.get(value));
}

/** Reads 12,000, 1 200, 0,5, 1e-3 and 2.5k. Null for an empty text, and NaN for anything else. */
export function parse(text) {
  let typed = text.toLowerCase().replace(/[\s_]/g, "").replace("−", "-");
  if (typed === "") return null;
  typed = /^-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$/.test(typed)
    ? typed.replaceAll(",", "")
    : typed.replace(",", ".");
  const [, digits, suffix] = typed.match(/^(.*?)([kmbgt]?)$/);
  const value = digits === "" ? NaN : Number((Number(digits) * SUFFIXES[suffix]).toPrecision(16));
  return Number.isFinite(value) ? value : NaN;
}

export function date(seconds) {
  const at = new Date(seconds * 1000);
  const parts = [at.getMonth() + 1, at.getDate(), at.getHours(), at.getMinutes()];
  const [month, day, hour, minute] = parts.map((part) => String(part).padStart(2, "0"));
  return `${at.getFullYear()}-${month}-${day} ${hour}:${minute}`;
}

export function duration(seconds) {
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
}

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** A place on the horizontal axis. Whole numbers keep every digit. */
export function coordinate(x) {
  if (Math.abs(x) >= 1e15) return number(x, 7);
  return grouped(Number.isInteger(x) ? x : Number(x.toPrecision(7)));
}
