// Numbers, sizes and dates as people read them.

export const count = (value) => String(Number(value.toFixed(2))).replace(/\B(?=(\d{3})+\b)/g, ",");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** 2e-7 is never shown as 0. The server spells NaN and Infinity as strings, or as null in a curve. */
export function number(value, digits = 4) {
  if (value === undefined) return "";
  if (typeof value !== "number") return value ?? "NaN";
  const size = Math.abs(value);
  if (size === 0 || (size >= 1e-3 && size < 1e5))
    return String(Number(value.toPrecision(size < 1e4 ? digits : 5)));
  const [mantissa, exponent] = value.toExponential(digits - 1).split("e");
  return `${Number(mantissa)}e${Number(exponent)}`;
}

export function date(seconds) {
  const at = new Date(seconds * 1000);
  const parts = [at.getMonth() + 1, at.getDate(), at.getHours(), at.getMinutes()];
  const [month, day, hour, minute] = parts.map((part) => String(part).padStart(2, "0"));
  return `${at.getFullYear()}-${month}-${day} ${hour}:${minute}`;
}

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function position(x, axis) {
  if (axis === "iteration") return `iteration ${count(Math.round(x))}`;
  if (axis === "epoch") return `epoch ${count(x)}`;
  if (axis === "percent") return `${count(x)}% of the run`;
  if (x < 1) return `after ${count(x * 60)} s`;
  const seconds = Math.round(x * 60);
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  return hours ? `after ${hours} h ${minutes} min` : `after ${minutes} min ${seconds % 60} s`;
}
