"""Reads a manifest, and accepts just what the API server would."""

import difflib
import json
import math
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from rljob.api import kubeyaml
from rljob.api.base import Message, Rule, Section
from rljob.api.errors import JobError
from rljob.api.reasons import Reason
from rljob.api.schema import ANYTHING, Schema, structural
from rljob.api.spec import Spec

GROUP = "rljob.dev"
VERSION = "v1alpha1"
KIND = "RLJob"
ARCHIVE = "rljob-code.tar.gz"
"""The key under which `rljob submit` puts a whole folder in the ConfigMap `code.configMap`."""

NAME = "^[a-z]([-a-z0-9]*[a-z0-9])?$"  # as for a Service
MAX_NAME = 52 - len("-inference")  # a longer StatefulSet's name does not fit its revision label
FREE = {ANYTHING: True}


class Metadata(Message):
    name: str
    namespace: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class RLJob(Section):
    api_version: Literal["rljob.dev/v1alpha1"]
    kind: Literal["RLJob"]
    metadata: Metadata
    spec: Spec

    rules = (
        Rule(
            f"size(self.metadata.name) <= {MAX_NAME} && self.metadata.name.matches('{NAME}')",
            lambda self: (
                len(self.metadata.name) <= MAX_NAME and bool(re.fullmatch(NAME, self.metadata.name))
            ),
            f"metadata.name must be at most {MAX_NAME} lower-case letters, digits and hyphens, "
            "start with a letter and not end with a hyphen",
        ),
    )


def load(path: Path) -> RLJob:
    """The one RLJob in a YAML or JSON file, which may hold other objects too."""
    return read(path)[0]


def read(path: Path) -> tuple[RLJob, list[dict[str, Any]]]:
    """The RLJob, and every object in the file as it is written there."""
    try:
        objects = list(_objects(kubeyaml.documents(path.read_bytes())))
        jobs = [found for found in objects if found.get("kind") == KIND]
        if len(jobs) == 1:
            return parse(jobs[0]), objects
        problem: str | None = f"needs one object with `kind: {KIND}`, has {len(jobs)}"
    except OSError as error:
        problem = error.strerror
    except yaml.YAMLError as error:
        problem = "not valid YAML: " + " ".join(re.sub(r'in "<.*?>",', "at", str(error)).split())
    except (TypeError, ValueError) as error:  # an explicit tag on a value that does not fit it
        problem = f"not valid YAML: {error}"
    except JobError as error:
        problem = error.message
    raise JobError(Reason.INVALID_MANIFEST, f"{path}: {problem}")


def parse(document: dict[str, Any]) -> RLJob:
    problems: list[str] = []
    document = {key: value for key, value in document.items() if key != "status"}
    try:
        text = json.dumps(_pruned(document, _schema(), "", problems))
        job = RLJob.model_validate_json(text, strict=True, by_alias=True, by_name=False)
    except ValidationError as error:
        problems = problems or list(dict.fromkeys(map(_explain, error.errors())))
    except (TypeError, ValueError, RecursionError) as error:
        problems.append(f"holds a value that JSON cannot: {error}")
    if problems:
        raise JobError(Reason.INVALID_MANIFEST, "; ".join(problems))
    return job


@cache
def _schema() -> Schema:
    return structural(RLJob)


def _objects(documents: list[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if isinstance(document, dict):
            items = document.get("items")
            yield from _objects(items) if isinstance(items, list) else [document]


def _pruned(value: Any, schema: Schema, path: str, problems: list[str]) -> Any:
    """Drops nulls as `kubectl apply` does, and notes what it refuses but pydantic would not."""
    if schema.get(ANYTHING) or path == "metadata":
        schema = {"type": "object", "items": FREE, "additionalProperties": FREE}
    if isinstance(value, list) and "items" in schema:
        return [_pruned(v, schema["items"], f"{path}[{i}]", problems) for i, v in enumerate(value)]
    if isinstance(value, dict) and schema.get("type") == "object":
        known, kept = schema.get("properties", {}), {}
        for key, item in value.items():
            at = f"{path}.{key}".lstrip(".")
            field = known.get(key) or schema.get("additionalProperties")
            if field is None:
                close = difflib.get_close_matches(to_camel(key), known, n=1)
                problems.append(f"{at}: unknown field" + "".join(f" (try {c})" for c in close))
            elif item is not None:
                kept[key] = _pruned(item, field, at, problems)
        return kept
    if isinstance(value, float) and not math.isfinite(value):
        problems.append(f"{path}: must be a finite number")
        return None
    # In Go, `\w` and `\d` are ASCII only.
    if isinstance(value, str) and not re.search(schema.get("pattern", ""), value, re.ASCII):
        problems.append(f"{path}: {value!r} should match {schema['pattern']}")
    return value


def _explain(error: ErrorDetails) -> str:
    steps = (step for step in error["loc"] if not str(step).startswith("constrained-"))
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    message = error["msg"].removeprefix("Value error, ")
    if not isinstance(error["input"], dict | list):
        message += f" (got {json.dumps(error['input'], ensure_ascii=False)[:80]})"
    return f"{path[1:]}: {message}" if path else message
