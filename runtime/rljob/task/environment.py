"""The protocol of multi-turn tasks. This is the one module that a user's code may import."""

from dataclasses import dataclass, field
from typing import Any

from rljob.task.data.rows import Prompt

__all__ = ["Environment", "Prompt", "Step"]


@dataclass(frozen=True)
class Step:
    """The environment's answer to one turn."""

    reply: Prompt = ""
    """What the policy sees next: messages, or text or a PIL image, which come as the user's."""
    reward: float | None = None
    """Added to the episode's reward."""
    done: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    restart: bool = False
    """Whether `reply` is the whole next prompt, such as a summary, in place of all before it."""
    turn: dict[str, Any] | None = None
    """The policy's turn as rewards should see it, such as a message with `tool_calls`."""


class Environment:
    """Answers the policy in one episode, on a thread of its own. Any method may be `async`."""

    tools: list[dict[str, Any]] | None = None
    """JSON schemas for the chat template."""

    def start(self, prompt: Prompt, row: dict[str, Any]) -> Any:
        """Return the first prompt, or None to keep this one."""

    def step(self, text: str) -> Any:
        """Answer the policy's turn with a `Step`."""
        raise NotImplementedError("an Environment needs a step method")

    def finish(self) -> Any:
        """After the last turn, return any more reward, or a dict of `score` and metrics."""

    def close(self) -> Any:
        """Free what it holds, however the episode ended."""
