"""What a reward is given, and what it gives back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rljob.api.task import Reward
from rljob.core.errors import JobError, Reason
from rljob.core.inputs import Image
from rljob.task.data.rows import Prompt

LARGEST = 1e30
"""Advantages are float32. Below this, none overflows, whatever the rewards' weights."""
CELL_CHARACTERS = 4000


@dataclass(frozen=True)
class Transcript:
    """One episode, as rewards see it."""

    prompt: Prompt
    completion: Prompt
    """All that followed the prompt, in the prompt's form."""
    text: str
    """The policy's last turn."""
    tokens: NDArray[np.int32]  # not `Tokens`, whose module would slow each worker's start
    """All that the policy sampled."""
    version: int
    environment: bytes = b""
    """A pickled copy of the environment as the episode left it."""
    extracted: bool = False
    """Whether the text stands for what `extract` found, as in a trial of the rewards."""
    images: tuple[Image, ...] = ()
    """All the pictures in its prompt and its completion."""


@dataclass(frozen=True)
class Score:
    """One reward's result for one episode."""

    value: float | None = None
    """None if the reward does not apply, or failed."""
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    unreachable: bool = False
    """Whether the error is that a grader or judge took no connection."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Its cells of the columns that were given to TRL's `log_extra`."""


def as_completion(text: str, chat: bool) -> Prompt:
    """One turn as rewards get it: a message in a chat, and else text."""
    return [{"role": "assistant", "content": text}] if chat else text


def invalid(reward: Reward, problem: str) -> JobError:
    return JobError(Reason.INVALID_REWARD, f"reward {reward.name}: {problem}")


def number(value: Any) -> float | None:
    """A float from any numeric type, or None if it is too large. "1" is not a number."""
    if isinstance(value, str | bytes):
        return None
    try:
        return float(value) if math.isfinite(value) and abs(float(value)) <= LARGEST else None
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def numbers(values: Mapping[Any, Any]) -> dict[str, float]:
    """The entries that are numbers, under names that JSON can carry."""
    found = {str(key).encode(errors="replace").decode(): number(v) for key, v in values.items()}
    return {name: value for name, value in found.items() if value is not None}


def cell(value: Any) -> Any:
    """A value for a table: None, a truth value, a number or else text, cut to a readable size."""
    if value is None or isinstance(value, bool | np.bool_):
        return None if value is None else bool(value)
    if (found := number(value)) is not None:
        return int(value) if isinstance(value, int | np.integer) else found
    return str(value)[:CELL_CHARACTERS]


def to_score(result: Any) -> Score:
    """Read what user code returned: a number, None, or a dict with `score` and metrics."""
    metrics = {}
    if isinstance(result, Mapping) and "score" in result:
        metrics = numbers({key: value for key, value in result.items() if key != "score"})
        result = result["score"]
    if result is None:
        return Score(None, metrics)
    if isinstance(result, Mapping):
        return Score(error=f"returned {result!r:.80}, which has no `score` that is a number")
    if (value := number(result)) is None:
        problem = f"is not a finite number between {-LARGEST:.2g} and {LARGEST:.2g}"
        return Score(error=f"returned {result!r:.80}, which {problem}")
    return Score(value, metrics)
