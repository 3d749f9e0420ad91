"""The replica's one copy of the model, which moves shard by shard to whichever version is wanted.

vLLM reads it only during a swap, so the next version replaces the files of the one that it serves.
"""

import asyncio
import contextlib
import functools
import heapq
import logging
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rljob.api.limits import MIB
from rljob.api.wire import Blob, Shard, ShardPatch
from rljob.core.concurrency import Changes, together, whole_in_thread
from rljob.core.errors import JobError, Reason
from rljob.sidecar.download import Downloader, DownloadFailed
from rljob.store.layout import MODEL, shard_file

log = logging.getLogger(__name__)
THREADS = 8
"""The shards that are patched side by side."""
MOST_KEPT = 64
"""The patches of one shard that stay, for peers and for going back. Together they are no larger
than the shard."""


class Hop(NamedTuple):
    """One patch on the way to a shard."""

    patch: ShardPatch
    backwards: bool

    @property
    def result(self) -> str:
        return self.patch.source if self.backwards else self.patch.target


def cheapest_route(
    start: str, goal: Shard, offered: Iterable[ShardPatch], kept: Iterable[ShardPatch]
) -> list[Hop] | None:
    """The patches that lead to `goal` with the least download, or None if the shard is less."""
    hops = [(patch.size, patch.source, Hop(patch, False)) for patch in offered]
    for patch in kept:
        hops += [(0, patch.source, Hop(patch, False)), (0, patch.target, Hop(patch, True))]
    frontier, routes = [(0, 0, start)], {start: list[Hop]()}
    costs = {start: (0, 0)}
    while frontier:
        size, length, digest = heapq.heappop(frontier)
        if digest == goal.digest:
            return routes[digest]
        for more, source, hop in hops:
            cost = size + more, length + 1
            if source == digest and cost < costs.get(hop.result, (goal.size, 0)):
                costs[hop.result], routes[hop.result] = cost, [*routes[digest], hop]
                heapq.heappush(frontier, (*cost, hop.result))
    return None


def disk_needed(shards: list[Shard]) -> int:
    """The most that a copy takes: shards, kept patches, and a patch and a draft for each thread."""
    sizes = sorted(shard.size for shard in shards)
    return 2 * sum(sizes) + 2 * sum(sizes[-THREADS:])


class LocalShard:
    """One shard's file, and the patches that it has been through."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self.path, self.draft = path, scratch / f"{path.stem}.part"
        self.digest: str | None = None
        """None unless the file is whole and checked."""
        self.kept: list[ShardPatch] = []
        """The last to be used comes last."""
        self.unobtainable: ShardPatch | None = None

    def patch_path(self, patch: Blob) -> Path:
        return self.draft.with_suffix(f".{patch.digest}")

    def route(self, goal: Shard) -> list[Hop] | None:
        offered = (patch for patch in goal.patches if patch != self.unobtainable)
        return cheapest_route(self.digest, goal, offered, self.kept) if self.digest else None

    async def adopt_draft(self, digest: str) -> None:
        """Put the draft in the file's place, with no wait for the disk.

        ext4 would write it out if it were renamed over the old file, which is slow to free too.
        """
        self.digest = None
        with contextlib.suppress(FileNotFoundError):
            old = self.path.rename(self.draft.with_suffix(f".{uuid.uuid4().hex}"))
            asyncio.get_running_loop().run_in_executor(None, old.unlink, True)
        self.draft.rename(self.path)
        self.digest = digest

    async def drop(self, patch: ShardPatch) -> None:
        self.kept.remove(patch)
        if all(other.digest != patch.digest for other in self.kept):
            await whole_in_thread(self.patch_path(patch).unlink, True)

    async def tidy(self, size: int) -> None:
        """Remove any draft, and the oldest patches until they are no more than `size`."""
        await whole_in_thread(self.draft.unlink, True)
        while len(self.kept) > MOST_KEPT or sum(patch.size for patch in self.kept) > size:
            await self.drop(self.kept[0])


class ModelCopy:
    """Only one task may change it. Whatever that has got done stays, if it is interrupted."""

    def __init__(self, root: Path, downloader: Downloader, changes: Changes) -> None:
        self.folder, self._scratch = root / MODEL, root / "patches"
        self._downloader, self._changes = downloader, changes
        self._shards: list[LocalShard] = []
        self._sizes: list[int] = []
        self._threads = asyncio.Semaphore(THREADS)
        self._downloading = asyncio.Lock()
        """One file at a time, which the coordinator counts on when it shares out peers."""

    @property
    def digests(self) -> set[str]:
        patches = {patch.digest for local in self._shards for patch in local.kept}
        return patches | {digest for local in self._shards if (digest := local.digest)}

    def path(self, digest: str) -> Path | None:
        """Where the shard or patch with this digest is. Open it before the next await."""
        for local in self._shards:
            if local.digest == digest:
                return local.path
            if patch := next((one for one in local.kept if one.digest == digest), None):
                return local.patch_path(patch)
        return None

    def forget(self) -> None:
        """Trust none of the files any more."""
        self._shards, self._sizes = [], []

    async def become(self, shards: list[Shard]) -> None:
        """Bring every shard to this version, or raise DownloadFailed."""
        try:
            if self._sizes != [shard.size for shard in shards]:
                await self._start_afresh(shards)
            pairs = list(zip(self._shards, shards, strict=True))
            # Patches first, so that no shard falls off its chain while others arrive whole.
            await together(self._patch(local, goal) for local, goal in pairs)
            for local, goal in pairs:
                if local.digest != goal.digest:
                    await self._download(goal, local.draft)
                    await local.adopt_draft(goal.digest)
                    self._changes.notify()
        except OSError as problem:
            raise DownloadFailed(str(problem)) from problem

    async def _start_afresh(self, shards: list[Shard]) -> None:
        self.forget()
        for folder in self.folder, self._scratch:
            await whole_in_thread(functools.partial(shutil.rmtree, folder, ignore_errors=True))
            folder.mkdir(exist_ok=True)
        needed, free = disk_needed(shards), shutil.disk_usage(self.folder).free
        if free < needed:
            raise JobError(
                Reason.DISK_TOO_SMALL,
                f"a replica needs {needed / MIB:,.0f} MiB in {self.folder.parent} for the model "
                f"and its patches, and {free / MIB:,.0f} MiB are free. Give it a larger disk: on a "
                "cluster, that is the volume `adapters` in inference.podTemplate",
            )
        names = (shard_file(index + 1, len(shards)) for index in range(len(shards)))
        self._shards = [LocalShard(self.folder / name, self._scratch) for name in names]
        self._sizes = [shard.size for shard in shards]

    async def _patch(self, local: LocalShard, goal: Shard) -> None:
        """Follow the cheapest route, if there is one, as far as it gives the right results."""
        async with self._threads:
            while route := local.route(goal):
                try:
                    await self._take(local, route[0])
                finally:
                    await local.tidy(goal.size)
                    self._changes.notify()

    async def _take(self, local: LocalShard, hop: Hop) -> None:
        if hop.patch in local.kept:
            local.kept.remove(hop.patch)
        else:
            await self._fetch_patch(local, hop.patch)
        local.kept.append(hop.patch)
        self._changes.notify()
        if await whole_in_thread(_apply, local, hop) == hop.result:
            await local.adopt_draft(hop.result)
            return
        log.warning("a patch spoils %s, which is fetched whole", local.path.name)
        self._downloader.metrics.bad_patches.inc()
        local.digest = None  # the fault may be this file's
        await local.drop(hop.patch)

    async def _fetch_patch(self, local: LocalShard, patch: ShardPatch) -> None:
        if any(other.digest == patch.digest for other in local.kept):
            return  # the same differences, between other versions
        try:
            await self._download(patch, local.draft)
        except DownloadFailed:
            local.unobtainable = patch
            raise
        local.draft.replace(local.patch_path(patch))

    async def _download(self, blob: Blob, path: Path) -> None:
        async with self._downloading:
            await self._downloader.fetch(blob, path)


def _apply(local: LocalShard, hop: Hop) -> str | None:
    """Write the patched shard as its draft, and return the digest of that."""
    from rljob.models.patches import BadPatch, apply_patch  # numpy, which adapters do not need

    patch = local.patch_path(hop.patch)
    with contextlib.suppress(BadPatch, FileNotFoundError):
        return apply_patch(local.path, patch, local.draft, backwards=hop.backwards)
    return None
