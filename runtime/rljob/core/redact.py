"""Removes secrets from what is shown to anyone who can read a run's results or status."""

import re
from typing import Any
from urllib.parse import urlsplit

from rljob.api.spec import Spec

MASK = "***"
KEY = r"(?:api|secret|access|private)[-_]?key"
SECRET = rf"(?:{KEY}s?|token|secrets?|passwords?|authorization|credentials?)"
IN_TEXT = (
    (re.compile(r"(://)[^\s/]*@"), rf"\1{MASK}@"),
    (re.compile(r"(://)[^\s/:\[]*:(?!\d+/)[^\s@]*@"), rf"\1{MASK}@"),  # a password with a slash
    (re.compile(r"(://[^\s?]*)\?\S+"), rf"\1?{MASK}"),  # a signature
    (re.compile(rf"^(--[\w-]*{SECRET}=).+", re.IGNORECASE), rf"\1{MASK}"),
)


def redact_spec(spec: Spec) -> dict[str, Any]:
    return {name: _mask(value, name) for name, value in spec.to_dict().items()}


def redact(text: str) -> str:
    for pattern, replacement in IN_TEXT:
        text = pattern.sub(replacement, text)
    return text


def public_name(url: str) -> str:
    """The URL without its password and its query, which may hold a signature."""
    if "://" not in url:
        return url
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _mask(value: Any, name: str) -> Any:
    """Redact a value of the spec. `name` is its key, or the flag before it."""
    if re.fullmatch(rf"[\w-]*{SECRET}", name, re.IGNORECASE) and not isinstance(value, bool):
        return MASK
    if isinstance(value, dict):
        hidden = {"value": MASK} if {"name", "value"} <= value.keys() else {}  # as in `env`
        return {key: _mask(item, key) for key, item in value.items()} | hidden
    if isinstance(value, list):
        flags = [item if str(item).startswith("--") else "" for item in value]
        return [_mask(item, flag) for item, flag in zip(value, ["", *flags], strict=False)]
    return redact(value) if isinstance(value, str) else value
