// One sample as a card: its figures, its prompt and the whole exchange. See report/exchange.py.

import { swatch } from "./colours.js";
import { counted, element, format } from "./dom.js";

/** Where a group's row comes from. */
export const origin = ({ evaluation, dataset }) =>
  evaluation != null
    ? `held-out ${evaluation}`
    : dataset != null
      ? `training ${dataset}`
      : "training";

/** `run` is left out if there is only one, and `prompt` if the card above has the same. */
export function card(sample, { run, prompt, actions }) {
  const { group } = sample;
  const place = `step ${format(group.step)}, row ${group.row} of ${origin(group)}`;
  const rewards = Object.entries(sample.rewards)
    .filter(([name, value]) => value || !name.startsWith("agent/")) // most of those are zero
    .map(([name, value]) => figure(name, value));
  const rows = [
    ["error", sample.error && element("span", { className: "error" }, sample.error)],
    ["prompt", prompt && exchange(prompt)],
    ["completion", exchange(sample.completion)],
    ["answer", sample.answer],
    ["last words", sample.lastWords],
    ...Object.entries(sample.extra),
  ];
  return element(
    "article",
    {},
    element(
      "header",
      {},
      run && element("span", {}, swatch(run.colour), run.name),
      element("span", { className: "place" }, place),
      element("span", { className: "actions" }, ...actions),
    ),
    element(
      "p",
      { className: "figures" },
      figure("reward", sample.reward, "total"),
      figure(
        "advantage",
        sample.advantage,
        sample.advantage > 0 ? "up" : sample.advantage < 0 ? "down" : "",
      ),
      sample.length != null && element("span", {}, counted(sample.length, "token")),
      sample.truncated && element("span", { className: "down" }, "cut off"),
      ...rewards,
      group.shortened && element("span", {}, "shortened to fit this page"),
    ),
    element(
      "dl",
      {},
      ...rows
        .filter(([, content]) => content)
        .flatMap(([label, content]) => [element("dt", {}, label), element("dd", {}, content)]),
    ),
  );
}

const figure = (name, value, className = "") =>
  value != null && element("span", { className }, `${name} `, element("b", {}, format(value)));

const exchange = (messages) => element("div", { className: "exchange" }, ...messages.map(message));

function message({ speaker, parts }) {
  const content = parts.length ? parts.map(part) : [element("i", { className: "dim" }, "empty")];
  const said = element("div", {}, ...content);
  if (!speaker) return said;
  const className = speaker.startsWith("assistant") ? "message sampled" : "message";
  return element("div", { className }, element("div", { className: "speaker" }, speaker), said);
}

function part([kind, text]) {
  if (kind === "picture") return element("img", { src: text, alt: "picture" });
  if (!text.trim()) return element("div", { className: "dim" }, JSON.stringify(text));
  return element("div", { className: kind }, text);
}

/** All of a sample that the search looks in, in lower case. */
export function searchText(sample) {
  const said = [...sample.prompt, ...sample.completion].flatMap(({ parts }) => parts);
  const texts = said.filter(([kind]) => kind !== "picture").map(([, text]) => text);
  const more = [sample.answer, sample.error, sample.lastWords, ...Object.values(sample.extra)];
  return [...texts, ...more].filter(Boolean).join("\n").toLowerCase();
}
