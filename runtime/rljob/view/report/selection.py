"""Chooses the samples of a page, so that neither it nor the reading grows with the run."""

import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rljob.core.text import plain
from rljob.store.samples import KeptSamples, SampleFile, SavedSample
from rljob.view.report.exchange import SampleWriter

MOST_FILES = 100
"""Of a run's training, and again of its evaluations."""
READ_BYTES = 128 << 20
"""Fewer files are read if they are so large that they would come to more."""
TEXT_LIMITS = (16_000, 4_000, 1_000, 250)
"""What a step's first group is shortened to, in turn, until it fits."""
Samples = list[SavedSample]


def evenly(steps: Sequence[int], count: int, wanted: Iterable[int] = ()) -> list[int]:
    """Up to `count` of these sorted steps, evenly spaced, and those nearest to the `wanted`."""
    if len(steps) <= count:
        return list(steps)
    gap = (steps[-1] - steps[0]) / (count - 1)

    def nearest(target: float) -> int:
        after = bisect_left(steps, target)
        return min(steps[max(after - 1, 0) : after + 1], key=lambda step: abs(step - target))

    return sorted({*map(nearest, [*(steps[0] + index * gap for index in range(count)), *wanted])})


@dataclass
class Coverage:
    """How much the page has of a run's training samples, or of those of one held-out set."""

    evaluation: str | None
    kept_steps: int
    """The steps of which the run has samples."""
    complete: bool
    """Whether the run has every sample of those steps."""
    steps: int = 0
    samples: int = 0
    read_samples: int = 0
    """Those that the run has of the steps that were read."""
    shortened: int = 0


@dataclass
class SampleSelection:
    """Whole groups from evenly spaced steps, within a number of bytes."""

    groups: list[dict[str, Any]] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    size: int = 0

    @classmethod
    def read(cls, kept: KeptSamples, room: int, wanted: Sequence[int]) -> "SampleSelection":
        """Take up to `room` bytes, shared between training and the sets. Prefer `wanted` steps."""
        sets = defaultdict(list)
        for file in kept.of_evaluation():
            sets[file.evaluation].append(file)
        training, chosen = kept.of_training(), cls()
        for files in sets.values():
            share = room // (2 if training else 1) // len(sets)
            chosen._take(kept, files, share, MOST_FILES // len(sets), wanted)
        if training:
            chosen._take(kept, training, room - chosen.size, MOST_FILES, wanted)
        chosen.damaged = sorted(kept.damaged)
        return chosen

    def _take(
        self,
        kept: KeptSamples,
        files: list[SampleFile],
        room: int,
        most: int,
        wanted: Sequence[int],
    ) -> None:
        last, by_step = kept.read(files[-1]), {file.step: file for file in files}
        # The last file tells how many can be read, and how many groups the page has room for.
        size = _size(last)
        count = min(most, READ_BYTES // size, room * len(_groups(last) or [0]) // size)
        steps = evenly(list(by_step), max(2, count), wanted)
        coverage = Coverage(files[0].evaluation, len(files), all(one.complete for one in files))
        end = self.size + room
        for index, step in enumerate(steps):
            samples = last if step == files[-1].step else kept.read(by_step[step])
            groups = list(
                _fitting(by_step[step], samples, (end - self.size) // (len(steps) - index))
            )
            self.groups += groups
            self.size += _size(groups)
            coverage.steps += bool(groups)
            coverage.read_samples += len(samples)
            coverage.samples += sum(len(group["samples"]) for group in groups)
            coverage.shortened += sum(len(one["samples"]) for one in groups if one["shortened"])
        self.coverage.append(coverage)


def _fitting(file: SampleFile, samples: Samples, room: int) -> Iterator[dict[str, Any]]:
    """The most telling groups that fit. The first is shortened if it has to be."""
    for index, group in enumerate(_ranked(_groups(samples), held_out=bool(file.evaluation))):
        for limit in (None, *(() if index else TEXT_LIMITS)):
            written = _written(file, group, limit)
            if (size := _size(written) + 2) <= room:
                break
        else:
            return
        room -= size
        yield written


def _written(file: SampleFile, group: Samples, limit: int | None) -> dict[str, Any]:
    dataset = group[0].dataset
    return {
        "step": file.step,
        "row": group[0].row,
        "evaluation": file.evaluation and plain(file.evaluation),
        "dataset": dataset and plain(dataset),
        "partial": not file.has_whole_groups,
        "shortened": limit is not None,
        "samples": SampleWriter(limit).group(group),
    }


def _groups(samples: Samples) -> list[Samples]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.dataset, sample.epoch, sample.row].append(sample)
    return list(groups.values())


def _ranked(groups: list[Samples], *, held_out: bool) -> list[Samples]:
    """The groups with the worst sample, the best and a failed one, and then the others.

    Those are in an order that depends only on their rows, so that every step and every run keeps
    the same ones, and a prompt can be followed. A held-out set keeps one such row before all else.
    """
    groups = sorted(groups, key=lambda one: zlib.crc32(f"{one[0].dataset}/{one[0].row}".encode()))
    places = [(sample, index) for index, group in enumerate(groups) for sample in group]
    scored = [(sample.reward, index) for sample, index in places if sample.reward is not None]
    first = [0] if held_out and groups else []
    if scored:
        first += [min(scored)[1], min((-reward, index) for reward, index in scored)[1]]
    first += [index for sample, index in places if sample.error][:1]
    return [groups[index] for index in dict.fromkeys([*first, *range(len(groups))])]


def _size(value: object) -> int:
    return len(msgspec.json.encode(value))
