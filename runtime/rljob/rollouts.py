"""The public names of what passes between generation, the task and the learner."""

from rljob.core.types import (
    Episode,
    Group,
    Logprobs,
    Policy,
    Request,
    Routing,
    Sample,
    SkipRow,
    Tokens,
    Transition,
)

__all__ = [
    *("Episode", "Group", "Logprobs", "Policy", "Request", "Routing", "Sample", "SkipRow"),
    *("Tokens", "Transition"),
]
