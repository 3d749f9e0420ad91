// One chart: its legend, axes and curves, and the marks of warnings.

import { coloured, swatch } from "./colours.js";
import { byId, element, format, shape } from "./dom.js";
import { followPointer } from "./hover.js";
import { envelope, linearAxis, logAxis, lowerBound, smoothed, stepTicks, trace } from "./series.js";

const MARGIN = { top: 12, right: 14, bottom: 22, left: 52 };
const MOST_DOTS = 60;

export class Chart {
  #muted = new Set();
  #logarithmic = false;
  #view = {};

  /** Each curve also has a `label` and a `colour`. `zoom` is told of a range that is dragged. */
  constructor(title, curves, zoom) {
    this.curves = curves;
    this.figure = byId("chart").content.firstElementChild.cloneNode(true);
    this.svg = this.figure.querySelector("svg");
    this.svg.setAttribute("aria-label", `${title} by step`);
    this.figure.querySelector("h4").textContent = title;
    this.entries = curves.map((curve) => this.#legendEntry(curve));
    this.figure.querySelector(".legend").append(...this.entries);
    const log = this.figure.querySelector(".log");
    log.onclick = () => {
      log.ariaPressed = this.#logarithmic = !this.#logarithmic;
      this.draw(this.#view);
    };
    followPointer(this, zoom);
  }

  /** Draw the steps `from` and `to`, smoothed over `span`, but for the runs that are `off`. */
  draw(view) {
    this.#view = view;
    const { span = 1, off = new Set(), warnings = [] } = view;
    const from = view.from ?? 0;
    const to = Math.max(from + 1, view.to ?? Math.max(...this.curves.map((c) => c.steps.at(-1))));
    this.curves.forEach((curve, index) => (this.entries[index].hidden = off.has(curve.run)));
    this.lines = this.curves
      .filter((curve) => !off.has(curve.run) && !this.#muted.has(curve))
      .map((curve) => visiblePart(curve, from, to, span))
      .filter(({ start, end }) => start < end);
    const runs = new Set(this.lines.map(({ curve }) => curve.run));
    this.warnings = warnings.filter(({ run, step }) => runs.has(run) && from <= step && step <= to);

    const { width, height } = this.svg.getBoundingClientRect();
    const [left, top] = [MARGIN.left, MARGIN.top];
    const [right, bottom] = [Math.max(width - MARGIN.right, left + 1), height - MARGIN.bottom];
    const axis = this.#axis();
    this.box = { left, top, right, bottom };
    this.x = (step) => left + ((right - left) * (step - from)) / (to - from);
    this.y = (value) => bottom - (bottom - top) * axis.share(value);
    this.stepAt = (x) =>
      Math.min(Math.max(from + ((x - left) * (to - from)) / (right - left), from), to);
    this.overlay = shape("g");
    this.svg.replaceChildren(
      ...axis.ticks.map((tick) => this.#gridLine(tick)),
      ...this.#stepLabels(stepTicks(from, to, Math.max(2, (right - left) / 55))),
      ...this.warnings.map((warning) => this.#mark(warning)),
      ...this.lines.map((line) => this.#curve(line)),
      this.overlay,
    );
  }

  #legendEntry(curve) {
    const last = element("b", {}, format(curve.last));
    const entry = element("button", { type: "button", ariaPressed: true, title: "Hide or show" });
    entry.append(swatch(curve.colour), `${curve.label} `, last);
    entry.onclick = () => {
      if (!this.#muted.delete(curve)) this.#muted.add(curve);
      entry.ariaPressed = !this.#muted.has(curve);
      this.draw(this.#view);
    };
    return entry;
  }

  #axis() {
    let [low, high] = [Infinity, -Infinity];
    const cover = (value) => {
      if (value > 0 || !this.#logarithmic)
        [low, high] = [Math.min(low, value), Math.max(high, value)];
    };
    for (const { lows, highs, values, start, end } of this.lines) {
      for (let index = start; index < end; index++) {
        cover(lows[index]);
        cover(highs[index]);
        cover(values[index]);
      }
    }
    if (!Number.isFinite(high - low)) return this.#logarithmic ? logAxis(1, 10) : linearAxis(0, 1);
    return (this.#logarithmic ? logAxis : linearAxis)(low, high);
  }

  #gridLine(tick) {
    const [y, { left, right }] = [this.y(tick), this.box];
    const text =
      Math.abs(tick) >= 1e6 ? Number(tick.toPrecision(3)).toExponential() : format(tick, 4);
    const line = shape("line", { x1: left, x2: right, y1: y, y2: y });
    return shape("g", { class: "tick" }, line, shape("text", { x: left - 6, y: y + 4 }, text));
  }

  #stepLabels(ticks) {
    const thousands = ticks.every((tick) => tick % 1000 === 0);
    return ticks.map((tick) => {
      const text = tick && thousands ? `${tick / 1000}k` : format(tick);
      return shape("text", { x: this.x(tick), y: this.box.bottom + 16, class: "step" }, text);
    });
  }

  #mark({ step, colour }) {
    const [x, { top, bottom }] = [this.x(step), this.box];
    const line = shape("line", { x1: x, x2: x, y1: top, y2: bottom });
    const flag = shape("path", { d: `M${x},${top}l-4.5,-8h9z` });
    return coloured(shape("g", { class: "mark" }, line, flag), colour);
  }

  #curve({ curve, values, lows, highs, start, end }) {
    const { x, y } = this;
    const group = coloured(shape("g", { class: "curve" }), curve.colour);
    const dotted = end - start === 1 || (curve.heldOut && end - start <= MOST_DOTS);
    if (lows !== values && !(dotted && curve.errors)) {
      const d = envelope(curve.steps, lows, highs, [start, end], x, y);
      group.append(shape("path", { class: "raw", d }));
    }
    group.append(
      shape("path", { class: "line", d: trace(curve.steps, values, [start, end], x, y) }),
    );
    for (let index = start; dotted && index < end; index++) {
      const cx = x(curve.steps[index]);
      if (curve.errors?.[index]) {
        const d = `M${cx - 3},${y(lows[index])}h6h-3V${y(highs[index])}h-3h6`;
        group.append(shape("path", { class: "error", d }));
      }
      group.append(shape("circle", { cx, cy: y(values[index]), r: 3 }));
    }
    return group;
  }
}

/** What is drawn of a curve: its smoothed `values`, and the `lows` and `highs` around them. */
function visiblePart(curve, from, to, span) {
  const smooth = !curve.heldOut && span > curve.width;
  if (smooth && curve.smooth?.span !== span) curve.smooth = { span, values: smoothed(curve, span) };
  const byError = (sign) => curve.errors?.map((error, i) => curve.values[i] + sign * (error ?? 0));
  return {
    curve,
    values: smooth ? curve.smooth.values : curve.values,
    lows: curve.lows ?? byError(-1) ?? curve.values,
    highs: curve.highs ?? byError(1) ?? curve.values,
    start: lowerBound(curve.steps, from),
    end: lowerBound(curve.steps, to + 1),
  };
}
