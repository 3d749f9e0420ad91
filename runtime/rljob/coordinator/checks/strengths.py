"""Keeps what verification's search has found in the run's folder, for the next attempt.

No probe is kept. The learner scores new ones with these strengths, and searches again unless they
stand out as they did. So whatever goes wrong with the file costs only time.
"""

import asyncio
import contextlib
import hashlib
import json
import logging
from importlib import metadata

from pydantic import TypeAdapter

from rljob.api.spec import Spec
from rljob.core.learner import Strength, Strengths
from rljob.learner.compile_cache.stored import LIBRARIES
from rljob.store.folder import RunFolder

log = logging.getLogger(__name__)

STRENGTHS_JSON = TypeAdapter(dict[str, Strength])
STORAGE_SECONDS = 20


class StoredStrengths:
    def __init__(self, folder: RunFolder, spec: Spec, commit: str | None) -> None:
        self._folder, self._stored = folder, dict[str, Strength]()
        versions = [one.version for name in LIBRARIES for one in metadata.distributions(name=name)]
        settings = [part.model_dump(mode="json") for part in (spec.model, spec.lora)]
        key = [commit, *settings, spec.training.weights, bool(spec.trainer.gpus), versions]
        self._key = json.dumps(key, sort_keys=True).encode()

    async def load(self) -> Strengths:
        try:
            reading = asyncio.to_thread(self._folder.read_strengths)
            data = await asyncio.wait_for(reading, STORAGE_SECONDS) or b""
        except Exception as problem:  # the run's own reads report a fault of the storage
            log.info("The strengths of verification were not read: %r", problem)
            return {}
        digest, _, text = data.partition(b"\n")
        if digest == self._digest(text):
            with contextlib.suppress(ValueError):  # a NaN is written as null
                self._stored = STRENGTHS_JSON.validate_json(text)
        return self._stored

    async def save(self, strengths: Strengths) -> None:
        """Do nothing if they are stored, or if the folder is not yet this attempt's."""
        if strengths == self._stored or not self._folder.takes_caches:
            return
        self._stored = dict(strengths)
        text = STRENGTHS_JSON.dump_json(self._stored)
        data = self._digest(text) + b"\n" + text
        try:
            writing = asyncio.to_thread(self._folder.write_strengths, data)
            await asyncio.wait_for(writing, STORAGE_SECONDS)
        except Exception as problem:
            log.info("The strengths of verification were not saved: %r", problem)

    def _digest(self, text: bytes) -> bytes:
        return hashlib.sha256(self._key + text).hexdigest().encode()
