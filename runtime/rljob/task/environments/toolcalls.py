"""Finds tool calls in a turn's text. The parsers have the names that vLLM gives these formats."""

import json
import re
from typing import Any

from rljob.task.text.reasoning import split_thinking

Call = dict[str, Any]
"""A tool call, with `name` and `arguments`."""
Schemas = list[dict[str, Any]]

TAGGED = re.compile(r"\n?<tool_call>(.*?)(?:</tool_call>\s*|\Z)", re.DOTALL)
FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def parse(parser: str, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """The text without its thinking and calls, and the calls. A malformed one is a ValueError."""
    return PARSERS[parser](split_thinking(text)[1], schemas)


def as_message(parser: str, text: str, schemas: Schemas) -> dict[str, Any]:
    """The turn as TRL gives it to rewards."""
    content, calls = parse(parser, text, schemas)
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if thought := split_thinking(text)[0]:
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def _json_call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError('a call is a JSON object with "name" and "arguments"')
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError('"arguments" must be a JSON object')
    return {"name": value["name"], "arguments": arguments}


def hermes(text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    return TAGGED.sub("", text), [_json_call(json.loads(body)) for body in TAGGED.findall(text)]


def llama3_json(text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    rest, calls = text.strip(), []
    while re.match(r'\{\s*"(name|type)"', rest):
        value, end = json.JSONDecoder().raw_decode(rest)
        calls.append(_json_call(value))
        rest = rest[end:].lstrip("; \n")
    return rest, calls


def qwen3_xml(text: str, schemas: Schemas) -> tuple[str, list[Call]]:
    declared = {s["function"]["name"]: s["function"]["parameters"]["properties"] for s in schemas}
    calls = []
    for body in TAGGED.findall(text):
        if body.lstrip().startswith("{"):  # a model of this family may be tuned to call as hermes
            calls.append(_json_call(json.loads(body)))
            continue
        if not (function := FUNCTION.fullmatch(body)):
            raise ValueError("a call is <function=NAME>...</function>")
        kinds = declared.get(function[1], {})
        arguments = {
            name: _typed(value, kinds.get(name, {}).get("type", "string"))
            for name, value in PARAMETER.findall(function[2])
        }
        calls.append({"name": function[1], "arguments": arguments})
    return TAGGED.sub("", text).strip(), calls


def _typed(value: str, kind: str | list[str]) -> Any:
    """Give an argument its schema's type, which alone tells "007" from 7."""
    if "string" in kind:
        return value
    return json.loads(value.lower() if kind == "boolean" else value)


PARSERS = {parser.__name__: parser for parser in (hermes, llama3_json, qwen3_xml)}
