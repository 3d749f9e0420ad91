"""Makes an `Environment` of what was written for TRL or skyrl-gym."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rljob.api.task import EnvironmentSettings
from rljob.core.workspace import accepted, parameters
from rljob.task.data.parts import is_image, is_pil, map_parts, read_file, source_of
from rljob.task.data.rows import Messages, Prompt
from rljob.task.environment import Environment, Step
from rljob.task.environments import toolcalls
from rljob.task.text.messages import is_only_parts, leaves, raw_text

Wait = Callable[[Any], Any]
"""Gives a call's result, awaiting it if it must be."""

SKYRL_REGISTRY = "skyrl_gym:make"
_schemas: dict[Any, dict[str, Any]] = {}


def make(
    factory: Any, settings: EnvironmentSettings, row: dict[str, Any], wait: Wait
) -> tuple[Any, Any]:
    """The user's own object for one episode, and the `Environment` that drives it."""
    args = deepcopy(settings.args)
    if isinstance(factory, list | tuple):
        return None, ToolLoop(None, list(factory), settings.tool_parser, wait)
    if isinstance(factory, dict):
        if (name := row.pop("environment", None)) not in factory:
            raise ValueError(f"the row's environment is {name!r}, not one of {list(factory)}")
        factory = factory[name]
    if settings.factory == SKYRL_REGISTRY:
        own = factory(args.pop("id", None) or row["env_class"], **_for_skyrl(args, row, settings))
    elif parameters(factory)[0] & {"env_config", "extras"}:
        own = factory(**accepted(factory, _for_skyrl(args, row, settings)))
    else:
        own = wait(factory(**args))
    if isinstance(own, Environment):
        return own, own
    if hasattr(own, "init") and hasattr(own, "step"):
        return own, SkyRLGym(own, wait)
    if hasattr(own, "reset"):
        members = inspect.getmembers(type(own), inspect.isfunction)
        names = [n for n, _ in members if n[0] != "_" and n not in ("reset", "get_reward")]
        return own, ToolLoop(own, [getattr(own, n) for n in names], settings.tool_parser, wait)
    raise TypeError(
        f"{type(own).__name__} is not an rljob.task.environment.Environment, "
        "and has neither reset (TRL) nor init and step (skyrl-gym)"
    )


def _for_skyrl(
    args: dict[str, Any], row: dict[str, Any], settings: EnvironmentSettings
) -> dict[str, Any]:
    from omegaconf import OmegaConf  # skyrl-gym requires it

    extras = {"max_turns": settings.max_turns} | {k: v for k, v in row.items() if v is not None}
    return {"env_config": OmegaConf.create(args), "extras": extras}


class SkyRLGym(Environment):
    """Drives an environment from skyrl-gym."""

    def __init__(self, own: Any, wait: Wait) -> None:
        self._own, self._wait = own, wait

    def start(self, prompt: Prompt, row: dict[str, Any]) -> Any:
        return self._wait(self._own.init(prompt))[0]

    def step(self, text: str) -> Step:
        result = self._wait(self._own.step(text))
        metrics = result.get("metadata") or {}
        return Step(result["observations"] or [], result["reward"], result["done"], metrics)

    def finish(self) -> Any:
        return getattr(self._own, "get_metrics", dict)() | {"score": None}

    def close(self) -> Any:
        return getattr(self._own, "close", dict)()


@dataclass(frozen=True)
class ToolStep(Step):
    """A step whose replies the model reads as text, while rewards get any list as it is."""

    results: Messages = field(default_factory=list)


class ToolLoop(Environment):
    """Runs the tools that each turn calls. A turn that calls none ends the episode."""

    def __init__(self, own: Any, tools: list[Any], parser: str, wait: Wait) -> None:
        self._own, self._parser, self._wait = own, parser, wait
        self._tools = {tool.__name__: tool for tool in tools}
        self.tools = [_schema(tool) for tool in tools]
        self._counts = {"toolCalls": 0.0, "toolErrors": 0.0}

    def start(self, prompt: Prompt, row: dict[str, Any]) -> Prompt | None:
        if self._own is None:
            return None
        if (more := self._wait(self._own.reset(**accepted(self._own.reset, row)))) is None:
            return None
        return extended(prompt, _with_pictures(more))

    def step(self, text: str) -> Step:
        try:
            turn = toolcalls.as_message(self._parser, text, self.tools or [])
        except (ValueError, RecursionError) as error:
            return Step([{"role": "tool", "content": self._failed(f"malformed call: {error}")}])
        calls = [call["function"] for call in turn.get("tool_calls", [])]
        replies, results = [], []
        for call in calls:
            result, message = self._run(call), {"role": "tool", "name": call["name"]}
            # Copied now, since the next call may change it.
            kept = str(result)
            if isinstance(result, list) or any(map(is_pil, leaves(result))):
                kept = plain_messages([message | {"content": result}])[0]["content"]
            replies.append(message | {"content": kept if is_only_parts(kept) else str(result)})
            results.append(message | {"content": kept})
        return ToolStep(replies, done=not calls, turn=turn, results=results)

    def finish(self) -> Any:
        reward = self._wait(self._own.get_reward()) if hasattr(self._own, "get_reward") else None
        return self._counts | {"score": reward}

    def _run(self, call: toolcalls.Call) -> Any:
        """Call a tool. As in TRL, its error goes to the policy: most come from the arguments."""
        self._counts["toolCalls"] += 1
        if call["name"] not in self._tools:
            return self._failed(f"Tool {call['name']} not found.")
        try:
            return self._wait(self._tools[call["name"]](**deepcopy(call["arguments"])))
        except Exception as error:
            return self._failed(str(error))

    def _failed(self, problem: str) -> str:
        self._counts["toolErrors"] += 1
        return str({"error": problem})


def extended(prompt: Prompt, more: Any) -> Prompt:
    """The prompt with more text, or more parts, at the end of its last message."""
    if isinstance(prompt, str):
        return prompt + raw_text(more)
    content = prompt[-1]["content"]
    if isinstance(content, list) or isinstance(more, list):
        content, more = _as_parts(content), _as_parts(more)
    return [*prompt[:-1], prompt[-1] | {"content": content + more}]


def plain(value: Any) -> Any:
    """A copy in Python's own types, which any process can load. Other objects become text."""
    if is_image(value) and isinstance(value.get("image"), bytes):
        return {"type": "image", "image": value["image"]}
    if isinstance(value, Mapping):
        keys = (k if isinstance(k, str | int | float | None) else str(k) for k in value)
        return dict(zip(map(plain, keys), map(plain, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, str):
        return str.__str__(value)  # an enum's value, and not its name
    kind = next((kind for kind in (bool, int, float) if isinstance(value, kind)), str)
    return None if value is None else kind(value)


def plain_messages(messages: Messages) -> Messages:
    """The same for messages, whose pictures get their standard form."""
    filled = [
        m | {"content": _with_pictures(m["content"])} if "content" in m else m for m in messages
    ]
    if any(map(is_pil, leaves(placed := map_parts(filled, _picture)))):
        raise TypeError("a picture within other data would be lost: list it beside the texts")
    return list(plain(placed))


def _with_pictures(content: Any) -> Any:
    """Make parts of a PIL image, or of a list that has such images among its texts."""
    items = content if isinstance(content, list | tuple) else [content]
    if not any(is_pil(item.get("image") if is_image(item) else item) for item in items):
        return content
    items = [{"type": "image", "image": item} if is_pil(item) else item for item in items]
    return [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]


def _picture(value: Any) -> dict[str, Any]:
    """A picture's part. A file is read now, as the next step may write another in its place."""
    source = source_of(value)
    is_path = isinstance(source, str) and "://" not in source
    return {"type": "image", "image": read_file(Path(str(source))) if is_path else source}


def _as_parts(content: Any) -> Any:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _schema(tool: Any) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    # Not the tool itself, which each episode binds anew, nor its code, which a decorator shares.
    key = tool.__name__, tool.__doc__, str(inspect.signature(tool))
    if key not in _schemas:
        _schemas[key] = get_json_schema(tool)
    return _schemas[key]
