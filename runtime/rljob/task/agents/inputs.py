"""The process that writes a row as JSON for an agent. Its values may be of the user's own types."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from rljob.core.inputs import Image, data_url
from rljob.core.workspace import Workspace
from rljob.task.data.parts import as_png, is_pil, map_parts
from rljob.task.data.rows import Prompt, Row


class InputWriter:
    def __init__(self, workspace: Workspace) -> None:
        workspace.enter()

    def write(self, row: Row, prompt: Prompt) -> bytes:
        """Pictures become data URLs, as in the OpenAI API."""

        def shown(part: dict[str, Any]) -> dict[str, Any]:
            return {"type": "image_url", "image_url": {"url": _url(part["image"])}}

        given = {"prompt": map_parts(prompt, shown), "row": row.columns(_url)}
        return msgspec.json.encode(_plain(given), enc_hook=str)


def _url(image: Image) -> str:
    return data_url(image.data)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_plain(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return data_url(as_png(value)) if is_pil(value) else value
