"""Refuses a manifest that is too large or too deep, before it can cost time or memory."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rljob.api import kubeyaml, limits
from rljob.api.errors import JobError
from rljob.api.reasons import Reason

TOO_DEEP = f"is nested more than {limits.MANIFEST_DEPTH} deep, which is the limit"
TOO_MANY = f"has more than {limits.MANIFEST_VALUES:,} values, which is the limit"
TOO_LONG = f"is larger than {limits.in_mib(limits.MANIFEST_BYTES)}, which is the limit"
REMEDY = "Put data in files of its own"


def documents(path: Path) -> list[Any]:
    """The documents of a JSON or YAML file that is within the limits."""
    with path.open("rb") as file:
        return documents_in(file.read(limits.MANIFEST_BYTES + 1))


def documents_in(data: bytes) -> list[Any]:
    if len(data) > limits.MANIFEST_BYTES:
        raise _refuse(f"{TOO_LONG}. {REMEDY}")
    try:
        check(json.loads(data))
    except RecursionError:
        raise _refuse(TOO_DEEP) from None
    except ValueError:
        try:
            _check_yaml(data)
        except yaml.scanner.ScannerError as error:  # libyaml looks ahead, and has a limit too
            raise (_refuse(TOO_DEEP) if "nesting depth" in str(error) else error) from None
    return kubeyaml.documents(data)


def check(document: Any) -> None:
    """Refuse a parsed document with too many values or levels. A map's keys are values too."""
    values = 1
    for depth, level in enumerate(limits.levels(document), 1):
        values += sum(len(one) * (2 if isinstance(one, dict) else 1) for one in level)
        if depth > limits.MANIFEST_DEPTH:
            raise _refuse(TOO_DEEP)
        if values > limits.MANIFEST_VALUES:
            raise _refuse(f"{TOO_MANY}. {REMEDY}")


@dataclass
class _Size:
    """Of a YAML node, with its aliases expanded."""

    values: int = 1
    text: int = 0
    depth: int = 0
    complete: bool = True


def _check_yaml(data: bytes) -> None:
    """Measure the parser's events. Building nodes from them would overflow libyaml's stack."""
    anchors: dict[str | None, _Size] = {}
    parents, total = [_Size()], _Size(values=0)
    for event in kubeyaml.events(data):
        if isinstance(event, yaml.CollectionEndEvent):
            node = parents.pop()
            node.complete = True
        elif isinstance(event, yaml.NodeEvent):
            line = f"line {event.start_mark.line + 1 if event.start_mark else 1}"
            node = _node(event, anchors)
            if isinstance(event, yaml.AliasEvent) and not node.complete:
                raise _refuse(f"{line}: *{event.anchor} holds itself, which JSON cannot")
            total.values, total.text = total.values + node.values, total.text + node.text
            if problem := _excess(total, len(parents) - 1 + node.depth):
                raise _refuse(f"by {line}, with any aliases expanded, it {problem}")
        else:
            continue
        if node.complete:
            parent = parents[-1]
            parent.values, parent.text = parent.values + node.values, parent.text + node.text
            parent.depth = max(parent.depth, node.depth + 1)
        else:
            parents.append(node)


def _node(event: yaml.NodeEvent, anchors: dict[str | None, _Size]) -> _Size:
    if isinstance(event, yaml.AliasEvent):
        return anchors.get(event.anchor, _Size())  # the loader names one that is undefined
    is_scalar = isinstance(event, yaml.ScalarEvent)
    node = _Size(text=len(getattr(event, "value", "")), depth=not is_scalar, complete=is_scalar)
    anchors[event.anchor] = node
    return node


def _excess(total: _Size, depth: int) -> str | None:
    if depth > limits.MANIFEST_DEPTH:
        return TOO_DEEP
    if total.values > limits.MANIFEST_VALUES:
        return TOO_MANY
    return TOO_LONG if total.text > limits.MANIFEST_BYTES else None


def _refuse(problem: str) -> JobError:
    return JobError(Reason.INVALID_MANIFEST, problem)
