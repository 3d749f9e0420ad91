"""The warm start's rows, as sequences in which only the assistant's tokens are trained."""

from pathlib import Path
from typing import Self

from rljob.api.spec import Spec
from rljob.core.processes.process import Process
from rljob.core.types import Datum
from rljob.task.data.loader import DatasetLoader
from rljob.task.text.client import TokenizerPool


class DemonstrationSet:
    rows: int
    notes: tuple[str, ...]
    """What was guessed or skipped while reading them."""

    @classmethod
    async def read(
        cls, spec: Spec, loader: Process[DatasetLoader], path: Path, text: TokenizerPool
    ) -> Self:
        """Load the rows to `path`. `text` may not have started yet."""
        raise NotImplementedError

    async def check(self) -> None:
        """Refuse now what would fail on every row."""
        raise NotImplementedError

    async def digest(self) -> str:
        """Of the rows, and of some rows' tokens."""
        raise NotImplementedError

    async def data(self, row: int) -> list[Datum]:
        """What a row teaches. It raises SkipRow if the row cannot be used."""
        raise NotImplementedError
