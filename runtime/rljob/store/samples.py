"""The samples that a run has kept, and the files that they are in."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from rljob.store.layout import (
    EVALUATION,
    GROUPS,
    OUTCOMES,
    ROLLOUTS,
    SAMPLES,
    evaluated_set_of,
    step_of,
)
from rljob.store.reader import FolderReader

T = TypeVar("T")


class SavedSample(msgspec.Struct, frozen=True):
    """A line of any file of samples. Runs of older releases lack some of the fields."""

    step: int
    row: int
    prompt: Any
    completion: Any
    reward: float | None
    rewards: dict[str, float] = {}
    dataset: str | None = None
    """Its name in the mix."""
    advantage: float | None = None
    error: str | None = None
    last_words: str = msgspec.field(default="", name="lastWords")
    """What an agent printed, if its episode did not end well."""
    epoch: int | None = None
    """None in an evaluation."""
    answer: Any = None
    """The row's."""
    length: int | None = None
    """The tokens that the policy sampled."""
    truncated: bool = False
    extra: dict[str, Any] = {}
    """The columns that rewards gave to `log_extra`."""
    version: int | None = None
    """That of the oldest policy that took part in it."""
    outcome: str | None = None
    """How an agent's episode ended."""


@dataclass(frozen=True)
class SampleFile:
    """The samples of one step of training, or of one held-out set at one step."""

    path: str
    step: int
    evaluation: str | None = None
    """The held-out set's name."""

    @property
    def complete(self) -> bool:
        """Whether it has all of those samples, and not only a few groups."""
        return self.path.startswith((ROLLOUTS, EVALUATION))

    @property
    def has_whole_groups(self) -> bool:
        return self.path != SAMPLES


def sample_files(folder: FolderReader) -> list[SampleFile]:
    """The run's files of samples, by step. `samples.jsonl` spans steps, and is left out."""
    found = {}
    for parent in (GROUPS, ROLLOUTS, EVALUATION):
        for name in folder.stamps(parent):
            step, held_out = step_of(name), evaluated_set_of(name)
            if step is None or not name.endswith(".jsonl"):
                continue
            if bool(held_out) == (parent == EVALUATION):
                found[step, held_out or ""] = SampleFile(f"{parent}/{name}", step, held_out)
    return [found[key] for key in sorted(found)]


class StepOutcomes(msgspec.Struct):
    """The part of a line of `outcomes.jsonl` that says which rows a step trained on."""

    step: int
    trained: list[list[int | str]]


class KeptSamples:
    """Finds and reads a run's samples. A line that is damaged is left out, and its file noted."""

    def __init__(self, folder: FolderReader) -> None:
        self._folder = folder
        self.damaged: set[str] = set()

    def of_training(self) -> list[SampleFile]:
        """A file for each step. `samples.jsonl` stands in for the steps that have no other."""
        own = [file for file in self._files if not file.evaluation]
        by_step = {file.step: file for file in (*self.recent(), *own)}
        return [by_step[step] for step in sorted(by_step)]

    def of_evaluation(self) -> list[SampleFile]:
        return [file for file in self._files if file.evaluation]

    def recent(self) -> list[SampleFile]:
        """The steps of `samples.jsonl`."""
        return [SampleFile(SAMPLES, step) for step in sorted(self._recent)]

    def read(self, file: SampleFile) -> list[SavedSample]:
        """The file's samples. It has none if a running trainer has thinned it out meanwhile."""
        if file.path == SAMPLES:
            return self._recent[file.step]
        return self._lines(file.path, SavedSample)

    def steps_with(self, row: int, dataset: str | None) -> tuple[list[int], int]:
        """The steps that trained on a row, and the last step of which that is known."""
        lines = self._lines(OUTCOMES, StepOutcomes)
        steps = [
            line.step
            for line in lines
            if any(one[1:2] == [row] and dataset in (None, *one[2:]) for one in line.trained)
        ]
        return steps, lines[-1].step if lines and OUTCOMES not in self.damaged else 0

    @cached_property
    def _files(self) -> list[SampleFile]:
        return sample_files(self._folder)

    @cached_property
    def _recent(self) -> dict[int, list[SavedSample]]:
        steps = defaultdict(list)
        for sample in self._lines(SAMPLES, SavedSample):
            steps[sample.step].append(sample)
        return steps

    def _lines(self, path: str, kind: type[T]) -> list[T]:
        decoder, found = msgspec.json.Decoder(kind), []
        *lines, _unfinished = (self._folder.read(path) or b"").split(b"\n")
        for line in lines:
            try:
                found.append(decoder.decode(line))
            except (ValueError, msgspec.DecodeError):
                self.damaged.add(path)
        return found
