"""Lets the replicas' engines start, with the flags that follow from the model."""

from dataclasses import dataclass
from typing import Any

from rljob.api.engine import engine_flags
from rljob.coordinator.settings import LiveSettings
from rljob.core.learner import GpuSplit
from rljob.core.sampling import SAMPLING_MASK
from rljob.models import parsers, support
from rljob.models.families import Config
from rljob.replicas.pool import ReplicaPool


@dataclass(frozen=True)
class Engines:
    settings: LiveSettings
    pool: ReplicaPool
    commit: str | None
    config: Config
    template: str

    def open(self, split: GpuSplit | None = None) -> None:
        def options() -> dict[str, Any]:
            spec = self.settings.spec
            parsing = parsers.engine_options(spec, self.config, self.template)
            share = split.options if split and split.flags == engine_flags(spec) else {}
            mask = {SAMPLING_MASK: True} if spec.rollout.truncates else {}
            return support.engine_options(spec, self.config) | parsing | share | mask

        self.pool.open(self.commit, options)
