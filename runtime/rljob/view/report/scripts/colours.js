// Colours for curves and runs.

import { element } from "./dom.js";

const CHOSEN = 8; // --colour-0 and the rest in style.css

/** The colour of one of `count` things. No two are the same, however many there are. */
export function colour(index, count) {
  if (count <= CHOSEN) return `var(--colour-${index})`;
  const hue = (215 + (360 * index) / count) % 360;
  const shade = 13 * (index % 3); // sets neighbouring hues apart
  return `light-dark(hsl(${hue} 75% ${28 + shade}%), hsl(${hue} 75% ${48 + shade}%))`;
}

export function coloured(node, value) {
  node.style.setProperty("color", value);
  return node;
}

export const swatch = (value) => coloured(element("span", { className: "swatch" }), value);
