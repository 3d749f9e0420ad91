"""Which of the user's files a spec refers to, and how they are packed as a tar archive."""

import io
import tarfile
from collections.abc import Iterable

from rljob.api.spec import Spec
from rljob.api.task import Dataset


def datasets(spec: Spec) -> list[Dataset]:
    """The training set, and each evaluation set with what it inherits."""
    held_out = spec.evaluation.datasets if spec.evaluation else []
    return [spec.dataset, *(one.over(spec.dataset) for one in held_out)]


def functions(spec: Spec) -> list[str]:
    """Each `module:name` of the user's code that the job calls."""
    named = [
        spec.environment.factory if spec.environment else None,
        spec.agent.function if spec.agent else None,
        *(reward.function for reward in spec.rewards),
        *(dataset.transform for dataset in datasets(spec)),
    ]
    return [name for name in named if name]


def runs_code(spec: Spec) -> bool:
    return bool(functions(spec) or spec.agent)


def write_tar(files: Iterable[tuple[str, bytes, bool]]) -> bytes:
    """Pack files, each as (name, content, is executable). The same files give the same bytes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content, executable in files:
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755 if executable else 0o644
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
