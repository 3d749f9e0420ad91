"""Pictures: the event loop's side. `worker.py` is the other."""

import asyncio
from typing import Any

from rljob.api.training import Model
from rljob.core.concurrency import together
from rljob.core.errors import Reason, SkipRow, TransientError
from rljob.core.inputs import Image
from rljob.core.processes.pool import WorkerPool
from rljob.core.retry import log_wait, retrying
from rljob.task.code.sites import Site
from rljob.task.data.parts import Part, image_parts, map_parts
from rljob.task.images.worker import ImageReader

PROCESSES = 4
SECONDS = 300
TRIES = 10
"""For a picture whose server is away. With the pauses between them, that is about five minutes."""
PAUSE_SECONDS, LONGEST_SECONDS = 1.0, 60.0


class ImagePool:
    """The processes that read pictures. They import torch, so the first picture starts them."""

    def __init__(self, model: Model, commit: str | None, site: Site, blind: str | None) -> None:
        """`blind` says why the model cannot be shown pictures, if it cannot."""
        self._start = lambda: site.start(ImageReader, model, commit, site.workspace)
        self._pool = WorkerPool[ImageReader](PROCESSES, call_seconds=SECONDS)
        self._blind, self._starting, self._started = blind, asyncio.Lock(), False

    async def close(self) -> None:
        await self._pool.close()

    async def load(self, *prompts: Any) -> list[Any]:
        """The prompts with each part's source read into an `Image`, which has its `expansion`."""
        parts = [part for prompt in prompts for part in image_parts(prompt)]
        sources = [*dict.fromkeys(p.get("image") for p in parts if not _is_loaded(p))]
        if not sources:
            return [*prompts]
        if self._blind:
            raise SkipRow(Reason.IMAGE_FAILED, f"the model would not see a picture: {self._blind}")
        if None in sources:
            raise SkipRow(Reason.IMAGE_FAILED, "a part of type image holds no picture")
        async with self._starting:
            if not self._started:
                await self._pool.start([self._start])
                self._started = True
        loaded = dict(zip(sources, await together(map(self._load, sources)), strict=True))
        return [map_parts(p, lambda part: loaded.get(part["image"], part)) for p in prompts]

    async def _load(self, source: Any) -> Part:
        report = log_wait("a picture")

        @retrying(tries=TRIES, pause=PAUSE_SECONDS, longest=LONGEST_SECONDS, report=report)
        async def try_once() -> Part:
            image, expansion = await self._pool.call(ImageReader.load, source)
            return {"type": "image", "image": image, "expansion": expansion}

        try:
            return await try_once()
        except TransientError as error:
            raise SkipRow(Reason.IMAGE_FAILED, error.message) from None


def _is_loaded(part: Part) -> bool:
    return isinstance(part.get("image"), Image)
