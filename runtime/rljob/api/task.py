"""The parts of the spec that describe the user's task."""

from typing import Literal

from pydantic import Field

from rljob.api.base import Rule, Section

FUNCTION = r"^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$"


class Dataset(Section):
    source: str = Field(min_length=1, max_length=1024)
    """A hub id or a file. A relative path starts at `code`."""
    config: str | None = Field(default=None, max_length=256)
    """The configuration of a hub dataset."""
    revision: str | None = Field(default=None, max_length=256)
    """A branch, tag or commit of a hub dataset."""
    split: str = Field(default="train", min_length=1, max_length=256)
    """The split of a hub dataset."""
    prompt_column: str = Field(default="prompt", min_length=1, max_length=256)
    """The column with the prompt: text, or a list of chat messages."""
    answer_column: str = Field(default="answer", min_length=1, max_length=256)
    """The column that built-in rewards compare with. It need not exist otherwise."""
    format: Literal["Chat", "Raw"] = "Chat"
    """Chat wraps text in the model's chat template. Raw sends it as it is."""
    system_prompt: str = Field(default="", max_length=65536)
    """A system message to put before each chat prompt that has none."""


class Code(Section):
    config_map: str = Field(min_length=1, max_length=253)
    """A ConfigMap whose keys are your files. `rljob run` uses the manifest's folder instead."""


class Reward(Section):
    name: str = Field(max_length=63, pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")
    """The name of this reward in metrics and messages."""
    builtin: Literal["exact"] | None = None
    """A reward that needs no code."""
    function: str | None = Field(default=None, max_length=256, pattern=FUNCTION)
    """Your own function in `code`, as `module:name`."""
    weight: float = Field(default=1, ge=-1e6, le=1e6)
    """This reward's weight in the sum."""
    timeout_seconds: int = Field(default=60, ge=1, le=86400)
    """How long one call may take. After that its samples count as unscored."""

    rules = (
        Rule(
            "has(self.builtin) != has(self.function)",
            lambda self: (self.builtin is None) != (self.function is None),
            "a reward needs exactly one of builtin and function",
        ),
    )
