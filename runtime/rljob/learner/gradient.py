"""Sums the gradient of one update over samples as they arrive."""

import contextlib
import gc
import logging
import traceback
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from rljob.api.training import Training
from rljob.core.errors import JobError, Reason
from rljob.core.types import Datum
from rljob.learner import losses
from rljob.learner.backlog import Backlog, data_of
from rljob.learner.collectives import Collectives
from rljob.learner.model.forward import Forward
from rljob.learner.model.loading import checkpoint_layers
from rljob.learner.model.packing import NO_RECORD, Branch, Pack, build, plan, size_of
from rljob.learner.model.replay import RoutingReplay
from rljob.learner.weights.lora import LoraWeights

log = logging.getLogger(__name__)

MeanGradient = tuple[Tensor, int, dict[str, float]]
"""The mean gradient over all trained tokens, how many were scored, and their metrics."""
FILLER = Datum(np.zeros(2, np.int32), np.array([False, True]), *np.zeros((2, 2), np.float32))
"""What to run when only the pass matters."""


class GradientAccumulator:
    def __init__(
        self,
        training: Training,
        temperature: float,
        adapter: LoraWeights,
        forward: Forward,
        collectives: Collectives,
    ) -> None:
        self._loss, self._temperature = training.loss, temperature
        self._adapter, self._forward, self._collectives = adapter, forward, collectives
        self._backlog = Backlog(training, ranks=1)
        self.sharded = False
        """Whether passes are collectives. All ranks then make equally many, and none can be
        tried again: the others have gone on."""
        self._reset()

    def _reset(self) -> None:
        self._sum = torch.zeros_like(self._adapter.master)
        self._totals: dict[str, Tensor | int] = {}

    @cached_property
    def _replay(self) -> RoutingReplay:
        """Made on demand, since replay can be turned on in a running job."""
        return RoutingReplay(self._forward.model)

    def add(self, data: list[Datum]) -> None:
        """Run every pack that is full. The rest waits for more samples, or for `finish`."""
        self._backlog.add(data)
        self.train(*self._backlog.deal_full(self._forward.budget))

    def finish(self) -> MeanGradient:
        (data,), weight = self._backlog.deal_rest(self._forward.budget)
        self.train(data)
        return self.mean(weight)

    def train(self, data: list[Datum]) -> None:
        """Run these samples now. This and `mean` serve a driver, which has its own backlog."""
        for datum in data:
            if datum.routing is not None:
                self._replay.check_shape(datum)
        packs = plan(data, self._forward.budget)
        spare = max(self._collectives.all_gather(len(packs))) - len(packs) if self.sharded else 0
        while packs:
            if self._attempt(self._train, packs[0]):
                del packs[0]
            else:
                packs = plan(data_of(packs), self._forward.budget)
        for _ in range(spare):
            self._attempt(self._passes, *plan([FILLER], 0))

    def compile(self, batch_tokens: int) -> None:
        """For the widths that such a batch can need, so that no later step stalls on one."""

        def passes(pack: Pack) -> None:
            with contextlib.suppress(torch.OutOfMemoryError):  # No real pack need be that wide.
                self._passes(pack)

        forward = self._forward
        for width in sorted({forward.width(1), forward.width(min(batch_tokens, forward.budget))}):
            if forward.mode == "compiled":
                self._attempt(passes, *plan([FILLER], 0), width=width)
                gc.collect()
                torch.cuda.empty_cache()  # NCCL, and a vLLM on the same GPU, have yet to start.

    def mean(self, weight: float) -> MeanGradient:
        """End the update: reduce over all ranks, and divide by the weight of all their tokens."""
        gradient, weight = self._sum, weight or 1
        self._collectives.all_reduce(gradient)
        totals: dict[str, float] = {}
        own = {name: float(total) for name, total in self._totals.items()}
        for part in self._collectives.all_gather(own):
            totals |= {name: totals.get(name, 0) + value for name, value in part.items()}
        self._reset()
        return gradient.div_(weight), int(totals.get("tokens", 0)), _means(totals, weight)

    def _attempt(
        self, run: Callable[[Pack], object], branches: list[Branch], *, width: int = 0
    ) -> bool:
        """Run a pack, or else step down to a way that may work. A failure adds nothing."""
        forward, size = self._forward, max(size_of(branches), width)
        try:
            run(build(branches, forward.width(size)))
            return True
        except JobError:
            raise
        except torch.OutOfMemoryError as error:
            model = forward.model
            if model.is_gradient_checkpointing or not model.supports_gradient_checkpointing:
                raise JobError(
                    Reason.OUT_OF_MEMORY,
                    f"The trainer's GPU ran out of memory on {size} tokens, and gradient "
                    "checkpointing cannot save more. Lower training.microBatchTokens or "
                    "model.maxLength.",
                ) from error
            log.warning("Out of memory on %d tokens: turning gradient checkpointing on", size)
            checkpoint_layers(model)
        except Exception as error:
            if self.sharded and isinstance(error, TorchDynamoException):
                raise JobError(
                    Reason.COMPILE_FAILED,
                    f"Compiling failed for {size} tokens, and a sharded model cannot go on "
                    f"without it. Set TORCH_COMPILE_DISABLE to 1 in env. {str(error)[:500]}",
                ) from error
            if self.sharded or forward.mode != "compiled":
                raise
            log.warning("The compiled model failed: going on without it", exc_info=True)
            forward.mode = "packed"
            # In torch 2.11, a checkpointed layer's hooks stay in force while its frame lives.
            traceback.clear_frames(error.__traceback__)
        gc.collect()  # The failed pass's activations hang on its traceback.
        return False

    def _passes(self, pack: Pack) -> tuple[tuple[Tensor, ...], dict[str, Tensor | int]]:
        forward, adapter = self._forward, self._adapter
        with contextlib.ExitStack() as stack:
            stack.enter_context(forward.running())
            if pack.routing is not None:
                stack.enter_context(self._replay.replaying(forward.tensor(pack.routing)))
            loss, totals = self._loss_of(pack)
            parts = torch.autograd.grad(loss, adapter.parameters, materialize_grads=True)
        return parts, totals

    def _train(self, pack: Pack) -> None:
        parts, totals = self._passes(pack)
        self._sum += torch.cat([part.flatten() for part in parts])

        # A shared token counts for each of its samples, so that the packing makes no difference.
        totals["rows"] = int(pack.readers.sum())
        if pack.routing is not None:
            totals["recorded"] = int(pack.readers[pack.routing[:, 0, 0] != NO_RECORD].sum())
            totals["agreed"] = (self._replay.agreed() * self._forward.tensor(pack.readers)).sum()
        for name, total in totals.items():
            self._totals[name] = self._totals.get(name, 0) + total

    def _loss_of(self, pack: Pack) -> tuple[Tensor, dict[str, Tensor | int]]:
        forward, base = self._forward, None
        if self._loss.kl_coefficient:
            with torch.no_grad(), self._adapter.zeroed():
                base = forward.logprobs(pack, self._temperature)
        tokens = losses.LossInputs(
            log_p=forward.logprobs(pack, self._temperature),
            log_q=forward.tensor(pack.logprobs),
            advantages=forward.tensor(pack.advantages),
            owners=forward.tensor(pack.owners),
        )
        loss, clipped = losses.policy_loss(self._loss, tokens)
        values = {
            "mismatchKL": losses.divergence(tokens.log_ratio),
            "meanRatio": losses.ratio(tokens.log_ratio),
            "clippedFraction": clipped,
        }
        if base is not None:
            values["kl"] = losses.divergence(base - tokens.log_p)
            loss = loss + self._loss.kl_coefficient * values["kl"]
        values["loss"] = loss = loss * forward.tensor(pack.weights)
        totals = {name: value.detach().sum(dtype=torch.float64) for name, value in values.items()}
        return loss.sum(), {**totals, "tokens": len(loss)}


def _means(totals: dict[str, float], weight: float) -> dict[str, float]:
    means = {"loss": totals.get("loss", 0) / weight}
    for name in ("mismatchKL", "meanRatio", "clippedFraction", "kl"):
        if name in totals:
            means[name] = totals[name] / totals["tokens"]
    if "recorded" in totals:
        means["routingUnrecorded"] = 1 - totals["recorded"] / totals["rows"]
        if totals["recorded"]:
            means["routingAgreement"] = totals["agreed"] / totals["recorded"]
    return means
