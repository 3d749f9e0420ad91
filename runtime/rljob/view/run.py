"""A run, as read from the files of its folder."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import msgspec

from rljob.api.status import EvaluationStatus, Status, WarmStartStatus
from rljob.core.errors import JobError, Reason
from rljob.store.layout import (
    EVALUATION_FILES,
    EVALUATION_JSON,
    METRICS,
    SAMPLES,
    SPEC,
    STATUS,
    WARM_START,
    is_evaluation_file,
)
from rljob.store.samples import SavedSample
from rljob.view.curves import Column, ColumnCache

FILES = (STATUS, SPEC, METRICS, WARM_START, SAMPLES, EVALUATION_FILES)
"""The files that a view is made from."""
T = TypeVar("T")


class StepLines:
    """The lines of a file that grows by steps. Each is parsed only once."""

    def __init__(self) -> None:
        self._text, self._parsed = b"", 0
        self._steps: list[dict[str, Any]] = []
        self.columns = ColumnCache()

    def parse(self, text: bytes) -> list[dict[str, Any]]:
        if text is not self._text:
            if not text.startswith(self._text):  # a resume has cut it back
                self._text, self._parsed, self._steps = b"", 0, []
            self._steps += _lines(dict[str, Any])(text[self._parsed :])
            self._text, self._parsed = text, text.rfind(b"\n") + 1
        return self._steps


@dataclass(frozen=True)
class History:
    """What is parsed already, for a view that follows a run."""

    steps: StepLines = field(default_factory=StepLines)
    warm_start: StepLines = field(default_factory=StepLines)
    results: Callable[[bytes], list[EvaluationStatus]] = field(
        default_factory=lambda: functools.cache(EVALUATION_JSON.validate_json)
    )


@dataclass(frozen=True)
class Run:
    """All that the views show of a run."""

    name: str
    status: Status
    spec: dict[str, Any]
    steps: list[dict[str, Any]]
    """The metrics of each step."""
    warm_start: list[dict[str, Any]]
    """The metrics of each supervised step."""
    evaluations: list[EvaluationStatus]
    """The results of each evaluation, oldest first."""
    samples: list[SavedSample]
    history: History = field(default_factory=History, repr=False, compare=False)

    @classmethod
    def load(
        cls,
        name: str,
        files: Mapping[str, bytes],
        status: Status | None = None,
        history: History | None = None,
    ) -> Self:
        """Parse those of FILES that exist. A `status` replaces the stored one."""

        def read(path: str, parse: Callable[[bytes], T], missing: bytes) -> T:
            try:
                return parse(files.get(path, missing))
            except (ValueError, msgspec.DecodeError) as problem:
                message = f"{path} of {name} is damaged: {str(problem).splitlines()[0]}"
                raise JobError(Reason.INVALID_RUN, message) from None

        results, history = sorted(filter(is_evaluation_file, files)), history or History()
        return cls(
            name=name,
            status=status or read(STATUS, Status.model_validate_json, b"{}"),
            spec=read(SPEC, _spec, b"{}"),
            steps=read(METRICS, history.steps.parse, b""),
            warm_start=read(WARM_START, history.warm_start.parse, b""),
            evaluations=[one for path in results for one in read(path, history.results, b"")],
            samples=read(SAMPLES, _lines(SavedSample), b""),
            history=history,
        )

    @property
    def metrics(self) -> Column:
        """The steps, by column."""
        return self.history.steps.columns.of(self.steps)

    @property
    def warm_start_metrics(self) -> Column:
        return self.history.warm_start.columns.of(self.warm_start)

    @property
    def max_staleness(self) -> int:
        match self.spec:
            case {"sync": {"maxStaleness": int(bound)}}:
                return bound
        return 0

    @property
    def total_steps(self) -> int | None:
        done, _, total = self.status.progress.partition("/")
        if done.isdecimal() and total.isdecimal():  # else it counts the warm start's steps
            return int(total)
        match self.spec:  # the first steps may come before the first status
            case {"training": {"steps": int(steps)}}:
                return steps
        return None

    @property
    def total_warm_start_steps(self) -> int | None:
        if self.status.warm_start:
            return self.status.warm_start.steps
        match self.spec:
            case {"warmStart": {"steps": int(steps)}}:
                return steps
        return None

    @property
    def current_warm_start(self) -> WarmStartStatus | None:
        """The warm start, while it lasts or if no steps follow it. It is then the progress."""
        warm = self.status.warm_start
        if not warm or self.status.step:  # a run that is resumed after a step leaves it out
            return None
        return warm if not warm.done or self.total_steps == 0 else None

    @property
    def only_evaluates(self) -> bool:
        return self.total_steps == 0 and not self.total_warm_start_steps

    def extremes(self, count: int) -> dict[str, list[SavedSample]]:
        """The best, the worst and the other samples: at most `count` each, the newer among equals.

        The best lie in the upper half of their dataset's range of rewards, or of the whole run's if
        that dataset's are all equal. If the run's are too, none is the worst.
        """
        distinct = {repr((one.prompt, one.completion, one.reward)): one for one in self.samples}
        newest = sorted(distinct.values(), key=lambda sample: -sample.step)
        scored = [sample for sample in newest if sample.reward is not None]
        rewards = defaultdict(list)
        for sample in scored:
            rewards[sample.dataset].append(sample.reward or 0)
        every = [sample.reward or 0 for sample in scored]
        among = {dataset: own if len(set(own)) > 1 else every for dataset, own in rewards.items()}
        ranges = {dataset: (min(some), max(some)) for dataset, some in among.items()}

        def height(sample: SavedSample) -> float:
            least, most = ranges[sample.dataset]
            return ((sample.reward or 0) - least) / (most - least) if most > least else 1

        best = sorted((one for one in scored if height(one) >= 0.5), key=height, reverse=True)
        worst = sorted((one for one in scored if height(one) < 0.5), key=height)
        others = [sample for sample in newest if sample.reward is None]
        groups = {
            "Best": best[:count],
            "Worst": worst[:count],
            "Without a reward": [sample for sample in others if not sample.error][:count],
            "Not scored": [sample for sample in others if sample.error][:count],
        }
        return {title: samples for title, samples in groups.items() if samples}


def _spec(text: bytes) -> dict[str, Any]:
    return msgspec.convert(json.loads(text), dict[str, Any])  # msgspec refuses a lone surrogate


def _lines(kind: type[T]) -> Callable[[bytes], list[T]]:
    """A parser of JSON lines. It leaves out a last line that is still being written."""
    return lambda data: msgspec.json.Decoder(kind).decode_lines(data[: data.rfind(b"\n") + 1])
