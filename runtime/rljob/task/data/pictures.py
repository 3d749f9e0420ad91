"""Puts the pictures of a row's column into its prompt."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rljob.api.task import Dataset
from rljob.task.data.parts import Part, image_parts, is_pil, map_parts, source_of
from rljob.task.data.rows import ImageCell, Messages, Prompt

USUAL_COLUMNS = ("images", "image")
PLACEHOLDER = "<image>"
"""Where a picture goes in the text, as verl and LLaVA write it."""
PICTURE_NAME = re.compile(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?|avif)(\?.*)?$", re.I)


@dataclass(frozen=True)
class PlacedPrompt:
    """A prompt whose pictures are parts in the standard form."""

    prompt: Prompt
    cell: ImageCell | None = None
    warning: str | None = None


@dataclass(frozen=True)
class PicturePlacer:
    """Places each row's pictures. A ValueError says what is wrong with the row."""

    dataset: Dataset
    roots: tuple[Path, ...]
    """The job's code: the copy that it runs, and the user's own folder."""
    blind: str | None
    """Why the model cannot be shown pictures, if it cannot."""
    field: str = "dataset"
    """Where the spec has the dataset, for messages."""

    def place(self, prompt: Prompt, record: dict[str, Any], folder: str) -> PlacedPrompt:
        """`folder` is where the row's file is: a URL, or a path that may start at a root."""
        raw = self.dataset.format == "Raw"
        if obstacle := self.blind or (f"pictures need {self.field}.format: Chat" if raw else None):
            return PlacedPrompt(prompt, warning=self._check_unseen(prompt, record, obstacle))
        column = self._column(record, expected=bool(image_parts(prompt)) or _has_mark(prompt))
        value = record[column] if column else None
        cells = value if isinstance(value, list | tuple) else [value]
        sources = [source for cell in cells if (source := source_of(cell)) is not None]
        if not sources and not image_parts(prompt) and not (column and _has_mark(prompt)):
            return PlacedPrompt(prompt, warning=None if column else self._doubt(prompt, record))
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = _with_places(messages, len(sources)) if column else messages
        empty = [i for i, part in enumerate(image_parts(messages)) if source_of(part) is None]
        if len(empty) != len(sources):
            places = f"{len(empty)} place{'s' * (len(empty) != 1)} for a picture"
            held = f"the column {column} has {len(sources)}" if column else "no column has any"
            raise ValueError(f"the prompt has {places}, but {held} ({self.field}.imageColumn)")
        waiting = iter(sources)

        def filled(part: Part) -> Part:
            source = source_of(part) or next(waiting)
            return {"type": "image", "image": self._found(source, folder)}

        placed = PlacedPrompt(map_parts(messages, filled))
        if column and sources:
            return replace(placed, cell=(column, empty if cells is value else empty[0]))
        return placed

    def _column(self, record: dict[str, Any], *, expected: bool) -> str | None:
        """The column with the pictures. If the prompt has places for some, its name is enough."""
        if (named := self.dataset.image_column) is not None:
            return named if named in record else None
        present = [name for name in record if _is_usual(name)]
        found = [name for name in present if _is_picture(record[name])]
        return next(iter(found or (present if expected else ())), None)

    def _check_unseen(self, prompt: Prompt, record: dict[str, Any], obstacle: str) -> str | None:
        """Refuse a picture that the prompt needs, and warn of one that it does not mention."""
        column = self._column(record, expected=False)
        if image_parts(prompt) or (column and (self.dataset.image_column or _has_mark(prompt))):
            place = f"the column {column}" if column else "a part of type image"
            raise ValueError(f"{place} has a picture, which the model would not see: {obstacle}")
        return column and f"the model does not see the column {column}: {obstacle}"

    def _doubt(self, prompt: Prompt, record: dict[str, Any]) -> str | None:
        """Why a row without pictures may be meant to have some."""
        if self.dataset.image_column == "":
            return None
        remedy = f"name the column with the pictures in {self.field}.imageColumn, or set that to ''"
        if _has_mark(prompt):
            return f"the prompt has {PLACEHOLDER}, but no picture; {remedy}"
        for name, value in record.items():
            first = value[0] if isinstance(value, list) and value else value
            saved = is_pil(first) or (isinstance(first, dict) and first.keys() == {"bytes", "path"})
            if saved or (_is_usual(name) and isinstance(first, str | dict) and first):
                return f"the model is not shown the column {name}; {remedy}"
        return None

    def _found(self, source: Any, folder: str) -> Any:
        """Make a path absolute. It starts beside the data, or else at the job's code."""
        if not isinstance(source, str) or "://" in source:
            return source
        path, remote = Path(source).expanduser(), "://" in folder
        starts = ("",) if remote else (folder, "")
        paths = [root / start / path for start in starts for root in self.roots]
        missing = f"{folder}/{source}" if remote and not path.is_absolute() else paths[0]
        return str(next(filter(os.path.isfile, paths), missing))


def _is_usual(column: Any) -> bool:
    return str(column).strip().casefold() in USUAL_COLUMNS


def _is_picture(value: Any) -> bool:
    """Whether a cell holds pictures. A column `image` may as well name a container's image."""
    if isinstance(value, list | tuple | dict):
        return any(map(_is_picture, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str | Path):
        return bool(PICTURE_NAME.search(str(value).strip()))
    return isinstance(value, bytes) or is_pil(value)


def _has_mark(prompt: Prompt) -> bool:
    if isinstance(prompt, str):
        return PLACEHOLDER in prompt
    return any(PLACEHOLDER in text for message in prompt for text in map(_text, _items(message)))


def _with_places(messages: Messages, count: int) -> Messages:
    """Give the pictures empty parts: at the placeholders, or else before the user's first text."""
    if any(source_of(part) is None for part in image_parts(messages)):
        return messages
    if _has_mark(messages):
        return [m | {"content": _split(m)} if _has_mark([m]) else m for m in messages]
    if not count:
        return messages
    at = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
    if at is None:
        raise ValueError("it has a picture, but no message of the user to put it in")
    opened = messages[at] | {"content": [{"type": "image"}] * count + _split(messages[at])}
    return [*messages[:at], opened, *messages[at + 1 :]]


def _split(message: dict[str, Any]) -> list[Any]:
    """A message's content as parts, with an empty picture for each placeholder."""
    parts: list[Any] = []
    for item in _items(message):
        if not (text := _text(item)):
            parts += [item] if item else []
        for piece in filter(None, re.split(f"({PLACEHOLDER})", text)):
            is_mark = piece == PLACEHOLDER
            parts.append({"type": "image"} if is_mark else {"type": "text", "text": piece})
    return parts


def _items(message: dict[str, Any]) -> list[Any]:
    return message["content"] if isinstance(message["content"], list) else [message["content"]]


def _text(item: Any) -> str:
    text = item.get("text") if isinstance(item, dict) else item
    return text if isinstance(text, str) else ""
