"""Stored weights as a learner would export them, for a job that has none. Free of torch."""

from dataclasses import dataclass
from pathlib import Path

from rljob.api.spec import Spec
from rljob.core.digest import sha256
from rljob.core.learner import Weights, WeightsFile
from rljob.core.processes.process import Process
from rljob.learner.weights.stored import read_adapter
from rljob.store.backends import side_by_side
from rljob.store.layout import MODEL


@dataclass(frozen=True)
class StoredPolicy:
    """The policy that a job starts from: a checkpoint's, `lora.initFrom`, or the base model."""

    spec: Spec
    commit: str | None
    checkpoint: Path | None

    def export(self, folder: Path) -> Weights:
        if self.checkpoint and self.spec.training.full_weights:
            return _shards(self.checkpoint / MODEL)
        from rljob.learner.weights.dry_run import served_adapter

        stored = read_adapter(self.spec.lora, self.checkpoint)
        return served_adapter(self.spec, self.commit, stored).write(folder)


async def export_stored(policy: StoredPolicy, folder: Path) -> Weights:
    """Export it in a process of its own, which takes torch's memory with it."""
    process = await Process.start(StoredPolicy, policy.spec, policy.commit, policy.checkpoint)
    try:
        return await process.call(StoredPolicy.export, folder)
    finally:
        await process.close()


def _shards(model: Path) -> Weights:
    """A checkpoint's model is in the very shards that the replicas were given at its step."""

    def described(name: str) -> WeightsFile:
        return WeightsFile(path := model / name, sha256(path), path.stat().st_size)

    names = sorted(path.name for path in model.glob("*.safetensors"))
    return Weights(tuple(side_by_side(described, names)), None)
