"""Samples in a terminal.

Text from outside only ever goes into `Text`, which unlike a string is not read as markup.
"""

from rich.console import Group, RenderableType
from rich.rule import Rule
from rich.table import Column, Table
from rich.text import Text

from rljob.store.layout import EVALUATION
from rljob.view import facts
from rljob.view.run import Run
from rljob.view.text import conversation


def samples(run: Run, count: int) -> RenderableType:
    parts: list[RenderableType] = []
    for title, chosen in run.extremes(count).items():
        parts.append(Rule(title, align="left", style="dim"))
        for sample in chosen:
            texts = {"prompt": sample.prompt, "completion": sample.completion}
            texts |= {"last words": sample.last_words} if sample.last_words else {}
            shown = _labelled({label: conversation(value) for label, value in texts.items()})
            parts += [Text(facts.caption(sample), "bold"), shown, ""]
    if parts:
        return Group(*parts)
    if run.total_steps == 0:
        where = (
            f" Those that were evaluated are in its {EVALUATION}/." if run.status.evaluation else ""
        )
        return Text(f"This run trains on no samples, as training.steps is 0.{where}")
    return Text("There are no samples yet: they come with step 1.")


def _labelled(texts: dict[str, str]) -> Table:
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, text in texts.items():
        table.add_row(label, Text(text))
    return table
