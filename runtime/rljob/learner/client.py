"""The learner's process, as the coordinator calls it."""

from pathlib import Path
from typing import NoReturn, cast

from rljob.api.spec import Spec
from rljob.api.training import Training
from rljob.api.wire import Probe
from rljob.core.process import Child, ChildDied
from rljob.core.types import Sample
from rljob.learner.results import Export, Update

CALL_TOKENS = 1 << 17
"""Longer calls would keep a checkpoint waiting after SIGTERM."""


class LearnerClient:
    def __init__(self, child: Child) -> None:
        self._child = child

    async def start(self, spec: Spec, commit: str | None, checkpoint: Path | None) -> None:
        await self._child.call("start", spec, commit, checkpoint)

    async def verification(self) -> tuple[Probe, list[Export]]:
        return cast(tuple[Probe, list[Export]], await self._child.call("verification"))

    async def accumulate(self, groups: list[list[Sample]]) -> None:
        samples: list[Sample] = []
        tokens = 0
        for index, group in enumerate(groups, 1):
            samples += group
            tokens += sum(len(sample.tokens) for sample in group)
            if samples and (tokens >= CALL_TOKENS or index == len(groups)):
                await self._child.call("accumulate", samples)
                samples, tokens = [], 0

    async def update(self, training: Training, step: int, *, last: bool) -> Update:
        return cast(Update, await self._child.call("update", training, step, last))

    async def export(self, check: list[int] | None = None) -> Export:
        return cast(Export, await self._child.call("export", check))

    async def save(self, folder: Path) -> None:
        await self._child.call("save", folder)

    async def death(self) -> NoReturn:
        raise ChildDied(await self._child.ended())
