"""Which of a run's samples were asked for, and the fewest files that hold them."""

import json
import re
from bisect import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from rljob.core.errors import JobError, Reason
from rljob.store.samples import KeptSamples, SampleFile, SavedSample
from rljob.view.run import Run
from rljob.view.transcript import spans

KEEP_ALL = "output.saveRollouts keeps every sample"
Steps = range | Literal["last"] | None


def parse_steps(text: str | None) -> Steps:
    if text is None or text == "last":
        return "last" if text else None
    match = re.fullmatch(r"([0-9]{1,12})(?:-([0-9]{1,12}))?", text)
    if not match or not (steps := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise JobError(Reason.INVALID_QUERY, "--step takes a step, last, or a range such as 10-20")
    return steps


@dataclass(frozen=True)
class SampleQuery:
    steps: Steps = None
    """By default all steps for a row or a text, and else the last."""
    row: int | None = None
    dataset: str | None = None
    """A dataset of the mix, or with `evaluation` a held-out set."""
    evaluation: bool = False
    search: str | None = None
    without: str | None = None

    @property
    def searches(self) -> bool:
        return bool(self.search or self.without)

    @property
    def takes_last_step(self) -> bool:
        return self.steps == "last" or not (self.steps or self.searches or self.row is not None)

    def covers(self, sample: SavedSample) -> bool:
        """Whether a sample is of the row and the dataset."""
        in_dataset = self.evaluation or self.dataset in (None, sample.dataset)
        return in_dataset and self.row in (None, sample.row)

    def matches(self, sample: SavedSample) -> bool:
        """Whether a sample's texts are as asked."""
        if self.without and _has(self.without, sample.completion):
            return False
        texts = (sample.prompt, sample.completion, sample.error or "", sample.last_words)
        return not self.search or _has(self.search, *texts)


def _has(text: str, *values: Any) -> bool:
    return any(text.casefold() in one.casefold() for one in _texts(values))


def _texts(value: Any) -> Iterator[str]:
    """The texts in a prompt or a completion, with tool calls as they are shown."""
    match value:
        case str():
            yield value
        case {"role": _}:
            for key in ("content", "reasoning_content", "tool_calls"):
                yield from _texts(value.get(key))
        case {"type": "text", "text": text}:
            yield from _texts(text)
        case {"function": {"name": name, "arguments": arguments}}:
            yield from _texts([name, arguments])
        case {"type": "image"} | None:
            pass
        case list() | tuple():
            for item in value:
                yield from _texts(item)
        case _:
            yield json.dumps(value, ensure_ascii=False)


class SampleFinder:
    """Answers a query from a run's files. Where they have no answer, it says what they do have."""

    def __init__(self, run: Run, kept: KeptSamples, query: SampleQuery) -> None:
        self._run, self._kept, self._query = run, kept, query
        self._visits: list[int] = []
        """The steps that trained on the query's row."""
        self._rows: set[int] = set()
        """The rows in the files that were read."""
        files = self._evaluation_files() if query.evaluation else self._training_files()
        self.files = self._with_row(self._of_steps(files))

    def __iter__(self) -> Iterator[tuple[SampleFile, list[SavedSample]]]:
        """Each file that has samples of the row and the dataset, with those samples."""
        backwards, found = self._query.takes_last_step, None
        for file in sorted(self.files, key=lambda file: -file.step) if backwards else self.files:
            if backwards and found and file.step < found.step:
                return
            samples = self._kept.read(file)
            self._rows.update(sample.row for sample in samples)
            if covered := list(filter(self._query.covers, samples)):
                yield (found := file), covered
        if not found:
            raise JobError(Reason.NO_RESULTS, self._why_none())

    def _evaluation_files(self) -> list[SampleFile]:
        if not (files := self._kept.of_evaluation()):
            why = "has no evaluated samples yet"
            if self._run.status.evaluation:
                why = "kept only the figures of its evaluations, as older releases did"
            elif self._run.spec and not self._run.spec.get("evaluation"):
                why = "has no `evaluation` in its spec. `rljob eval` evaluates a checkpoint"
            raise JobError(Reason.NO_RESULTS, f"{self._run.name} {why}")
        name, names = self._query.dataset, {file.evaluation or "" for file in files}
        if name and name not in names:
            message = f"no held-out set is called {name}. There are samples of {_listed(names)}"
            raise JobError(Reason.INVALID_QUERY, message)
        return [file for file in files if name in (None, file.evaluation)]

    def _training_files(self) -> list[SampleFile]:
        spec, name = self._run.spec, self._query.dataset
        mix = [one["name"] for one in spec.get("dataset", {}).get("mix") or ()]
        if name and spec and name not in mix:
            known = f"Its mix has {_listed(mix)}" if mix else "It has no dataset.mix"
            hint = f"For a held-out set, give --evaluation {name}"
            message = f"{self._run.name} trains on no dataset called {name}. {known}. {hint}"
            raise JobError(Reason.INVALID_QUERY, message)
        if not (files := self._kept.of_training()):
            raise JobError(Reason.NO_RESULTS, f"{self._run.name} has no samples of training yet")
        return files

    def _of_steps(self, files: list[SampleFile]) -> list[SampleFile]:
        if not isinstance(steps := self._query.steps, range):
            return files
        if chosen := [file for file in files if file.step in steps]:
            return chosen
        have = sorted({file.step for file in files})
        at = bisect(have, steps.start)
        asked = f"step {steps.start}" if len(steps) == 1 else f"steps {steps.start}-{steps[-1]}"
        nearest = " and ".join(f"step {step}" for step in have[max(0, at - 1) : at + 1])
        if self._query.evaluation:
            message = f"there is no evaluation of {asked}. Nearest: {nearest}"
        elif steps.start > (reached := max(have[-1], self._run.status.step)):
            message = f"there is no {asked}: {self._run.name} has reached step {reached}"
        elif steps.stop == 1:
            message = "training begins with step 1. --evaluation shows the policy before it"
        else:
            message = f"no samples of {asked} were kept. Nearest: {nearest}. {KEEP_ALL}"
        raise JobError(Reason.NO_RESULTS, message)

    def _with_row(self, files: list[SampleFile]) -> list[SampleFile]:
        """Leave out the steps that are known not to have trained on the row."""
        query = self._query
        if query.row is None or query.evaluation or len(files) == 1:
            return files
        self._visits, known = self._kept.steps_with(query.row, query.dataset)
        visits = set(self._visits)
        return [file for file in files if file.step in visits or file.step > known]

    def _why_none(self) -> str:
        query = self._query
        asked = [f"row {query.row}"] * (query.row is not None) + [query.dataset or ""]
        what = " of ".join(filter(None, asked))
        parts = [f"there are no samples of {what}" if what else "there are no samples"]
        if isinstance(query.steps, range):
            parts[0] += " in that step" if len(query.steps) == 1 else " in those steps"
        if query.row is not None and self._rows and (query.evaluation or len(self.files) == 1):
            parts.append(f"There are some of {spans('row', self._rows)}")
        if query.row is not None and not query.evaluation:
            visits = self._visits or self._kept.steps_with(query.row, query.dataset)[0]
            parts.append(f"It was trained on at {spans('step', visits) if visits else 'no step'}")
        if not (query.evaluation or self._run.spec.get("output", {}).get("saveRollouts")):
            parts.append(KEEP_ALL)
        return ". ".join(parts)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))
