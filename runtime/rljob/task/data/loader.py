"""The process that prepares a task's files, and then ends: its memory goes with it."""

from pathlib import Path

from rljob.api.datasets import Demonstrations
from rljob.api.spec import Spec
from rljob.api.task import Dataset
from rljob.core.workspace import Workspace
from rljob.task.code.archive import RecordedCode, prepare
from rljob.task.data.demonstrations import FIELD, read_demonstrations
from rljob.task.data.pictures import PicturePlacer
from rljob.task.data.prompts import Answers as Answers
from rljob.task.data.prompts import read_prompts
from rljob.task.data.rows import DatasetSummary


class DatasetLoader:
    """Fills the workspace from the user's `folder`, and turns each dataset into checked rows."""

    def __init__(
        self, folder: Path | None, workspace: Workspace, blind: str | None, find_kinds: bool = False
    ) -> None:
        """`blind` says why the model cannot be shown pictures, if it cannot."""
        self.folder, self.workspace = folder and folder.resolve(), workspace
        self._blind, self._find_kinds = blind, find_kinds

    def prepare(self, spec: Spec, archive: bytes | None) -> RecordedCode:
        """Fill the workspace and enter it."""
        recorded = prepare(spec, self.folder, archive, self.workspace)
        self.workspace.enter()
        return recorded

    def read(
        self, dataset: Dataset, path: Path, answers: Answers, limit: int | None
    ) -> DatasetSummary:
        placer = self._placer(dataset, "dataset")
        return read_prompts(placer, path, answers, limit, self._find_kinds)

    def read_demonstrations(
        self, settings: Demonstrations, training: Dataset, path: Path
    ) -> DatasetSummary:
        # A table's header is found by the names of its prompt and answer.
        answer = {"answer_column": settings.completion_column}
        dataset = settings.over(training).model_copy(update=answer)
        return read_demonstrations(self._placer(dataset, FIELD), settings, path)

    def _placer(self, dataset: Dataset, field: str) -> PicturePlacer:
        assert dataset.source, "a mix is read part by part"
        # The workspace is a copy: what lies above it is not what lies above the user's folder.
        above = ".." in Path(dataset.source).parts
        root = self.folder if above and self.folder else self.workspace.code
        return PicturePlacer(dataset, (root, self.folder or root), self._blind, field)
