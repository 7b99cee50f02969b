// Numbers as people read them, and elements whose text is never parsed as markup.

const TIME_UNITS = [
  [1e9, "s", 3],
  [1e6, "ms", 3],
  [1e3, "us", 1],
];
const BYTE_UNITS = [
  [1e9, "GB"],
  [1e6, "MB"],
  [1e3, "kB"],
];

/** With a `resolution`, it has the digits that tell two such times apart. */
export function duration(ns, resolution) {
  const [scale, unit, digits] = TIME_UNITS.find(([least]) => Math.abs(ns) >= least) ?? [1, "ns", 0];
  const needed = resolution ? Math.max(0, Math.ceil(Math.log10(scale / resolution) - 1e-9)) : digits;
  return `${(ns / scale).toFixed(Math.min(needed, 9))} ${unit}`;
}

export function cellText(column, value) {
  if (value === null || value === false) return "";
  if (value === true) return "yes";
  if (typeof value !== "number") return Array.isArray(value) ? JSON.stringify(value) : value;
  if (column.endsWith("_ns")) return duration(value);
  if (column === "share" || column === "efficiency") return `${(100 * value).toFixed(1)}%`;
  if (column === "line" || column === "pid") return String(value);
  if (column !== "bytes") return value.toLocaleString("en-US", { maximumFractionDigits: 1 });
  const [scale, unit] = BYTE_UNITS.find(([least]) => Math.abs(value) >= least) ?? [1, "B"];
  return `${(value / scale).toFixed(scale > 1 ? 1 : 0)} ${unit}`;
}

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export async function unpack(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}
