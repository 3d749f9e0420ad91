// What the pointer and the keys do on a chart: show the values at a step, and choose a range.

import { coloured, swatch } from "./colours.js";
import { byId, element, format, shape } from "./dom.js";
import { lowerBound, nearest } from "./series.js";

const REACH = 4; // pixels
const LEAST_DRAG = 8;

export function followPointer(chart, zoom) {
  const { svg } = chart;
  let [dragged, shown] = [null, null];
  const place = (event) => {
    const { left, top } = svg.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  };
  const isDrag = (x) => dragged !== null && Math.abs(x - dragged) >= LEAST_DRAG;
  const hide = () => {
    byId("tooltip").hidden = true;
    chart.overlay?.replaceChildren();
  };
  svg.onpointermove = (event) => {
    const [x, y] = place(event);
    if (!chart.lines?.length) return;
    showValues(chart, (shown = stepNear(chart, x, y)));
    if (!isDrag(x)) return;
    const { top, bottom } = chart.box;
    const area = {
      x: Math.min(x, dragged),
      width: Math.abs(x - dragged),
      y: top,
      height: bottom - top,
    };
    chart.overlay.append(shape("rect", area));
  };
  svg.onpointerdown = (event) => {
    svg.onpointermove(event);
    if (!zoom || event.button || !chart.lines) return;
    [dragged] = place(event);
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointerup = (event) => {
    const [x] = place(event);
    if (isDrag(x)) {
      hide();
      zoom(...[Math.min(x, dragged), Math.max(x, dragged)].map(chart.stepAt).map(Math.round));
    }
    dragged = null;
  };
  svg.onpointercancel = () => {
    dragged = null;
    hide();
  };
  // A finger leaves as soon as it is lifted, which is when its values can be read.
  svg.onpointerleave = (event) => event.pointerType === "touch" || hide();
  svg.onblur = hide;
  svg.ondblclick = () => zoom?.();
  svg.onkeydown = (event) => {
    const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!way || !chart.lines?.length) return;
    event.preventDefault();
    const all = chart.lines.flatMap(({ curve, start, end }) => curve.steps.slice(start, end));
    const steps = [...new Set(all)].sort((a, b) => a - b);
    const index = shown === null ? steps.length - 1 : nearest(steps, shown) + way;
    showValues(chart, (shown = steps[Math.min(Math.max(index, 0), steps.length - 1)]));
  };
}

/** The step that is pointed at. Among many in a few pixels, the pointer's height picks a spike. */
function stepNear(chart, x, y) {
  let best = { distance: Infinity };
  for (const { curve, lows, highs, start, end } of chart.lines) {
    const first = Math.max(start, lowerBound(curve.steps, chart.stepAt(x - REACH)) - 1);
    const last = Math.min(end - 1, lowerBound(curve.steps, chart.stepAt(x + REACH)));
    for (let index = first; index <= last; index++) {
      const across = Math.abs(chart.x(curve.steps[index]) - x);
      const up = Math.max(0, y - chart.y(lows[index]), chart.y(highs[index]) - y);
      const distance = across <= REACH ? Math.hypot(across, up) : 1e4 + across;
      if (distance < best.distance) best = { distance, step: curve.steps[index] };
    }
  }
  return best.step;
}

function showValues(chart, step) {
  const [x, { top, bottom }] = [chart.x(step), chart.box];
  const points = chart.lines.map((line) => {
    const index = Math.min(Math.max(nearest(line.curve.steps, step), line.start), line.end - 1);
    return { ...line, index, step: line.curve.steps[index] };
  });
  const dot = ({ curve, values, index, step }) =>
    coloured(
      shape("circle", { cx: chart.x(step), cy: chart.y(values[index]), r: 4 }),
      curve.colour,
    );
  const cursor = shape("line", { class: "cursor", x1: x, x2: x, y1: top, y2: bottom });
  chart.overlay.replaceChildren(cursor, ...points.map(dot));

  const heading = stepsOf(points.find((point) => point.step === step));
  const warned = chart.warnings.filter((warning) => Math.abs(chart.x(warning.step) - x) <= REACH);
  const tooltip = byId("tooltip");
  tooltip.replaceChildren(
    element("b", {}, heading),
    element("table", {}, ...points.map((point) => valueRow(point, heading))),
    ...warned.map(({ label }) => element("div", { className: "warned" }, label)),
  );
  tooltip.hidden = false;

  // Beside the cursor if there is room, and else below the chart.
  const frame = chart.svg.getBoundingClientRect();
  const [room, width] = [document.documentElement.clientWidth, tooltip.offsetWidth];
  const sides = [frame.left + x + 14, frame.left + x - 14 - width];
  const side = sides.find((left) => left >= 0 && left + width <= room);
  tooltip.style.left = `${scrollX + (side ?? Math.max(0, (room - width) / 2))}px`;
  tooltip.style.top = `${scrollY + (side === undefined ? frame.bottom : frame.top + top)}px`;
}

function stepsOf({ curve: { width }, step }) {
  const first = Math.max(0, (Math.ceil(step / width) - 1) * width + 1);
  return first < step ? `steps ${format(first)} to ${format(step)}` : `step ${format(step)}`;
}

function valueRow(point, heading) {
  const { curve, values, index } = point;
  const error = curve.errors?.[index];
  const remarks = [
    stepsOf(point) !== heading && `at ${stepsOf(point)}`,
    values !== curve.values && `smoothed ${format(values[index])}`,
    curve.lows?.[index] < curve.highs?.[index] &&
      `${format(curve.lows[index])} to ${format(curve.highs[index])}, ` +
        `peak at step ${format(curve.peaks[index])}`,
  ];
  const value = format(curve.values[index], 4) + (error == null ? "" : ` ± ${format(error, 2)}`);
  return element(
    "tr",
    {},
    element("td", {}, swatch(curve.colour), curve.label),
    element("td", {}, element("b", {}, value)),
    element("td", { className: "dim" }, remarks.filter(Boolean).join(", ")),
  );
}
