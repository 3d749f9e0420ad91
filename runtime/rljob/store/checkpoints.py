"""Checkpoints in a run's storage: whole or absent, and checked file by file when read."""

import base64
import shutil
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pydantic import Field, ValidationError, field_serializer, field_validator

from rljob.api.base import Message
from rljob.core.digest import sha256
from rljob.core.errors import JobError, Reason
from rljob.store import layout
from rljob.store.backends import Backend, files, side_by_side
from rljob.store.identity import RunIdentity
from rljob.store.layout import MANIFEST, STATE, CheckpointId, CheckpointManifest


class LedgerState(Message):
    """How many rows have been drawn, and which draws have no outcome yet."""

    drawn: int = 0
    unsettled: list[int] = Field(default=[])
    curriculum: bytes | None = Field(default=None, exclude_if=lambda levels: levels is None)
    """Each row's level in an adaptive curriculum. It is stored compressed."""
    trained: int | None = Field(default=None, exclude_if=lambda groups: groups is None)
    """For a dataset of a mix, the groups that have been trained on."""
    mix: dict[str, "LedgerState"] = Field(default={}, exclude_if=lambda datasets: not datasets)
    """The state of each dataset of a mix. The other fields are then unused."""

    @field_serializer("curriculum", when_used="json-unless-none")
    def _compress(self, levels: bytes) -> str:
        return base64.b64encode(zlib.compress(levels, level=1)).decode()

    @field_validator("curriculum", mode="before")
    @classmethod
    def _decompress(cls, value: object) -> object:
        return zlib.decompress(base64.b64decode(value)) if isinstance(value, str) else value


class CheckpointState(Message):
    """`state.json`: the coordinator's part of a checkpoint."""

    step: int
    ledger: LedgerState
    identity: RunIdentity
    supervised: int = Field(default=0, exclude_if=lambda steps: not steps)
    """At step 0, the steps of the warm start so far."""


Admit = Callable[[CheckpointState], None]
"""May refuse a checkpoint by its state, before its large files are fetched."""


Wanted = Callable[[str], bool]
"""Says by a file's name whether it is to be fetched."""


def to_train(name: str) -> bool:
    """All but a whole model, as the learner makes that from its master weights."""
    return not name.startswith(f"{layout.MODEL}/")


def to_serve(name: str) -> bool:
    return name.startswith((f"{layout.ADAPTER}/", f"{layout.MODEL}/"))


class CheckpointDamaged(Exception):
    """A checkpoint that cannot be used. An older one may do."""


@dataclass
class Checkpoints:
    """Saves, restores and prunes the checkpoints in one storage."""

    storage: Backend
    damaged: dict[CheckpointId, str] = field(default_factory=dict)

    def save(self, folder: Path, state: CheckpointState, attempt: int) -> None:
        (folder / STATE).write_text(state.model_dump_json(indent=1))
        names = [name for name in files(folder) if name != MANIFEST]
        digests = side_by_side(lambda name: sha256(folder / name), names)
        manifest = CheckpointManifest(
            format=layout.FULL_FORMAT if state.identity.full_weights else layout.FORMAT,
            files=dict(zip(names, digests, strict=True)),
        )
        (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1))
        path = CheckpointId(attempt, state.step, state.supervised).path
        self.storage.put_folder(path, folder, last=MANIFEST)

    def restore(
        self,
        folder: Path,
        admit: Admit = lambda _: None,
        wanted: Wanted = to_train,
        step: int | None = None,
    ) -> CheckpointState | None:
        """Fetch the newest good checkpoint, or that of `step`. Worse ones go in `damaged`."""
        entries = self._entries()
        for entry in (entry for entry in reversed(entries) if step in (None, entry.step)):
            try:
                if state := self._fetch(entry, folder, admit, wanted):
                    return state
            except CheckpointDamaged as damage:
                self.damaged[entry] = f"{entry.path}: {damage}"
                shutil.rmtree(folder, ignore_errors=True)
            if self._entries() != entries:  # a trainer that still runs has pruned it
                self.damaged.clear()
                return self.restore(folder, admit, wanted, step)
        if self.damaged:
            raise JobError(
                Reason.CHECKPOINTS_DAMAGED,
                f"every checkpoint{'' if step is None else f' of step {step}'} is damaged "
                f"({'; '.join(self.damaged.values())}). "
                "Restore one, or start a new run in another place",
            )
        return None

    def steps(self) -> list[int]:
        return sorted({entry.step for entry in self._entries()})

    def prune(self, keep: int, also_steps: Collection[int], attempt: int) -> None:
        entries = [entry for entry in self._entries() if entry.attempt <= attempt]
        whole = [
            entry
            for entry in entries
            if entry not in self.damaged and MANIFEST in self.storage.names(entry.path)
        ]
        by_step = {entry.step: entry for entry in whole}
        kept = {*whole[-keep:], *(by_step[step] for step in also_steps if step in by_step)}
        for entry in entries:
            if entry not in kept:
                self.storage.remove_folder(entry.path, first=MANIFEST)

    def _entries(self) -> list[CheckpointId]:
        return CheckpointId.among(self.storage.names(layout.CHECKPOINTS))

    def _fetch(
        self, entry: CheckpointId, folder: Path, admit: Admit, wanted: Wanted
    ) -> CheckpointState | None:
        if (text := self.storage.read(entry.manifest)) is None:
            if self.storage.whole_folders:
                raise CheckpointDamaged(f"{MANIFEST} is missing")
            return None  # an upload that never ended
        try:
            if (found := layout.FormatHeader.model_validate_json(text).format) > layout.FULL_FORMAT:
                message = f"{entry.path} has format {found}, which needs a newer release of RLJob"
                raise JobError(Reason.INVALID_RESUME, message)
            manifest = CheckpointManifest.model_validate_json(text)
        except ValidationError:
            raise CheckpointDamaged(f"{MANIFEST} cannot be read") from None
        if STATE not in manifest.files:
            raise CheckpointDamaged(f"{MANIFEST} does not list {STATE}")

        def fetch(name: str) -> None:
            if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
                raise CheckpointDamaged(f"{name} lies outside the checkpoint")
            try:
                self.storage.download(f"{entry.path}/{name}", folder / name)
            except FileNotFoundError:
                raise CheckpointDamaged(f"{name} is missing") from None
            if sha256(folder / name) != manifest.files[name]:
                raise CheckpointDamaged(f"{name} does not match its digest")

        fetch(STATE)
        admit(state := CheckpointState.model_validate_json((folder / STATE).read_bytes()))
        side_by_side(fetch, (name for name in manifest.files if name != STATE and wanted(name)))
        return state
