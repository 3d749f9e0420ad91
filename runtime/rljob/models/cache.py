"""Fills `model.cache` before any engine or rank starts, so that they all only read the weights.

Left to themselves they would rely on the hub client's file locks. Those hold across pods only
where the volume's flock does, and they tell nobody what a pod is waiting for. Jobs that share
a cache do rely on them, and at worst each downloads its own copy.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from huggingface_hub import constants

from rljob.api.training import Model
from rljob.core.concurrency import race
from rljob.core.errors import Crash, Reason, TransientError
from rljob.core.notices import Notices
from rljob.core.processes.process import Process
from rljob.core.retry import retrying
from rljob.models import hub

DOWNLOADING = Reason.DOWNLOADING_MODEL
FAILING = Reason.MODEL_DOWNLOAD_FAILING
ABANDONED_SECONDS = 300.0
"""A download that has written nothing for this long was killed."""
STALLED_SECONDS = 2 * ABANDONED_SECONDS
"""After this long with no progress ours starts again. An abandoned lock is broken before."""
POLL_SECONDS = 1.0
RETRY_SECONDS = 5.0


async def fill(model: Model, commit: str | None, notices: Notices) -> None:
    """Download what the cache lacks. An outage or a full volume is shown, and waited out."""

    def report(problem: TransientError) -> None:
        words = problem.message.strip().splitlines()[-1]
        notices.hold(FAILING, f"cannot download {model.name} into model.cache: {words}")

    @retrying(pause=RETRY_SECONDS, longest=ABANDONED_SECONDS, report=report)
    async def try_once(commit: str) -> None:
        try:
            await _fill(model, commit, notices)
        except (OSError, Crash) as problem:
            raise TransientError(FAILING, str(problem)) from problem

    if model.cache and commit and not constants.HF_HUB_OFFLINE:
        await try_once(commit)
        notices.release(FAILING)


async def _fill(model: Model, commit: str, notices: Notices) -> None:
    began = time.time()
    weights = await asyncio.to_thread(hub.find_weights, model, commit)

    async def watch() -> NoReturn:
        done, grown = await asyncio.to_thread(_downloaded, weights, began), time.monotonic()
        while True:
            await asyncio.to_thread(_remove_abandoned, weights, began)
            before, done = done, await asyncio.to_thread(_downloaded, weights, began)
            if done > before:
                grown = time.monotonic()
                notices.release(FAILING)
            elif time.monotonic() - grown > STALLED_SECONDS:
                raise TimeoutError(f"nothing has arrived for {STALLED_SECONDS:.0f} seconds")
            total = f" of {_size_text(weights.size)}" if weights.size else ""
            message = f"downloading {model.name} into model.cache: {_size_text(done)}{total}"
            notices.hold(DOWNLOADING, f"{message}. The replicas wait for it")
            await asyncio.sleep(POLL_SECONDS)

    if missing := await asyncio.to_thread(lambda: weights.missing):
        downloader = await Process.start(ModelDownloader)
        try:
            await race(downloader.call(ModelDownloader.download, model, commit, missing), watch())
        finally:
            notices.release(DOWNLOADING)
            await downloader.close()
    await asyncio.to_thread(_remove_abandoned, weights, began)


def _partial_files(weights: hub.ModelFiles) -> Iterator[tuple[Path, Path, float, int]]:
    """Unfinished downloads: each with the blob that it is to become, its mtime and its size."""
    for path in weights.snapshot.parents[1].glob("blobs/*.incomplete"):
        with contextlib.suppress(FileNotFoundError):
            stat = path.stat()
            yield path, path.with_name(path.name.partition(".")[0]), stat.st_mtime, stat.st_size


def _downloaded(weights: hub.ModelFiles, began: float) -> int:
    missing = weights.missing
    whole = [(weights.snapshot / f).stat().st_size for f in weights.files if f not in missing]
    by_age = sorted(_partial_files(weights), key=lambda partial: partial[2])
    parts = {blob: size for _, blob, at, size in by_age if at >= began and not blob.exists()}
    return sum(whole) + sum(parts.values())


def _remove_abandoned(weights: hub.ModelFiles, began: float) -> None:
    """Remove what a killed download leaves for good: its part, and without flock its lock."""
    live, before = set(), time.time() - ABANDONED_SECONDS
    for path, blob, written, _ in _partial_files(weights):
        if written < before or (written < began and blob.exists()):
            _remove(path)
        else:
            live.add(blob.name)
    model = weights.snapshot.parents[1]
    for lock in (model.parent / ".locks" / model.name).glob("*.lock.soft"):
        with contextlib.suppress(FileNotFoundError):
            if lock.name.partition(".")[0] not in live and lock.stat().st_mtime < before:
                _remove(lock)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # another job was quicker, or it is another user's
        path.unlink()


def _size_text(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


class ModelDownloader:
    """Downloads in a process of its own, since a thread could not be stopped."""

    def download(self, model: Model, commit: str, files: list[str]) -> None:
        hub.fetch(model, commit, files)
