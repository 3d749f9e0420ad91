"""The parts of the spec that describe the user's code, rewards and environment."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rljob.api.base import Rule, Section
from rljob.api.datasets import Dataset as Dataset
from rljob.api.datasets import Evaluation as Evaluation
from rljob.api.datasets import EvaluationSet as EvaluationSet
from rljob.api.datasets import Function as Function
from rljob.api.datasets import Label as Label
from rljob.api.datasets import Name as Name
from rljob.api.datasets import Source as Source

Address = Annotated[str, Field(max_length=4096, pattern=r"^https?://[^\s/]\S*$")]
Variable = Annotated[str, Field(max_length=256, pattern=r"^[A-Za-z_]\w*$")]
Requirement = Annotated[str, Field(max_length=1024, pattern=r"^[^-\s]")]


class Code(Section):
    config_map: str | None = Field(default=None, min_length=1, max_length=253)
    """A ConfigMap whose keys are your files. `rljob submit` and `rljob run` use the manifest's
    folder instead."""
    url: str | None = Field(default=None, max_length=4096, pattern=r"^[a-z][a-z0-9]*://.+$")
    """A tar or zip archive of your files, such as `https://...` or `s3://...`."""
    requirements: list[Requirement] = Field(default=[], max_length=128)
    """Packages that pip installs for your code when the trainer starts."""

    rules = (
        Rule(
            "!has(self.configMap) || !has(self.url)",
            lambda self: self.config_map is None or self.url is None,
            "code takes configMap or url, not both",
        ),
    )


class Judge(Section):
    base_url: Address = Field(alias="baseURL")
    """A server with the OpenAI API, such as `http://judge/v1`."""
    model: Label
    """The model to ask."""
    prompt: str = Field(max_length=65536, pattern=r"\{completion\}")
    """The question. `{completion}`, `{prompt}`, `{answer}` and `{COLUMN}` are filled in.
    `{images}` shows the judge the episode's pictures."""
    pattern: str | None = Field(default=None, min_length=1, max_length=1024)
    """A regular expression whose last match in the reply is the score. By default, any number."""
    api_key_env: Variable | None = None
    """The variable, from `env`, that holds the API key."""


class Reward(Section):
    name: Name
    """The name of this reward in metrics and messages."""
    builtin: Literal["exact", "math", "regex", "similarity", "length"] | None = None
    """A reward that needs no code."""
    function: Function | None = None
    """Your own function, as `module:name`, with TRL's or verl's parameters."""
    url: Address | None = None
    """A grader service, which gets each sample as JSON and answers with its score."""
    judge: Judge | None = None
    """A language model that scores each sample."""
    api_key_env: Variable | None = None
    """The variable, from `env`, that holds the bearer token for `url`."""
    retries: int = Field(default=3, ge=0, le=100)
    """How often a request to `url` or `judge` is repeated after a fault that may pass."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for the built-in, the function, the grader or the judge's request."""
    extract: str | None = Field(default=None, min_length=1, max_length=1024)
    """A regular expression. Only its last match (its group, if it has one) is scored.
    With no match the score is 0."""
    weight: float = Field(default=1, ge=-1e6, le=1e6)
    """This reward's weight in the sum."""
    timeout_seconds: int = Field(default=60, ge=1, le=86400)
    """How long one call may take. After that its samples count as unscored."""
    concurrency: int = Field(default=16, ge=1, le=4096)
    """The most calls at once. Each call of a function has a process to itself."""
    spread: bool = False
    """Whether those processes are shared out over all the trainer's pods."""

    rules = (
        Rule(
            "[has(self.builtin), has(self.function), has(self.url), has(self.judge)]"
            ".exists_one(given, given)",
            lambda self: [self.builtin, self.function, self.url, self.judge].count(None) == 3,
            "a reward needs exactly one of builtin, function, url and judge",
        ),
        Rule(
            "!has(self.apiKeyEnv) || has(self.url)",
            lambda self: self.api_key_env is None or self.url is not None,
            "apiKeyEnv goes with url; a judge has its own",
        ),
        Rule(
            "self.name != 'environment'",
            lambda self: self.name != "environment",
            "the name environment is kept for the environment's own reward",
        ),
    )

    @property
    def key_variable(self) -> str | None:
        return self.judge.api_key_env if self.judge else self.api_key_env


class EnvironmentSettings(Section):
    factory: Function | None = None
    """What makes each episode's environment, as `module:name`: ours, TRL's or skyrl-gym's."""
    url: str | None = Field(default=None, max_length=4096, pattern=r"^(http|ws)s?://[^\s/]\S*$")
    """An OpenEnv server, in place of `factory`: `http://HOST:8000`, or `ws://HOST:8000/ws`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """The factory's arguments. A skyrl-gym environment gets them as `env_config`, and a server's
    `reset` gets them with the row's columns."""
    max_turns: int = Field(default=8, ge=1, le=10_000)
    """The most turns of the policy in one episode."""
    tool_parser: Literal["hermes", "llama3_json", "qwen3_xml"] = "hermes"
    """The format in which the model calls tools. With `hermes`, Qwen3.5's own is read too."""
    timeout_seconds: int = Field(default=300, ge=1, le=86400)
    """How long an episode may spend in the environment, in all. After that it is unscored."""
    processes: int = Field(default=4, ge=1, le=256)
    """The most processes that hold environments. Each episode has a thread in one of them."""
    spread: bool = False
    """Whether those processes are shared out over all the trainer's pods."""

    rules = (
        Rule(
            "has(self.factory) != has(self.url)",
            lambda self: (self.factory is None) != (self.url is None),
            "environment needs exactly one of factory and url",
        ),
    )


Environment = EnvironmentSettings
"""Its released name."""
