"""The model that a run was trained from, and where this computer finds it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rljob.core.errors import JobError, Reason
from rljob.store.layout import ADAPTER_CONFIG


@dataclass(frozen=True)
class BaseModelSource:
    name: str
    """As the run knew it: a hub id, or a path in its pods. It is empty if that is not known."""
    commit: str | None
    copy: str | None = None
    """The folder or hub id that the user gave in its place."""

    @classmethod
    def of(cls, adapter: Path, copy: str | None) -> Self:
        config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
        return cls(config.get("base_model_name_or_path") or "", config.get("revision"), copy)

    @property
    def hub_id(self) -> str | None:
        """What others can find it by."""
        if self.name and not self.name.startswith("/"):
            return self.name
        return self.copy if self.copy and not _is_path(self.copy) else None

    def locate(self) -> tuple[str, str | None]:
        """A folder's absolute path, or else a hub id and the run's commit."""
        if not (name := self.copy or self.name):
            problem = "the adapter names no base model"
        elif not _is_path(name):
            return name, self.commit
        elif Path(name).is_dir():
            return str(Path(name).resolve()), None
        else:
            problem = f"the base model {name} is not a folder on this computer"
        raise JobError(Reason.INVALID_MODEL, f"{problem}. Name one with --base")


def _is_path(name: str) -> bool:
    return name.startswith(("/", ".")) or Path(name).exists()
