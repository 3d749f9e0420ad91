"""The samples that a run has kept, and the files that they are in."""

from dataclasses import dataclass
from typing import Any

import msgspec

from rljob.store.layout import EVALUATION, GROUPS, ROLLOUTS, evaluated_set_of, step_of
from rljob.store.reader import FolderReader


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
        return not self.path.startswith(GROUPS)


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
