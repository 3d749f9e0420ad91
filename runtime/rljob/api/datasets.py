"""The parts of the spec that name data: prompts, demonstrations and held-out sets."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from rljob.api.base import Rule, Section

Name = Annotated[str, Field(max_length=63, pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")]
Function = Annotated[str, Field(max_length=256, pattern=r"^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$")]
Label = Annotated[str, Field(min_length=1, max_length=256)]
Source = Annotated[str, Field(min_length=1, max_length=4096)]
SOURCE_FIELDS = {"config", "revision", "transform"}


class DatasetOverrides(Section):
    source: Source | None = None
    """As in `dataset`. Another source does not inherit `config` and `revision`."""
    config: Label | None = None
    """As in `dataset`."""
    revision: Label | None = None
    """As in `dataset`."""
    split: Label | None = None
    """As in `dataset`."""
    prompt_column: Label | None = None
    """As in `dataset`."""
    image_column: str | None = Field(default=None, max_length=256)
    """As in `dataset`."""
    format: Literal["Chat", "Raw"] | None = None
    """As in `dataset`."""
    system_prompt: str | None = Field(default=None, max_length=65536)
    """As in `dataset`."""
    transform: Function | None = None
    """As in `dataset`."""

    def over(self, training: "Dataset") -> "Dataset":
        """This set, with what it leaves out taken from the training set."""
        shared = set(PromptOverrides.model_fields)
        own = self.model_dump(include=shared, exclude_none=True, by_alias=False)
        if training.source and self.source not in (None, training.source):
            own = {"config": None, "revision": None} | own
        return training.model_copy(update=own | {"mix": None})


class PromptOverrides(DatasetOverrides):
    answer_column: Label | None = None
    """As in `dataset`."""


class MixPart(PromptOverrides):
    name: Name
    """The name of this dataset in metrics and records."""
    source: Source
    """As in `dataset`."""
    weight: float = Field(default=1, gt=0, le=1e6)
    """Its share of the prompts is this, divided by the sum of all weights."""
    rewards: list[Name] | None = Field(default=None, max_length=32)
    """The names of the rewards that score it. By default all do."""


class Dataset(Section):
    source: Source | None = None
    """A hub id, or a file, folder or URL of JSON Lines, JSON, CSV, TSV or Parquet.
    A relative path starts at `code`."""
    config: Label | None = None
    """The configuration of a hub dataset."""
    revision: Label | None = None
    """A branch, tag or commit of a hub dataset."""
    split: Label = "train"
    """The split of a hub dataset, or a word in the names of the files to read from a folder."""
    prompt_column: Label = "prompt"
    """The column with the prompt: text, or a list of chat messages. Dots reach into a column."""
    answer_column: Label = "answer"
    """The column that rewards compare with. It need not exist. Dots reach into a column."""
    image_column: str | None = Field(default=None, max_length=256)
    """The column with a row's picture or pictures. By default `images` or `image`, if it holds
    pictures. An empty name means none."""
    format: Literal["Chat", "Raw"] = "Chat"
    """Chat wraps text in the model's chat template. Raw sends it as it is."""
    system_prompt: str = Field(default="", max_length=65536)
    """A system message to put before each chat prompt that has none."""
    transform: Function | None = None
    """Your function, as `module:name`: a row in; new columns, or None to drop the row, out."""
    curriculum: Literal["Uniform", "Adaptive"] = "Uniform"
    """Uniform samples every row in each epoch. Adaptive skips rows that lately gave no signal,
    so a step may sample only half of its prompts. It tries each row at least every 16 epochs."""
    mix: list[MixPart] | None = Field(default=None, min_length=1, max_length=16)
    """Several datasets, in place of `source`. Each inherits what it leaves out from `dataset`."""

    rules = (
        Rule(
            "!has(self.source) || !has(self.mix)",
            lambda self: self.source is None or self.mix is None,
            "dataset takes source or mix, not both",
        ),
        Rule(
            "!has(self.mix) || self.mix.all(a, self.mix.exists_one(b, a.name == b.name))",
            lambda self: len({one.name for one in self.mix or ()}) == len(self.mix or ()),
            "each of mix needs a name of its own",
        ),
        Rule(
            "self.format == 'Chat' || self.systemPrompt == ''",
            lambda self: self.format == "Chat" or not self.system_prompt,
            "systemPrompt needs format: Chat",
        ),
    )


class Demonstrations(DatasetOverrides):
    source: Source
    """As in `dataset`. Another source does not inherit `config`, `revision` and `transform`."""
    completion_column: Label = "completion"
    """The column with what the model is to answer to the prompt: text, or a list of messages."""
    messages_column: Label = "messages"
    """The column with a whole chat, for rows that have no completion."""
    tools_column: Label = "tools"
    """The column with the schemas of the chat's tools. It need not exist."""

    def over(self, training: Dataset) -> Dataset:
        """These rows, rendered as the training set's prompts are."""
        dataset = super().over(training)
        if self.source == training.source:
            return dataset
        return dataset.model_copy(update=self.model_dump(include=SOURCE_FIELDS, by_alias=False))


class EvaluationSet(PromptOverrides):
    name: Name
    """The name of this set in the status and in metrics."""
    max_prompts: int | None = Field(default=None, ge=1, le=10_000_000)
    """Only this many rows, from the start, are used. By default all are."""
    samples_per_prompt: int = Field(default=1, ge=1, le=256)
    """The attempts at each prompt: the k of pass@k."""
    temperature: float = Field(default=0, ge=0, le=2)
    """The sampling temperature. 0 always takes the likeliest token."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """As in `rollout`, and by default the same."""
    top_k: int | None = Field(default=None, ge=1, le=1_000_000)
    """As in `rollout`, and by default the same."""
    max_tokens: int | None = Field(default=None, ge=1, le=10_000_000)
    """As in `rollout`, and by default the same."""
    rewards: list[Name] | None = Field(default=None, max_length=32)
    """The names of the rewards that score it. By default all do."""
    pass_reward: float = Field(default=1, ge=-1e9, le=1e9)
    """The reward from which a sample counts as a pass, for pass@k."""
    pass_on: Name | None = None
    """The reward, by name, whose own unweighted score must reach `passReward`. By default the
    weighted sum of all must, which a bonus for format may do with a wrong answer."""

    rules = (
        Rule(
            "self.samplesPerPrompt == 1 || self.temperature > 0.0",
            lambda self: self.samples_per_prompt == 1 or self.temperature > 0,
            "samplesPerPrompt over 1 needs a temperature over 0",
        ),
        Rule(
            "!has(self.rewards) || !has(self.passOn) || self.passOn in self.rewards || "
            "self.passOn in ['environment', 'agent']",
            lambda self: (
                self.rewards is None
                or self.pass_on in (None, *self.rewards, "environment", "agent")
            ),
            "passOn must be one of this set's rewards",
        ),
    )

    def passes(self, total: float | None, parts: Mapping[str, float]) -> bool | None:
        """Whether a sample with these rewards passes, or None if the deciding one is missing."""
        deciding = parts.get(self.pass_on) if self.pass_on and total is not None else total
        return None if deciding is None else deciding >= self.pass_reward


class Evaluation(Section):
    every_steps: int = Field(default=20, ge=1, le=10_000_000)
    """The steps between evaluations. There is also one before the first step."""
    datasets: list[EvaluationSet] = Field(min_length=1, max_length=8)
    """The held-out sets. Each inherits what it leaves out from `dataset`."""
    standalone: bool = False
    """Whether the job only evaluates, with no learner and so no trainer GPU. Replicas are given
    the weights of `checkpoint.resumeFrom` or `lora.initFrom`, and are not verified."""

    rules = (
        Rule(
            "self.datasets.all(a, self.datasets.exists_one(b, a.name == b.name))",
            lambda self: len({one.name for one in self.datasets}) == len(self.datasets),
            "each of datasets needs a name of its own",
        ),
    )
