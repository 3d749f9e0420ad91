"""The calls that the coordinator makes."""

import logging
import math
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from rljob.api.spec import Spec
from rljob.api.training import Training
from rljob.api.wire import Probe
from rljob.learner.adapter import Adapter
from rljob.learner.adapter_files import load_adapter, serialise, write_adapter
from rljob.learner.gradient import Gradient
from rljob.learner.model import checkpoint_layers, choose_device, load_model
from rljob.learner.optimizer import Optimizer, learning_rate
from rljob.learner.probes import Probes
from rljob.learner.results import Export, Update
from rljob.learner.scorer import Scorer, Way, fastest_way
from rljob.learner.targets import add_lora
from rljob.rollouts import Sample

log = logging.getLogger(__name__)

ADAPTER = "adapter"
OPTIMIZER = "optimizer.safetensors"
RANDOM = "random.safetensors"


class Learner:
    def __init__(self, way: Way | None = None) -> None:
        """`way` is for comparisons. Left out, it is the fastest that suits model and device."""
        self._way = way

    def start(self, spec: Spec, commit: str | None, checkpoint: Path | None) -> None:
        torch.manual_seed(spec.training.seed)
        model = load_model(spec, commit, choose_device(spec))
        config = add_lora(model, spec.lora, spec.model.name, commit)
        self.adapter = Adapter(model, config, spec.training.seed)
        if spec.training.gradient_checkpointing:
            checkpoint_layers(model)
        way = self._way or fastest_way(model)
        self.scorer = Scorer(model, spec.training.micro_batch_tokens, way)
        self.gradient = Gradient(spec, self.adapter, self.scorer)
        self._probes = Probes(self.scorer, self.adapter, spec.model.max_length)
        self._optimizer = Optimizer(self.adapter)
        self._step_start: tuple[Tensor, dict[str, Tensor]] | None = None
        if checkpoint:
            self._restore(checkpoint)
        elif location := spec.lora.init_from:
            load_adapter(self.adapter, location, reason="InvalidLora", subject="lora.initFrom")
        log.info("Training %d weights on %s, %s", len(self.adapter.master), model.device, way)

    def verification(self) -> tuple[Probe, list[Export]]:
        return self._probes.verification()

    def accumulate(self, samples: list[Sample]) -> None:
        """Add samples to the next update. Their advantages are final."""
        self.gradient.add(samples)

    def update(self, training: Training, step: int, last: bool) -> Update:
        """Apply what has been accumulated. `step` counts from 1, and `last` ends it."""
        if not last and self._step_start is None:
            self._step_start = self._state()
        gradient, tokens, metrics = self.gradient.finish()
        norm, rate = float(gradient.square().sum().sqrt()), learning_rate(training, step)
        metrics |= {"gradNorm": norm, "learningRate": rate}
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        applied = len(finite) == len(metrics)
        if applied and tokens:
            self._optimizer.step(gradient, norm, training, rate)
        if last:
            self._step_start = None
        if gradient.is_cuda:
            finite["peakMemoryGiB"] = torch.cuda.max_memory_allocated() / 2**30
            torch.cuda.reset_peak_memory_stats()
        return Update(applied, tokens, finite)

    def export(self, check: list[int] | None) -> Export:
        """The adapter in the serving dtype, with a probe on the end of `check` if that is given."""
        weights = serialise(self.adapter.split(self.adapter.served.cpu()))
        return Export(self.adapter.config, weights, self._probes.check(check) if check else None)

    def save(self, folder: Path) -> None:
        """Write the state at the end of the last whole step."""
        weights, optimizer = self._step_start or self._state()
        write_adapter(folder / ADAPTER, self.adapter, weights)
        (folder / OPTIMIZER).write_bytes(serialise(optimizer))
        (folder / RANDOM).write_bytes(serialise({"cpu": torch.get_rng_state()}))

    def _state(self) -> tuple[Tensor, dict[str, Tensor]]:
        return self.adapter.master.to("cpu", copy=True), self._optimizer.state()

    def _restore(self, folder: Path) -> None:
        location = str((folder / ADAPTER).absolute())
        load_adapter(self.adapter, location, reason="InvalidCheckpoint", subject="Cannot resume")
        self._optimizer.restore(safetensors.torch.load((folder / OPTIMIZER).read_bytes()))
        torch.set_rng_state(safetensors.torch.load((folder / RANDOM).read_bytes())["cpu"])
