// Makes elements. A string only ever becomes a text node, so nothing in a run is read as markup.

export const byId = (id) => document.getElementById(id);

/** An HTML element with these properties. Children that are false, null or "" are left out. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

/** An SVG element with these attributes. */
export function shape(tag, attributes = {}, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (text, onclick) => element("button", { type: "button", onclick }, text);

/** The number in an input, or `fallback` if it has none. */
export const numberIn = (input, fallback) =>
  Number.isFinite(input.valueAsNumber) ? input.valueAsNumber : fallback;

/** A number as people read it, like `number` in view/text.py. */
export function format(value, digits = 3) {
  if (value == null) return "-";
  const size = Math.abs(value);
  if (size >= 1e9 || (size && size < 1e-4))
    return Number(value.toPrecision(digits)).toExponential();
  if (size >= 999.5) return Math.round(value).toLocaleString("en-US");
  return String(Number(value.toPrecision(digits)));
}

export const counted = (count, noun) => `${format(count)} ${noun}${count === 1 ? "" : "s"}`;
