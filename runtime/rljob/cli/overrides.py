"""`--set PATH=VALUE`: changes to a manifest's spec, given on the command line."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic.alias_generators import to_camel

from rljob.api import manifest as manifests
from rljob.api.manifest import RLJob, size
from rljob.api.schema import Schema
from rljob.core.errors import JobError, Reason
from rljob.core.redact import MASK, SECRET, names_secret, redact
from rljob.core.text import clip

WORD, BRACKETS = r"[^.\[\]=\s]+", r"\[[^\[\]]+\]"
ASSIGNMENT = re.compile(rf"\s*({WORD}(?:\.{WORD}|{BRACKETS})*)\s*=(.*)", re.DOTALL)
QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*')"""
NULLS = ("null", "Null", "NULL", "~")
HOLDS_SECRET = re.compile(rf"""(?:{SECRET}|\bvalue)["']?\s*:|--[\w-]*{SECRET}\b""", re.IGNORECASE)
"""A map with a secret or a variable's value, or a flag that takes a secret."""
ECHO = re.compile(rf""" \(got .*?\)(?=; |$)|{QUOTED} (?=should match)|(?<=not valid YAML): .*""")
"""Where an error quotes a value."""


@dataclass(frozen=True)
class Override:
    """A new value for a field of the spec, as it was typed."""

    path: str
    text: str
    flag: str = "--set"

    @classmethod
    def parse(cls, argument: str, flag: str = "--set") -> Self:
        if not (match := ASSIGNMENT.fullmatch(argument)):
            problem = "write PATH=VALUE, such as training.learningRate=3e-5"
            path, sign, text = [*re.split(r"([=:\s])", argument.strip(), maxsplit=1), "", ""][:3]
            shown = redact(path + sign + (text and cls(path, text).shown))
            raise _invalid(f"{flag} {clip(shown, 120)}: {problem}")
        return cls(match[1].removeprefix("spec."), match[2], flag)

    def __str__(self) -> str:
        return f"{self.flag} {self.path}={clip(self.shown, 80)}"

    @property
    def shown(self) -> str:
        """The text, without what may be a secret."""
        keys = self.keys
        # A flag's value may be a key, and the flag is not in sight.
        is_argument = re.search(r"\b(args|command)\W\d+\]?$", self.path) and self.text[:2] != "--"
        is_secret = is_argument or {"env", "value"} & {*keys} or any(map(names_secret, keys))
        return MASK if is_secret or HOLDS_SECRET.search(self.text) else redact(self.text)

    @property
    def keys(self) -> list[str]:
        """The steps of the path. `a.0`, `a[0]`, `a.name` and `a[name]` all lead into a list."""
        return [key.strip("[]") for key in re.findall(f"{WORD}|{BRACKETS}", self.path)]

    @property
    def is_choice(self) -> bool:
        """Whether the text is one of the few values that its field takes."""
        schema = manifests.job_schema()["properties"]["spec"]
        for key in self.keys:
            schema = schema.get("items") or schema.get("properties", {}).get(key, {})
        return self.text in schema.get("enum", ())

    def apply(self, spec: dict[str, Any]) -> dict[str, Any]:
        """A copy of `spec` with this value. Only the path is checked, and not the value."""
        schema = manifests.job_schema()["properties"]["spec"]
        try:
            return dict(_put(spec, schema, "spec", self.keys, self.text))
        except JobError as error:
            raise _invalid(f"{self}: {_discreet(error.message, [self])}") from None


def apply_overrides(spec: dict[str, Any], arguments: Iterable[str]) -> dict[str, Any]:
    """A copy of `spec` with each `PATH=VALUE` applied in turn. `override_job` also checks it."""
    for argument in arguments:
        spec = Override.parse(argument).apply(spec)
    return spec


def override_job(
    body: dict[str, Any], overrides: Sequence[Override], origin: object
) -> tuple[RLJob, dict[str, Any]]:
    """Apply the overrides to a copy of a job's body, and check it. Errors name its `origin`."""
    written = body
    for override in overrides:
        body = body | {"spec": override.apply(body.get("spec") or {})}
    try:
        return manifests.parse(body), body
    except JobError as error:
        named = [one for one in overrides if re.search(rf"\b{_field(one)}\b\S*:", error.message)]
        is_manifests_own = _problem(written) == error.message
        flags = "" if is_manifests_own else " ".join(map(str, named or overrides))
        problem = error.message if is_manifests_own else _discreet(error.message, overrides)
        raise _invalid(f"{origin}{flags and ' with '}{flags}: {problem}") from None


def load_job(manifest: Path, arguments: Iterable[str]) -> RLJob:
    """The manifest's job with each `PATH=VALUE`. It need not be whole without them."""
    body, _ = manifests.read_unchecked(manifest)
    return override_job(body, list(map(Override.parse, arguments)), manifest)[0]


def _discreet(message: str, overrides: Sequence[Override]) -> str:
    """An error without the values that it quotes, if one of them may be a secret."""
    return ECHO.sub("", message) if any(one.shown != one.text for one in overrides) else message


def _problem(body: dict[str, Any]) -> str | None:
    try:
        manifests.parse(body)
    except JobError as error:
        return error.message
    return None


def _field(override: Override) -> str:
    return re.escape([key for key in override.keys if not key.isdecimal()][-1])


def _put(old: Any, schema: Schema, at: str, keys: list[str], text: str) -> Any:
    """What `old` becomes, or None if it is removed. It is copied, as YAML aliases share values."""
    if not keys:
        return _read(text, schema)
    kind = schema.get("type") or ("array" if isinstance(old, list) else "object")
    if kind == "array" and isinstance(old, list | None):
        return _put_item(schema.get("default", []) if old is None else old, schema, at, keys, text)
    if kind != "object" or not isinstance(old, dict | None):
        raise _invalid(f"{at} is a single value, so it has no {keys[0]}")
    key, known = keys[0], schema.get("properties")
    if known and key not in known:
        raise _invalid(f"{at}.{key}: unknown field{_nearest_field(key, schema)}")
    field = known[key] if known else schema.get("additionalProperties", {})
    new = _put((old or {}).get(key), field, f"{at}.{key}", keys[1:], text)
    if new is None:
        return old and {name: value for name, value in old.items() if name != key}
    return (old or {}) | {key: new}


def _put_item(old: list[Any], schema: Schema, at: str, keys: list[str], text: str) -> list[Any]:
    key, rest = keys[0], keys[1:]
    names = [item.get("name") if isinstance(item, dict) else None for item in old]
    is_index = key not in names and bool(re.fullmatch("[0-9]{1,9}", key))
    index = int(key) if is_index else [*names, key].index(key)
    item = old[index] if index < len(old) else None
    new = _put(item, schema.get("items", {}), f"{at}[{key}]", rest, text)
    if index >= len(old):
        # A misspelt name must not add an item, so one is added only whole. But `env` takes any.
        is_whole = not rest or at.endswith(".env")
        if new is None or index > len(old) or not is_whole or not (is_index or type(new) is dict):
            has = ", ".join(map(str, names)) if any(names) else f"{len(old)}, counted from 0"
            raise _invalid(f"{at} has no item {key}. It has {has if old else 'none'}")
    if isinstance(new, dict) and not is_index:
        new = {"name": key} | new
    return [*old[:index], *([] if new is None else [new]), *old[index + 1 :]]


def _read(text: str, schema: Schema) -> Any:
    """Read a value as YAML. A string field keeps its text, unless all of that is in quotes."""
    if text.strip() in NULLS:
        return None
    if schema.get("type") == "string" and not re.fullmatch(QUOTED, text, re.DOTALL):
        return text
    try:
        values = size.documents_in(text.encode())
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise _invalid(f"not valid YAML: {getattr(error, 'problem', None) or error}") from None
    if len(values) != 1 or values[0] is None:  # as from a shell's variable that is not set
        raise _invalid("needs one value. To remove the field, write null")
    return values[0]


def _nearest_field(key: str, schema: Schema) -> str:
    """Suggest a field for a misspelt one: beside it, or else further down."""
    name, below = to_camel(key[:80]), list(_paths(schema))
    exact = [path for path in below if path.rpartition(".")[2].lower() == name.lower()]
    close = exact or difflib.get_close_matches(name, schema["properties"], n=1)
    close = close or difflib.get_close_matches(name, below, n=1)
    return f" (try {' or '.join(close[:3])})" if close else ""


def _paths(schema: Schema) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        yield name
        yield from (f"{name}.{path}" for path in _paths(field))


def _invalid(problem: str) -> JobError:
    return JobError(Reason.INVALID_MANIFEST, problem)
