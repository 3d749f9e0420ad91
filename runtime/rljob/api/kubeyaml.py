"""YAML read as kubectl reads it, which differs from PyYAML over `1e-5`, `n`, `1:30` and dates."""

import json
import re
from collections.abc import Hashable, Iterator
from typing import Any

import yaml

BOOLEANS = {
    spelling: value
    for value, words in ((True, "y yes true on"), (False, "n no false off"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
OCTAL = r"[-+]?0[0-7]+"
INTEGER = r"[-+]?(0|[1-9][0-9]*|0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+)"
FLOAT = r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?"
NOT_FINITE = r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)"
TAGS: dict[str, type | tuple[type, ...]] = {"bool": bool, "int": int, "float": (int, float)}


def documents(data: bytes) -> list[Any]:
    """Parse JSON or a stream of YAML documents, or raise `yaml.YAMLError`."""
    try:
        return [json.loads(data, parse_float=_number)]  # JSON may be indented with tabs
    except ValueError:
        return list(yaml.load_all(data, _Loader))


def events(data: bytes) -> Iterator[yaml.Event]:
    """The YAML parser's events, in which no alias is expanded yet."""
    yield from yaml.parse(data, _Loader)


def _number(text: str) -> int | float:
    """Read a number as kubectl sends it in JSON, where `1e3` and `1000.0` are both `1000`."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**63 else value


def _plain(text: str) -> Any:
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text in BOOLEANS:
        return BOOLEANS[text]
    if re.fullmatch(NOT_FINITE, text):
        return float(text.replace(".", ""))
    digits = text if text.startswith("_") else text.replace("_", "")
    if re.fullmatch(OCTAL, digits):
        return int(digits, 8)
    if re.fullmatch(INTEGER, digits):
        return int(digits, 0)
    return _number(digits) if re.fullmatch(FLOAT, digits) else text


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    yaml_implicit_resolvers: Any = {  # noqa: RUF012
        "<": [("tag:yaml.org,2002:merge", re.compile("^<<$"))],
        None: [("!plain", re.compile(""))],
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        if isinstance(node, yaml.MappingNode):  # else `construct_pairs` says what it is
            self.flatten_mapping(node)
        pairs = self.construct_pairs(node, deep)
        return {key if isinstance(key, str) else json.dumps(key): value for key, value in pairs}


def _tagged(loader: _Loader, node: yaml.ScalarNode) -> Any:
    """Read a scalar with a tag such as `!!int`, which it must fit."""
    kind = node.tag.rpartition(":")[2]
    if not isinstance(value := _plain(loader.construct_scalar(node)), TAGS[kind]):
        problem = f"{node.value!r:.80} is no !!{kind}"
        raise yaml.constructor.ConstructorError(None, None, problem, node.start_mark)
    return value


_Loader.add_constructor("!plain", lambda loader, node: _plain(loader.construct_scalar(node)))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_scalar)
for _kind in TAGS:
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _tagged)
