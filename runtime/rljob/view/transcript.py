"""Samples in a terminal.

Text from outside only ever goes into `Text`, which unlike a string is not read as markup.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

from rich.console import Group, RenderableType
from rich.rule import Rule
from rich.table import Column, Table
from rich.text import Text

from rljob.core.text import plain
from rljob.store.layout import EVALUATION
from rljob.store.samples import SavedSample
from rljob.view.ranking import Ranking, Repeated
from rljob.view.run import Run
from rljob.view.text import describe_rewards, number

MOST_SPANS = 12
LABEL_WIDTH = len("completion")
KNOWN_KEYS = {
    "role",
    "name",
    "branch",
    "content",
    "reasoning_content",
    "tool_calls",
    "tool_call_id",
}
Rows = Iterator[tuple[str, Text]]


def samples(run: Run, count: int) -> RenderableType:
    """The best and the worst recent samples."""
    if sections := run.extremes(count):
        return _sections({title: list(map(Repeated, some)) for title, some in sections.items()})
    if run.total_steps == 0:
        where = (
            f" Those that were evaluated are in its {EVALUATION}/." if run.status.evaluation else ""
        )
        return Text(f"This run trains on no samples, as training.steps is 0.{where}")
    return Text("There are no samples yet: they come with step 1.")


def ranked(dataset: str | None, ranking: Ranking) -> RenderableType:
    """A summary of a dataset's samples, and then its best and its worst."""
    place = f"{dataset} at " * bool(dataset) + spans("step", ranking.steps)
    title = Text(plain(f"{place}: {_summary(ranking)}"), "bold cyan")
    return Group(title, _sections(ranking.sections()))


def group(dataset: str | None, ranking: Ranking, after: SavedSample | None) -> RenderableType:
    """A prompt and its completions. The prompt is left out if it is that of the sample before."""
    chosen = ranking.in_order()
    first = chosen[0].sample
    parts: list[RenderableType] = [
        Rule(Text(plain(_place(first, dataset))), align="left", style="dim"),
        Text(plain(_summary(ranking)), "cyan"),
        "",
    ]
    for one in chosen:
        if not after or (after.prompt, after.answer) != (one.sample.prompt, one.sample.answer):
            parts += [_labelled(_question(after := one.sample)), ""]
        parts += [Text(plain(_result(one)), "bold"), _labelled(_reply(one.sample)), ""]
    if more := ranking.total - sum(one.times for one in chosen):
        parts += [Text(f"{more} more in between. --all shows them.", "dim"), ""]
    return Group(*parts)


def spans(noun: str, numbers: Collection[int]) -> str:
    """Numbers in short, such as `steps 1-3, 7`. Of many, the middle is left out."""
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    ends = [[value for _, value in run] for _, run in runs]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in ends]
    if len(texts) > MOST_SPANS:
        texts[MOST_SPANS // 2 : -MOST_SPANS // 2] = ["..."]
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(texts)}"


def _sections(sections: dict[str, list[Repeated]]) -> RenderableType:
    parts: list[RenderableType] = []
    for title, chosen in sections.items():
        parts.append(Rule(Text(plain(title)), align="left", style="dim"))
        for one in chosen:
            caption = f"{_place(one.sample, one.sample.dataset)}: {_result(one)}"
            rows = (*_question(one.sample), *_reply(one.sample))
            parts += [Text(plain(caption), "bold"), _labelled(rows), ""]
    return Group(*parts)


def _summary(ranking: Ranking) -> str:
    parts = [f"{ranking.total:,} sample{'s' * (ranking.total != 1)}"]
    for name in dict.fromkeys(("reward", ranking.by, "length")):
        if (mean := ranking.mean(name)) is not None:
            parts.append(f"mean {name} {number(mean)}")
    counts = {"cut off": ranking.truncated, "not scored": ranking.failed}
    return ", ".join([*parts, *(f"{count:,} {what}" for what, count in counts.items() if count)])


def _place(sample: SavedSample, dataset: str | None) -> str:
    return f"step {sample.step}, row {sample.row}" + (f" of {dataset}" if dataset else "")


def _result(one: Repeated) -> str:
    """A sample's figures."""
    sample = one.sample
    score = "no reward" if sample.reward is None else f"reward {number(sample.reward)}"
    if sample.rewards and list(sample.rewards.values()) != [sample.reward]:
        score += f" ({describe_rewards(sample.rewards)})"
    parts = [
        "not scored" if sample.error else score,
        sample.advantage is not None and f"advantage {sample.advantage:+.3g}",
        sample.length is not None and f"{sample.length:,} token{'s' * (sample.length != 1)}",
        sample.truncated and "cut off",
        one.times > 1 and f"written {one.times} times",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def _question(sample: SavedSample) -> Rows:
    yield from _exchange("prompt", sample.prompt)
    if sample.answer is not None:
        yield "answer", _said(sample.answer)


def _reply(sample: SavedSample) -> Rows:
    yield from _exchange("completion", sample.completion)
    for at, (name, value) in enumerate(sample.extra.items()):
        yield "" if at else "extra", _turn(f"{name}:", _said(value))
    for label, text in ("error", sample.error), ("last words", sample.last_words):
        if text:
            yield label, Text(plain(text), "red")


def _exchange(label: str, value: Any) -> Rows:
    """A text, or a row for each part of each message. A branch is named where it goes on."""
    if not (value and isinstance(value, list) and all(isinstance(m, dict) for m in value)):
        yield label, _said(value)
        return
    for at, (branch, messages) in enumerate(groupby(value, lambda one: one.get("branch") or 0)):
        if at or branch:
            yield label, Text(plain(f"[branch {branch}]"), "magenta")
            label = ""
        for part in (part for message in messages for part in _message(message)):
            yield label, part
            label = ""


def _message(message: dict[str, Any]) -> Iterator[Text]:
    who = str(message.get("role", "")) + (f" ({message['name']})" if message.get("name") else "")
    calls = message.get("tool_calls") or []
    if thought := message.get("reasoning_content"):
        yield _turn(f"{who} thinks:", Text(_text(thought).strip(), "italic"))
    if message.get("content") or not calls:
        yield _turn(f"{who}:", _said(message.get("content") or ""))
    for call in calls if isinstance(calls, list) else [calls]:
        yield _turn(f"{who} calls:", Text(_call(call)))
    for key, value in message.items():
        if value and key not in KNOWN_KEYS:
            yield _turn(f"{who} {key}:", _said(value))


def _call(call: Any) -> str:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"{_text(name)} {_text(arguments)}"
    return _text(call)


def _turn(speaker: str, text: Text) -> Text:
    """Further lines are indented, so that no text can pass for another speaker's."""
    lines = Text("\n  ").join(text.split("\n", allow_blank=True))
    return Text.assemble((plain(" ".join(speaker.split())), "cyan"), " ", lines)


def _said(value: Any) -> Text:
    """A text. One that would not be seen is quoted."""
    if isinstance(value, str) and not value.strip():
        return Text(json.dumps(value), "dim")
    return Text(_text(value))


def _text(value: Any) -> str:
    match value:
        case str(text) | {"type": "text", "text": str(text)}:
            return plain(text)
        case {"type": "image"}:
            return "[picture]"
        case [{"type": "text" | "image"}, *_]:
            return " ".join(map(_text, value))
    return plain(json.dumps(value, ensure_ascii=False))


def _labelled(rows: Iterable[tuple[str, Text]]) -> Table:
    labels = Column(style="dim", no_wrap=True, min_width=LABEL_WIDTH)
    table = Table.grid(labels, Column(overflow="fold"), padding=(0, 2))
    for row in rows:
        table.add_row(*row)
    return table
