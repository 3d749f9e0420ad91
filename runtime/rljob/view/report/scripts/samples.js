// The section of samples: its filters, a whole group, and one prompt over time.

import { card, origin, searchText } from "./card.js";
import { Chart } from "./chart.js";
import { button, byId, counted, element, format, numberIn } from "./dom.js";

const PAGE = 20;

export class SampleSection {
  #focus = null; // a group or a prompt that is shown in place of what the filters match
  #left = null; // where the reader was before that
  #chart = null;

  /** `off` has the indices of the runs that are switched off. */
  constructor({ runs }, off) {
    [this.section, this.runs, this.off] = [byId("samples"), runs, off];
    this.form = this.section.querySelector("form");
    this.all = runs.flatMap((run, index) =>
      run.groups.flatMap((group) => {
        group.run = index;
        const { prompt } = group.samples[0]; // the others have one only if it is different
        return (group.samples = group.samples.map((sample) => ({ prompt, ...sample, group })));
      }),
    );
    const { run, source, score } = this.form.elements;
    const offer = (select, names) =>
      select.append(...[...new Set(names)].map((n) => new Option(n, n)));
    run?.append(...runs.map(({ name }, index) => new Option(name, index)));
    offer(source, this.all.map(({ group }) => origin(group)).sort());
    offer(
      score,
      this.all.flatMap(({ rewards }) => Object.keys(rewards)),
    );
    this.form.oninput = () => this.show();
    this.form.onreset = () => setTimeout(() => this.show()); // once the fields are empty
    byId("more").onclick = () => this.#showMore();
    addEventListener("resize", () => this.#chart?.draw({}));
    this.show();
  }

  /** Go to the samples of a range of steps, and clear the other filters but for one run. */
  showSteps(from, to, run = "") {
    const fields = this.form.elements;
    for (const name of ["source", "least", "most", "text"]) fields[name].value = "";
    [fields.from.value, fields.to.value] = [from, to];
    if (fields.run) fields.run.value = run;
    this.#enter(null);
  }

  /** Go to a run's training samples that are nearest to a step, or else to its held-out ones. */
  showNear(step, run) {
    const { groups } = this.runs[run];
    const trained = groups.filter(({ evaluation }) => evaluation == null);
    const steps = (trained.length ? trained : groups).map((group) => group.step);
    const [found] = steps.sort((a, b) => Math.abs(a - step) - Math.abs(b - step));
    this.showSteps(found, found, run);
  }

  show() {
    const focus = this.#focus;
    const on = ({ group }) => !this.off.has(group.run);
    this.matches = (focus ? focus.samples : this.#filtered()).filter(on);
    this.form.hidden = Boolean(focus);
    this.#chart = focus?.overTime ? this.#rewardChart() : null;
    byId("focus").replaceChildren(...(focus ? this.#heading(focus) : []));
    this.#chart?.draw({});
    byId("matches").textContent = focus
      ? counted(this.matches.length, "sample")
      : `${format(this.matches.length)} of the ${counted(this.all.length, "sample")} on this page`;
    byId("cards").replaceChildren();
    this.#showMore();
  }

  #filtered() {
    const { run, source, from, to, score, least, most, text, order } = this.form.elements;
    const reward = (sample) => (score.value ? sample.rewards[score.value] : sample.reward);
    const within = (low, high) => {
      const [least, most] = [numberIn(low, -Infinity), numberIn(high, Infinity)];
      const open = least === -Infinity && most === Infinity;
      return (value) => open || (value != null && least <= value && value <= most);
    };
    const [inSteps, inRewards] = [within(from, to), within(least, most)];
    const [ofRun, ofSource, sought] = [run?.value, source.value, text.value.toLowerCase()];
    const found = this.all.filter(
      (sample) =>
        (!ofRun || sample.group.run === Number(ofRun)) &&
        (!ofSource || origin(sample.group) === ofSource) &&
        inSteps(sample.group.step) &&
        inRewards(reward(sample)) &&
        (!sought || (sample.text ??= searchText(sample)).includes(sought)),
    );
    const rank = {
      newest: () => 0,
      oldest: ({ group }) => group.step,
      best: (sample) => -(reward(sample) ?? -Infinity),
      worst: (sample) => reward(sample) ?? Infinity,
      advantage: ({ advantage }) => -(advantage ?? -Infinity),
      longest: ({ length }) => -(length ?? 0),
      failed: ({ error }) => (error ? 0 : 1),
    }[order.value];
    return found
      .map((sample) => ({ sample, rank: rank(sample) }))
      .sort((a, b) => a.rank - b.rank || b.sample.group.step - a.sample.group.step)
      .map(({ sample }) => sample);
  }

  #showMore() {
    const cards = byId("cards");
    const start = cards.childElementCount;
    const shown = this.matches.slice(start, start + PAGE);
    cards.append(
      ...shown.map((sample, index) => this.#card(sample, this.matches[start + index - 1])),
    );
    byId("more").hidden = cards.childElementCount >= this.matches.length;
  }

  #card(sample, above) {
    const { group } = sample;
    const repeats = this.#focus && JSON.stringify(above?.prompt) === JSON.stringify(sample.prompt);
    const run = this.runs.length > 1 ? this.runs[group.run] : null;
    const actions = [
      this.#focus?.group !== group && button("Whole group", () => this.#showGroup(group)),
      !this.#focus?.overTime && button("Follow prompt", () => this.#follow(group)),
    ];
    return card(sample, { run, prompt: repeats ? null : sample.prompt, actions });
  }

  #showGroup(group) {
    const samples = group.samples.toSorted(
      (a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity),
    );
    const title = `The group of row ${group.row} of ${origin(group)} at step ${format(group.step)}`;
    const remark = group.partial && "The run kept only these samples of it.";
    this.#enter({ group, samples, title, remark });
  }

  #follow(chosen) {
    const samples = this.all
      .filter(({ group }) => group.row === chosen.row && group.source === chosen.source)
      .sort((a, b) => a.group.step - b.group.step);
    const once = samples[0].group.step === samples.at(-1).group.step;
    const remark =
      once && "This page has it at one step only. A held-out prompt comes in every evaluation.";
    const title = `Row ${chosen.row} of ${origin(chosen)} over time`;
    this.#enter({ overTime: true, samples, title, remark });
  }

  #enter(focus) {
    if (!this.#focus) this.#left = { cards: byId("cards").childElementCount, y: scrollY };
    this.#focus = focus;
    this.show();
    this.section.scrollIntoView();
  }

  #goBack() {
    this.#enter(null);
    while (byId("cards").childElementCount < Math.min(this.#left.cards, this.matches.length))
      this.#showMore();
    scrollTo(0, this.#left.y);
  }

  #heading({ title, remark }) {
    const back = button("Back to all samples", () => this.#goBack());
    const parts = [
      element("h3", {}, title, back),
      remark && element("p", {}, remark),
      this.#chart?.figure,
    ];
    return parts.filter(Boolean);
  }

  /** The followed prompt's mean reward at each step, in each run. Nothing, if it has no rewards. */
  #rewardChart() {
    const scored = this.matches.filter(({ reward }) => reward != null);
    const mean = (samples) => samples.reduce((sum, { reward }) => sum + reward, 0) / samples.length;
    const curves = [...Map.groupBy(scored, ({ group }) => group.run)].map(([run, own]) => {
      const bySteps = Map.groupBy(own, ({ group }) => group.step);
      const [steps, values] = [[...bySteps.keys()], [...bySteps.values()].map(mean)];
      const { name: label, colour } = this.runs[run];
      return { run, label, colour, steps, values, last: values.at(-1), width: 1, heldOut: true };
    });
    return curves.length ? new Chart("Mean reward of this prompt", curves, null) : null;
  }
}
