"""Puts together the model, its adapter and its optimiser."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from transformers.utils.logging import disable_progress_bar

from rljob.api.engine import trainer_memory_fraction
from rljob.api.spec import Spec
from rljob.api.training import Training
from rljob.core.errors import JobError, Reason
from rljob.core.learner import PEAK_MEMORY, GpuSplit, Probes, Update, Weights
from rljob.core.types import Datum
from rljob.core.workspace import Workspace
from rljob.learner.backlog import Backlog
from rljob.learner.collectives import Collectives
from rljob.learner.gradient import GradientAccumulator, MeanGradient
from rljob.learner.loss.function import LossFunction
from rljob.learner.loss.objective import Objective
from rljob.learner.memory.activations import Activations
from rljob.learner.memory.split import split_gpu
from rljob.learner.model.forward import Forward, ForwardMode, fastest_mode
from rljob.learner.model.loading import choose_device, load_model
from rljob.learner.model.sharding import Shards, gathered_bytes
from rljob.learner.model.vision import ImageEncoder
from rljob.learner.optimizer import Optimizer, learning_rate
from rljob.learner.probes import Prober
from rljob.learner.weights.export import Export
from rljob.learner.weights.lora import LoraWeights
from rljob.learner.weights.lora_files import ServedFile, adapter_files, load_adapter, serialise
from rljob.learner.weights.lora_targets import add_lora
from rljob.learner.weights.stored import StoredAdapter, read_start, write_files
from rljob.models import hub
from rljob.models.processor import Processor
from rljob.models.support import served_vision
from rljob.store.layout import OPTIMIZER, RANDOM

log = logging.getLogger(__name__)

ADAPTER_COPIES = 4
"""Memory is kept free for so many: the optimiser's moments, and a pass's gradient twice."""
NCCL_BYTES = 2 * 2**30


class TorchLearner:
    """The `Learner` of one rank. Several ranks have one each, behind a `Driver`."""

    def __init__(self, mode: ForwardMode | None = None, *, distributed: bool = False) -> None:
        """Leave `mode` out to get the fastest that suits the model and the device."""
        self._requested_mode, self._collectives = mode, Collectives(distributed)
        self._split: GpuSplit | None = None
        self._workspaces: Sequence[Workspace] = ()

    def use_code(self, workspaces: Sequence[Workspace]) -> None:
        self._workspaces = workspaces

    def share_gpu(self, spec: Spec, commit: str | None) -> GpuSplit | None:
        if torch.cuda.is_available():
            self._split = split_gpu(spec, commit, torch.cuda.get_device_properties().total_memory)
        if self._split:
            log.info("The trainer gets %.0f%% of the shared GPU", 100 * self._split.trainer)
        return self._split

    def start(self, spec: Spec, commit: str | None, checkpoint: Path | None) -> None:
        stored = read_start(spec.lora, checkpoint)
        hub.fetch_weights(spec.model, commit)
        self.load(spec, commit)
        self._backlog = Backlog(spec.training, ranks=1, share=self.forward.shares_prefixes)
        if stored:
            self.restore(stored)

    def load(self, spec: Spec, commit: str | None) -> None:
        """Get the model ready, with a fresh adapter. This needs no other rank."""
        try:
            self._load(spec, commit)
        except torch.OutOfMemoryError as error:
            remedy = "Raise" if spec.trainer.shard_model else "Set trainer.shardModel, and raise"
            raise JobError(
                Reason.OUT_OF_MEMORY,
                f"{spec.model.name} does not fit on the trainer's GPU. "
                f"{remedy} trainer.gpus or trainer.replicas.",
            ) from error

    def _load(self, spec: Spec, commit: str | None) -> None:
        disable_progress_bar()
        training, rollout = spec.training, spec.rollout
        torch.manual_seed(training.seed)
        share = self._split.trainer if self._split else trainer_memory_fraction(spec)
        device = choose_device(spec.trainer.gpus, share)
        loss = LossFunction(training.loss, self._workspaces)
        if training.loss.function:
            loss.try_out(device)
        shards = Shards() if spec.trainer.shard_model else None
        vision = served_vision(spec, hub.read_config(spec.model, commit))
        processor = vision and Processor(spec.model, commit)
        model = (shards.load if shards else load_model)(spec.model, commit, device)
        self.adapter = LoraWeights(model, add_lora(model, spec.lora, commit), training.seed)
        encoder = ImageEncoder(model, vision, processor) if vision and processor else None
        mode = self._requested_mode or fastest_mode(model)
        self.forward = Forward(model, training.micro_batch_tokens, mode, encoder)
        # A sharded rank cannot retry a micro-batch that ran out of memory.
        must = shards is not None and model.supports_gradient_checkpointing
        always = training.gradient_checkpointing or must
        activations = Activations(model, self.forward.budget, recompute_all=always)
        objective = Objective(training.loss, loss, rollout.temperature, self.adapter, self.forward)
        self.gradient = GradientAccumulator(
            objective, activations, self._collectives, truncated=rollout.truncates
        )
        spare = ADAPTER_COPIES * self.adapter.master.nbytes + NCCL_BYTES * (spec.trainer.ranks > 1)
        spare += gathered_bytes(model) if shards else 0
        self.gradient.warm_up(spare, supervised=bool(spec.warm_start))
        if shards:
            shards.apply_fsdp(model)
            self.gradient.sharded = True
        shard_group = self._collectives if shards else Collectives()
        self.probes = Prober(self.forward, self.adapter, spec.model.max_length, shard_group)
        self._optimizer = Optimizer(self.adapter)
        self._served_file = ServedFile(self.adapter)
        self._step_start: tuple[Tensor, dict[str, Tensor]] | None = None
        packs = f", up to {self.gradient.budget} tokens a pass" if self.gradient.budget else ""
        log.info(
            "Training %d weights on %s, %s%s",
            len(self.adapter.master),
            device,
            self.forward.mode,
            packs,
        )

    def restore(self, stored: StoredAdapter) -> None:
        load_adapter(self.adapter, stored)
        if OPTIMIZER in stored.files:
            self._optimizer.restore(safetensors.torch.load(stored.files[OPTIMIZER]))
            torch.set_rng_state(safetensors.torch.load(stored.files[RANDOM])["cpu"])

    def broadcast_state(self) -> None:
        """Take rank 0's state, from device to device. Files would fill every rank's memory."""
        self._collectives.broadcast(self.adapter.master)
        self.adapter.refresh()
        self._optimizer.broadcast_state(self._collectives)
        torch.set_rng_state(self._collectives.broadcast_object(torch.get_rng_state()))

    def verification(self, folder: Path) -> Probes:
        base, adapters = self.probes.verification()
        return Probes(base, [adapter.write(folder) for adapter in adapters], self.probes.picture())

    def accumulate(self, data: list[Datum]) -> None:
        self._backlog.add(data)
        self.gradient.add(*self._backlog.take_full(self.gradient.budget))

    def mean_gradient(self) -> MeanGradient:
        (data,), weight = self._backlog.take_rest(self.gradient.budget)
        self.gradient.add(data)
        return self.gradient.mean(weight)

    def update(self, training: Training, step: int, last: bool) -> Update:
        return self.apply(self.mean_gradient(), training, step, last)

    def apply(self, mean: MeanGradient, training: Training, step: int, last: bool) -> Update:
        if step == 1 and self._step_start is None:
            # The moments of a warm start are of another loss, and would shrink the first steps.
            self._optimizer = Optimizer(self.adapter)
        if not last and self._step_start is None:
            self._step_start = self._state()
        gradient, tokens, metrics = mean
        # Ranks with unequal threads would round the norm differently, and so drift apart.
        norm = self._collectives.broadcast_object(float(gradient.square().sum().sqrt()))
        rate = learning_rate(training, step)
        metrics |= {"gradNorm": norm, "learningRate": rate}
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        applied = len(finite) == len(metrics)
        if applied and tokens:
            self._optimizer.step(gradient, norm, training, rate)
        if last:
            self._step_start = None
        if gradient.is_cuda:
            finite[PEAK_MEMORY] = torch.cuda.max_memory_allocated() / 2**30
            torch.cuda.reset_peak_memory_stats()
        return Update(applied, tokens, finite, self.forward.status)

    def export(self, folder: Path, check: list[int] | None) -> Weights:
        return self.serialise(check).write(folder)

    def serialise(self, check: list[int] | None) -> Export:
        """What `export` writes: the adapter in the serving dtype."""
        weights = self._served_file.read()
        return Export(self.adapter.config, weights, self.probes.check(check) if check else None)

    def save(self, folder: Path) -> None:
        write_files(folder, self.files())

    def files(self) -> dict[str, bytes]:
        """What `save` writes, which is the same on any number of ranks."""
        weights, optimizer = self._step_start or self._state()
        return adapter_files(self.adapter, weights) | {
            OPTIMIZER: serialise(optimizer),
            RANDOM: serialise({"cpu": torch.get_rng_state()}),
        }

    def _state(self) -> tuple[Tensor, dict[str, Tensor]]:
        return self.adapter.master.to("cpu", copy=True), self._optimizer.state()
