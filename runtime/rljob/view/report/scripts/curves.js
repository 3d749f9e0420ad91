// The section of curves: its charts, and the smoothing and the range of steps that they share.

import { Chart } from "./chart.js";
import { colour } from "./colours.js";
import { byId, counted, element, numberIn } from "./dom.js";

const SPANS = [1, 3, 5, 9, 15, 25, 51, 101, 251, 501, 1001, 2501, 5001, 10001, 25001];
const FRAME_MILLISECONDS = 12;

export class CurveSection {
  #charts = [];
  #waiting = [];

  /** `off` has the indices of the runs that are switched off. `showSamples` takes two steps. */
  constructor({ topics, runs }, off, showSamples) {
    [this.section, this.off, this.showSamples] = [byId("curves"), off, showSamples];
    this.controls = this.section.querySelector("form").elements;
    this.warnings = runs.flatMap((run, index) =>
      run.warnings.map(({ reason, step }) => ({
        run: index,
        step,
        colour: runs.length > 1 ? run.colour : "var(--warning)",
        label: `${runs.length > 1 ? `${run.name}: ` : ""}${reason} at step ${step}`,
      })),
    );
    for (const { title, charts } of topics) {
      const figures = charts.map((chart) => this.#add(chart, runs).figure);
      this.section.append(
        element("h3", {}, title),
        element("div", { className: "grid" }, ...figures),
      );
    }
    const last = (some) => Math.max(0, ...some.map(({ last }) => last));
    this.last = last(this.#charts.filter(({ supervised }) => !supervised));

    const { smoothing, from, to, all, samples } = this.controls;
    const longest = last(this.#charts);
    smoothing.max = Math.max(
      2,
      SPANS.findLastIndex((span) => span <= longest / 3),
    );
    smoothing.value = Math.max(
      0,
      SPANS.findLastIndex((span) => span <= longest / 40),
    );
    [from.placeholder, to.placeholder] = [0, this.last];
    smoothing.oninput = from.oninput = to.oninput = () => this.draw();
    all.onclick = () => this.zoom();
    samples.onclick = () => showSamples(from.value, to.value);
    let width = this.section.clientWidth;
    new ResizeObserver(() => {
      if (width !== (width = this.section.clientWidth)) this.draw();
    }).observe(this.section);
    this.draw();
  }

  /** Show a range of steps, or without one all of them. */
  zoom(from = "", to = "") {
    [this.controls.from.value, this.controls.to.value] = [from, to];
    this.draw();
  }

  /** Draw every chart again: first those on the screen, and only so many at a time. */
  draw() {
    const { smoothing, span, from, to, all, samples } = this.controls;
    const steps = SPANS[smoothing.value];
    span.value = smoothing.ariaValueText = steps > 1 ? counted(steps, "step") : "off";
    all.hidden = !from.value && !to.value;
    samples.hidden = all.hidden || !this.showSamples;
    const shared = { span: steps, off: this.off };
    const range = { from: numberIn(from, 0), to: numberIn(to, this.last), warnings: this.warnings };
    const distance = ({ chart }) =>
      Math.abs(chart.figure.getBoundingClientRect().top - innerHeight / 2);
    this.#waiting = this.#charts
      .toSorted((a, b) => distance(a) - distance(b))
      .map(
        ({ chart, supervised }) =>
          () =>
            chart.draw(supervised ? shared : { ...shared, ...range }),
      );
    if (this.section.ariaBusy !== "true") this.#drawSome();
  }

  #drawSome() {
    const end = performance.now() + FRAME_MILLISECONDS;
    while (this.#waiting.length && performance.now() < end) this.#waiting.shift()();
    this.section.ariaBusy = this.#waiting.length > 0;
    if (this.#waiting.length) setTimeout(() => this.#drawSome());
  }

  /** With several runs a chart has one curve of each, in the run's own colour. */
  #add({ title, curves, supervised }, runs) {
    curves.forEach((curve, index) => {
      curve.colour = runs.length > 1 ? runs[curve.run].colour : colour(index, curves.length);
      if (runs.length > 1) curve.label = runs[curve.run].name;
    });
    const chart = new Chart(title, curves, supervised ? null : (from, to) => this.zoom(from, to));
    const last = Math.max(...curves.map(({ steps }) => steps.at(-1)));
    this.#charts.push({ chart, supervised, last });
    return chart;
  }
}
