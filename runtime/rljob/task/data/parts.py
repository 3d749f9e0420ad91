"""Pictures as content parts of messages, in any of the forms that people write them in.

The standard form is `{"type": "image", "image": SOURCE}`. A source is a file's bytes, a path or a
URL until it has been loaded, and then an `Image`.
"""

import binascii
import io
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rljob.api import limits
from rljob.core.inputs import OWN_FILE, Image, data_url

Part = dict[str, Any]
TEXT_PARTS = ("text", "input_text", "output_text")
TEXT_KEYS = ("type", "text", "annotations", "cache_control")
KINDS = ("image", "image_url", "input_image")
SOURCE_KEYS = ("image", "image_url", "bytes", "url", "path", "source")
BASE64_KEYS = ("base64", "data")
OTHER_KEYS = ("type", "index", "detail", "mimeType", "media_type", "cache_control", "expansion")


def is_pil(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def is_text(part: Any) -> bool:
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        return False
    return part.get("type") in TEXT_PARTS or part.keys() == {"text"}


def is_bare_text(part: Any) -> bool:
    """Whether it is a text's part, with no data beside the text."""
    return is_text(part) and all(key in TEXT_KEYS or value is None for key, value in part.items())


def is_image(part: Any) -> bool:
    """Whether this is a picture's part, and not data that has a `type`, like a search result."""
    if not isinstance(part, dict) or part.get("type") not in KINDS:
        return False
    known = (*SOURCE_KEYS, *BASE64_KEYS, *OTHER_KEYS)
    return part["type"] in part or all(k in known or v in (None, "") for k, v in part.items())


def source_of(value: Any) -> bytes | str | Image | None:
    """The source in a part or a cell, or None if it is empty. A ValueError says what is wrong."""
    if isinstance(value, Mapping):
        if (key := next((k for k in SOURCE_KEYS if value.get(k) is not None), None)) is not None:
            return source_of(value[key])
        encoded = next((value[k] for k in BASE64_KEYS if value.get(k)), None)
        if encoded or is_image(value) or all(item is None for item in value.values()):
            return _decoded(encoded) if isinstance(encoded, str) else source_of(encoded)
    if isinstance(value, str):
        inline = (value := value.strip()).startswith("data:")
        return (
            _decoded(value.partition(",")[2]) if inline else value.removeprefix("file://") or None
        )
    if is_pil(value):
        return _file_of(value)
    if value is None or isinstance(value, bytes | Image):
        return value or None
    if isinstance(value, float) and math.isnan(value):  # an empty cell of pandas
        return None
    if hasattr(value, "__fspath__"):
        return str(value)
    raise ValueError(f"a picture is a path, a URL, a file's bytes or a PIL image: {value!r:.80}")


def _file_of(image: Any) -> bytes:
    """A PIL image's file: the one that it came from if nobody has changed it, which is quick."""
    import PIL.Image

    if file := getattr(image, OWN_FILE, None):
        original = PIL.Image.open(io.BytesIO(file))
        same = (original.size, original.mode) == (image.size, image.mode)
        if same and (getattr(image, "tile", None) or original.tobytes() == image.tobytes()):
            return bytes(file)  # one that still has its tiles has not even been decoded
    return as_png(image)


def as_png(image: Any) -> bytes:
    """A PIL image's file. Any rotation that it asks for stays in it."""
    kept = (
        image
        if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        else image.convert("RGB")
    )
    kept.save(file := io.BytesIO(), "PNG", compress_level=1, exif=image.getexif())
    return file.getvalue()


def read_file(path: Path) -> bytes:
    """A picture's file, or enough of it to show that it is too large."""
    with path.open("rb") as file:
        return file.read(limits.IMAGE_BYTES + 1)


def _decoded(text: str) -> bytes:
    try:
        return binascii.a2b_base64(text)
    except ValueError as error:
        raise ValueError(f"a picture's data is not base64: {error}") from None


def _parts(message: dict[str, Any]) -> list[Any]:
    """A message's parts. A tool's list is data, unless it has only text and pictures."""
    if not isinstance(content := message.get("content"), list):
        return []
    if message.get("role") == "tool" and not all(is_image(p) or is_bare_text(p) for p in content):
        return []
    return content


def image_parts(prompt: Any) -> list[Part]:
    """The pictures' parts in a list of messages, in order. Text has none."""
    messages = prompt if isinstance(prompt, list) else []
    return [part for message in messages for part in _parts(message) if is_image(part)]


def images_in(*prompts: Any) -> tuple[Image, ...]:
    """The pictures of prompts that have been loaded."""
    return tuple(part["image"] for prompt in prompts for part in image_parts(prompt))


def map_parts(prompt: Any, change: Callable[[Part], Part]) -> Any:
    """The prompt with each picture's part changed, in order."""

    def changed(message: dict[str, Any]) -> dict[str, Any]:
        if not (content := _parts(message)):
            return message
        return message | {"content": [change(p) if is_image(p) else p for p in content]}

    return list(map(changed, prompt)) if image_parts(prompt) else prompt


def with_pil(prompt: Any) -> Any:
    """A loaded prompt as the user's code gets it: with PIL images, as in TRL."""
    return map_parts(prompt, lambda part: {"type": "image", "image": part["image"].open()})


def for_people(prompt: Any) -> Any:
    """A loaded prompt as the run's records have it: with each picture's digest and thumbnail."""

    def small(part: Part) -> Part:
        image = part["image"]
        return {"type": "image", "sha256": image.digest, "thumbnail": data_url(image.thumbnail)}

    return map_parts(prompt, small)
