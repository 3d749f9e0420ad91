// The arithmetic of curves. A curve has `steps` and `values`. If its `width` is over 1, each point
// stands for that many steps, and it also has their `lows`, their `highs`, and as `peaks` the step
// that is furthest from their mean. See report/curves.py.

/** The index of the first of these sorted numbers that is at least `value`. */
export function lowerBound(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

export function nearest(sorted, value) {
  const after = Math.min(lowerBound(sorted, value), sorted.length - 1);
  return after && value - sorted[after - 1] < sorted[after] - value ? after - 1 : after;
}

/** Each value as the mean of those in the `span` steps around it. Unlike an EMA, it has no lag. */
export function smoothed({ steps, values }, span) {
  const reach = (span - 1) / 2;
  return steps.map((step) => {
    // Not a running sum, which one enormous value would spoil for all that follow.
    const [start, end] = [lowerBound(steps, step - reach), lowerBound(steps, step + reach + 1)];
    let sum = 0;
    for (let index = start; index < end; index++) sum += values[index];
    return sum / (end - start);
  });
}

/** For each pixel across, its place and the indices of its lowest and its highest point. */
function* pixels(steps, lows, highs, [start, end], x) {
  for (let index = start; index < end;) {
    const left = x(steps[index]);
    let [low, high] = [index, index];
    for (; index < end && x(steps[index]) < left + 1; index++) {
      if (lows[index] < lows[low]) low = index;
      if (highs[index] > highs[high]) high = index;
    }
    yield [left, low, high];
  }
}

const corner = (x, y) => `${x.toFixed(1)},${y.toFixed(1)}`;

/** An SVG path through the lowest and the highest value in each pixel, so that no spike is lost. */
export function trace(steps, values, range, x, y) {
  const corners = [];
  for (const [left, low, high] of pixels(steps, values, values, range, x)) {
    const ends = new Set([Math.min(low, high), Math.max(low, high)]);
    for (const index of ends) corners.push(corner(left, y(values[index])));
  }
  return `M${corners.join("L")}`;
}

/** An SVG path along the highs, and back along the lows. */
export function envelope(steps, lows, highs, range, x, y) {
  const [above, below] = [[], []];
  for (const [left, low, high] of pixels(steps, lows, highs, range, x)) {
    above.push(corner(left, y(highs[high])));
    below.push(corner(left, y(lows[low])));
  }
  return `M${[...above, ...below.reverse()].join("L")}Z`;
}

/** A round number that divides `length` into at most about `count` parts. */
function roundGap(length, count) {
  const power = 10 ** Math.floor(Math.log10(length / count));
  return [1, 2, 5, 10].map((n) => n * power).find((gap) => gap >= (0.999 * length) / count);
}

const multiples = (gap, first, last) =>
  Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);

export function stepTicks(from, to, count) {
  const gap = Math.max(1, roundGap(to - from, count));
  return multiples(gap, Math.ceil(from / gap), Math.floor(to / gap));
}

/** Ticks that cover these values, and zero too unless that would flatten the curves. */
export function linearAxis(low, high) {
  const [length, size] = [high - low, Math.max(-low, high)];
  if (length > size / 3 || length < size / 50) [low, high] = [Math.min(low, 0), Math.max(high, 0)];
  if (high - low < 1e-300) high = 1;
  const gap = roundGap(high - low, 5);
  // A curve may go a little past the outer ticks, where one more would leave a gap nearly empty.
  const ticks = multiples(gap, Math.floor(low / gap + 0.25), Math.ceil(high / gap - 0.25));
  const [bottom, top] = [Math.min(low, ticks[0]), Math.max(high, ticks.at(-1))];
  return { ticks, share: (value) => (value - bottom) / (top - bottom) };
}

/** Ticks at powers of ten. A value of zero or less lies on the lowest. */
export function logAxis(low, high) {
  const [least, most] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const gap = Math.ceil((most - least) / 5) || 1;
  const first = Math.floor(least / gap);
  const powers = multiples(gap, first, Math.max(Math.ceil(most / gap), first + 1));
  const share = (value) => (Math.log10(value) - powers[0]) / (powers.at(-1) - powers[0]);
  return { ticks: powers.map((power) => 10 ** power), share: (v) => (v > 0 ? share(v) : 0) };
}
