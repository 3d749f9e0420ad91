// Starts the page, and switches runs on and off in all of its sections.

import { colour, swatch } from "./colours.js";
import { CurveSection } from "./curves.js";
import { byId } from "./dom.js";
import { SampleSection } from "./samples.js";

const data = JSON.parse(byId("data").textContent);
const each = (selector, act) => document.querySelectorAll(selector).forEach(act);
const switchedOff = new Set();

data.runs.forEach((run, index) => (run.colour = colour(index, data.runs.length)));
each("[data-swatch]", (node) => node.prepend(swatch(data.runs[node.dataset.swatch].colour)));
each("form", (form) => (form.onsubmit = (event) => event.preventDefault()));

const sampleSection = byId("cards") && new SampleSection(data, switchedOff);
const showSteps = sampleSection && ((from, to) => sampleSection.showSteps(from, to));
const curveSection = data.topics.length ? new CurveSection(data, switchedOff, showSteps) : null;

each("[data-near]", (link) => {
  const run = Number(link.closest("[data-run]").dataset.run);
  link.onclick = () => sampleSection.showNear(Number(link.dataset.near), run);
});

each("[data-switch]", (box) => {
  box.onchange = () => {
    const run = Number(box.dataset.switch);
    switchedOff[box.checked ? "delete" : "add"](run);
    each(`[data-switch="${run}"]`, (twin) => (twin.checked = box.checked));
    each(`[data-run="${run}"]`, (node) => (node.hidden = !box.checked));
    curveSection?.draw();
    sampleSection?.show();
  };
});
