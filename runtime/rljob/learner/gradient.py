"""Runs packs forward and backward, and sums an update's gradient and metrics."""

import contextlib
import gc
import logging
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from rljob.core.errors import JobError, Reason
from rljob.core.inputs import Candidates
from rljob.core.learner import MAX_RATIO, SAMPLER_KL
from rljob.core.types import Datum
from rljob.learner.collectives import Collectives
from rljob.learner.loss.objective import TOKEN_METRICS, Objective
from rljob.learner.memory.activations import Activations
from rljob.learner.model import packing
from rljob.learner.model.forward import NARROWEST
from rljob.learner.model.packing import NO_RECORD, Branch, Pack
from rljob.learner.model.replay import RoutingReplay

log = logging.getLogger(__name__)

MeanGradient = tuple[Tensor, int, dict[str, float]]
"""The mean gradient over all trained tokens, how many were scored, and their metrics."""
Totals = dict[str, Tensor | int]
WARM_UP_TOKENS = 4096


class GradientAccumulator:
    def __init__(
        self,
        objective: Objective,
        activations: Activations,
        collectives: Collectives,
        *,
        truncated: bool = False,
    ) -> None:
        """`truncated` says that sampled tokens will come with their candidates."""
        self._objective, self._collectives, self._truncated = objective, collectives, truncated
        self._weights, self._forward = objective.weights, objective.forward
        self.activations = activations
        self.sharded = False
        """Whether each pass is a collective, of which all ranks must make equally many. A sharded
        rank cannot retry a micro-batch, as the others have gone on. So gradient checkpointing is
        always on, and running out of memory is final."""
        self._totals: Totals = defaultdict(int)

    @cached_property
    def _sum(self) -> Tensor:
        """This update's gradient. It is made on demand, once the last one's has been let go."""
        return torch.zeros_like(self._weights.master)

    @cached_property
    def _replay(self) -> RoutingReplay:
        return RoutingReplay(self._forward.model)  # On demand: a running job can turn replay on.

    @property
    def budget(self) -> int:
        """The most tokens to put in a pack, or 0 if each sequence runs alone."""
        return int(min(self._forward.budget, self.activations.capacity))

    def add(self, data: list[Datum]) -> None:
        self._run_all(self._accumulate, data)

    def measure(self, data: list[Datum]) -> None:
        """Add only the mismatch of data that was sampled under the present weights."""
        self._run_all(self._measure, data)

    def _run_all(self, run: Callable[[Pack], None], data: list[Datum]) -> None:
        for datum in data:
            if datum.routing is not None:
                self._replay.check_shape(datum.routing, len(datum.tokens))
        packs = self._plan(data)
        own = len(packs), any(datum.supervised for datum in data)
        most, supervised = max(self._collectives.all_gather(own)) if self.sharded else own
        spare = most - len(packs)
        while packs:
            if self._try(run, packs[0]):
                del packs[0]
            else:
                packs = self._plan(packing.data_of(packs))
        for _ in range(spare):
            self._try(self._take_part, self._filler(supervised=supervised))

    def _filler(self, *, supervised: bool) -> list[Branch]:
        """A pack whose result is not used, but which makes the same passes as a real one."""
        (branch,) = packing.single_sequence([0, 0])
        candidates = Candidates.of([[0]]) if self._truncated and not supervised else None
        datum = replace(branch.datum, candidates=candidates, supervised=supervised)
        return [replace(branch, datum=datum)]

    def _plan(self, data: list[Datum]) -> list[list[Branch]]:
        return packing.plan(data, self.budget, share=self._forward.shares_prefixes)

    def warm_up(self, spare: int, *, supervised: bool = False) -> None:
        """Compile, so that no step stalls, and measure what fits with `spare` bytes left free.

        `supervised` says that there will be demonstrations too.
        """

        def twice(pack: Pack) -> None:
            if supervised:
                self._forward_backward(replace(pack, supervised=True, candidates=None))
            run = partial(self._forward_backward, pack)
            run()  # The compiler takes memory of its own.
            self.activations.measure(run, len(pack.tokens), spare)

        while self._forward.mode == "compiled":
            before = self.activations.recompute_all
            width = min(self.budget, WARM_UP_TOKENS)
            fitted = self._try(twice, self._filler(supervised=False), width)
            if fitted and self.activations.recompute_all == before:
                break
        gc.collect()
        torch.cuda.empty_cache()  # NCCL, and a vLLM on the same GPU, have yet to start.

    def mean(self, weight: float) -> MeanGradient:
        """End the update: reduce over all ranks, and divide by the weight of all their tokens."""
        gradient, weight = self._sum, weight or 1
        if not self._weights.partial:  # else each pass has been reduced
            self._collectives.all_reduce(gradient)
        own = {name: float(total) for name, total in self._totals.items()}
        totals: dict[str, float] = defaultdict(float)
        for part in self._collectives.all_gather(own):
            for name, total in part.items():
                totals[name] = _joined(name, totals[name], total)
        del self._sum
        self._totals.clear()
        return gradient.div_(weight), int(totals["tokens"]), _means(totals, weight)

    def _try(self, run: Callable[[Pack], object], branches: list[Branch], width: int = 0) -> bool:
        """Run a pack. If that fails, add nothing, fall back to safer settings and return False."""
        forward, size = self._forward, max(packing.size_of(branches), width)
        try:
            with self.activations.fitting(size):
                run(packing.build(branches, forward.width(size)))
            return True
        except JobError:
            raise
        except torch.OutOfMemoryError as error:
            divisible = len(branches) > 1 or width > NARROWEST
            if self.sharded or not self.activations.back_off(size, divisible=divisible):
                field = "training.microBatchTokens" if divisible else "model.maxLength"
                raise JobError(
                    Reason.OUT_OF_MEMORY,
                    f"The trainer's GPU ran out of memory on {size} tokens, and gradient "
                    f"checkpointing cannot save more. Lower {field}.",
                ) from error
            log.warning("Out of memory on %d tokens: going on with %d", size, self.budget)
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
            forward.stop_compiling(error)
            # In torch 2.11, a checkpointed layer's hooks stay in force while its frame lives.
            traceback.clear_frames(error.__traceback__)
        gc.collect()  # The failed pass's activations hang on its traceback.
        return False

    def _forward_backward(self, pack: Pack) -> tuple[list[Tensor], Totals]:
        with self._forward.running(), contextlib.ExitStack() as stack:
            if pack.routing is not None:
                stack.enter_context(self._replay.replaying(self._forward.tensor(pack.routing)))
            loss, totals = self._loss(pack)
            return self._weights.gradient(loss), totals

    def _add_gradient(self, parts: list[Tensor]) -> None:
        for total, part in zip(self._sum.split([len(one) for one in parts]), parts, strict=True):
            total += part

    def _take_part(self, pack: Pack) -> Totals:
        """Add nothing to a pass, but take this rank's part of what the others add."""
        parts, totals = self._forward_backward(replace(pack, weights=0 * pack.weights))
        self._add_gradient(parts)
        return totals

    def _measure(self, pack: Pack) -> None:
        # With its backward pass, so that it runs the very kernels of training and compiles nothing.
        totals = self._take_part(pack)
        self._totals[SAMPLER_KL] += totals["mismatchKL"]
        self._totals["measured"] += totals["tokens"]

    def _accumulate(self, pack: Pack) -> None:
        parts, totals = self._forward_backward(pack)
        self._add_gradient(parts)

        # A shared token counts for each of its sequences, so that packing makes no difference.
        totals["read"] = int(pack.readers.sum())
        if pack.routing is not None:
            totals["recorded"] = int(pack.readers[pack.routing[:, 0, 0] != NO_RECORD].sum())
            totals["agreed"] = (self._replay.agreed() * self._forward.tensor(pack.readers)).sum()
        for name, total in totals.items():
            self._totals[name] = _joined(name, self._totals[name], total)

    def _loss(self, pack: Pack) -> tuple[Tensor, Totals]:
        loss, values = self._objective(pack)
        values["loss"] = loss = loss * self._forward.tensor(pack.weights)
        totals = {name: value.detach().sum(dtype=torch.float64) for name, value in values.items()}
        if "meanRatio" in values:
            totals[MAX_RATIO] = values["meanRatio"].detach().max()
        return loss.sum(), {**totals, "tokens": len(loss)}


def _joined(name: str, so_far: Any, more: Any) -> Any:
    """Two totals as one. A tensor stays on its device, as reading it would stall the GPU."""
    if name != MAX_RATIO:
        return so_far + more
    return more.clamp(min=so_far) if isinstance(more, Tensor) else max(so_far, more)


def _means(totals: dict[str, float], weight: float) -> dict[str, float]:
    means = {"loss": totals["loss"] / weight}
    for name in TOKEN_METRICS:
        if name in totals:
            means[name] = totals[name] / totals["tokens"]
    if MAX_RATIO in totals:
        means[MAX_RATIO] = totals[MAX_RATIO]
    if "measured" in totals:
        means[SAMPLER_KL] = totals[SAMPLER_KL] / totals["measured"]
    if "recorded" in totals:
        means["routingUnrecorded"] = 1 - totals["recorded"] / totals["read"]
        if totals["recorded"]:
            means["routingAgreement"] = totals["agreed"] / totals["recorded"]
    return means
