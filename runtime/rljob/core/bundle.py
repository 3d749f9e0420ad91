"""Which of the user's files a spec refers to, and how they are packed as a tar archive."""

import io
import os
import tarfile
from collections.abc import Iterable

from rljob.api.datasets import Dataset
from rljob.api.spec import Spec


def datasets(spec: Spec) -> list[Dataset]:
    """Each dataset that the job reads, with what it inherits."""
    demonstrations = [spec.warm_start.dataset] if spec.warm_start else []
    others = [*(spec.dataset.mix or ()), *spec.held_out, *demonstrations]
    own = [spec.dataset] if spec.dataset.source else []
    return [*own, *(one.over(spec.dataset) for one in others)]


def functions(spec: Spec) -> list[str]:
    """Each `module:name` of the user's code that the job calls."""
    named = [
        spec.environment.factory if spec.environment else None,
        spec.agent.function if spec.agent else None,
        spec.training.loss.function,
        spec.training.advantage.function,
        *(reward.function for reward in spec.rewards),
        *(dataset.transform for dataset in datasets(spec)),
    ]
    return [name for name in named if name]


def adapter_folder(spec: Spec) -> str | None:
    """The folder among the job's files with its first adapter, unless a checkpoint replaces it."""
    if spec.lora.init_from and spec.lora.in_code and not spec.checkpoint.resume_from:
        return os.path.normpath(spec.lora.init_from)
    return None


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
