"""Shows what a warm start would train on."""

import statistics
import textwrap

import numpy as np

from rljob.api.spec import Spec
from rljob.cli.checks.report import say
from rljob.core.errors import JobError, Reason, SkipRow
from rljob.core.text import clip
from rljob.core.types import Datum
from rljob.task.demonstrations import DemonstrationSet
from rljob.task.task import Task

ROWS_MEASURED = 500
PICTURES_MEASURED = 100
"""Fewer rows if they have pictures, which may have to be downloaded."""
OPEN, CLOSE = "[[", "]]"


async def try_demonstrations(spec: Spec, task: Task) -> None:
    """Report the rows' lengths and show one. A job without a warm start has nothing to report."""
    settings, demonstrations = spec.warm_start, task.demonstrations
    if not (settings and demonstrations):
        return
    count, names = demonstrations.rows, demonstrations.table.summary.names
    say(f"\nwarmStart.dataset: {count} rows; {', '.join(names)}")
    for note in demonstrations.notes:
        say(f"  warning: {note}")
    first = await _measure(demonstrations, spec.model.max_length)
    epochs = settings.steps * settings.batch_size / count
    say(f"  {settings.steps} steps of {settings.batch_size} rows make {round(epochs, 2):g} epochs")
    (datum,) = await demonstrations.data(first)
    say(f"  {demonstrations.table[first].where}, with what is trained in {OPEN} {CLOSE}:")
    say(textwrap.indent(await _marked(task, datum), "    | ", lambda _: True))


async def _measure(demonstrations: DemonstrationSet, limit: int) -> int:
    """Report the lengths of the sequences. Returns the first row that fits."""
    count = demonstrations.rows
    rows = _spread(count, PICTURES_MEASURED)
    if not any(map(demonstrations.has_pictures, rows)):
        rows = _spread(count, ROWS_MEASURED)
    lengths, trained, skipped = {}, [], []
    for row in rows:
        try:
            (datum,) = await demonstrations.data(row)
        except SkipRow as skip:
            skipped.append(skip.message)
        else:
            lengths[row] = len(datum.tokens)
            trained.append(int(datum.trained.sum()))
    if not lengths:
        raise JobError(Reason.INVALID_DATASET, f"no row that was tried works. {skipped[0]}")
    among = "all rows" if len(rows) == count else f"{len(rows)} evenly spread rows"
    say(
        f"  tokens, over {among}: median {statistics.median_low(lengths.values())}, "
        f"longest that fits {max(lengths.values())}; model.maxLength is {limit}"
    )
    say(f"  trained tokens: median {statistics.median_low(trained)}, most {max(trained)}")
    if skipped:
        say(f"  warning: {len(skipped)} of these rows will be skipped, such as {skipped[0]}")
    return next(iter(lengths))


async def _marked(task: Task, datum: Datum) -> str:
    """The sequence as text. Its stretches are by turns context and trained."""
    stretches = np.split(datum.tokens, np.flatnonzero(np.diff(datum.trained)) + 1)
    texts = [clip(await task.text.show(stretch), 800) for stretch in stretches]
    return "".join(f"{OPEN}{text}{CLOSE}" if at % 2 else text for at, text in enumerate(texts))


def _spread(count: int, most: int) -> range:
    return range(0, count, -(-count // most))
