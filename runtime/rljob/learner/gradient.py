"""Sums the gradient of one update over samples as they arrive."""

import contextlib
import gc
import logging
from functools import cached_property

import torch
from torch import Tensor

from rljob.api.errors import JobError
from rljob.api.spec import Spec
from rljob.learner import losses
from rljob.learner.adapter import Adapter
from rljob.learner.model import checkpoint_layers
from rljob.learner.packing import NO_RECORD, Branch, Pack, build, plan, size_of
from rljob.learner.replay import Replay
from rljob.learner.scorer import Scorer
from rljob.rollouts import Sample

log = logging.getLogger(__name__)

WITNESSES = 8
"""The samples that measure the mismatch when none has an advantage."""


class Gradient:
    def __init__(self, spec: Spec, adapter: Adapter, scorer: Scorer) -> None:
        self._loss, self._temperature = spec.training.loss, spec.rollout.temperature
        self._adapter, self._scorer = adapter, scorer
        self._reset()

    def _reset(self) -> None:
        self._sum = torch.zeros_like(self._adapter.master)
        self._totals: dict[str, Tensor | int] = {}
        self._trained = 0
        self._waiting: list[Sample] = []
        self._idle: list[Sample] = []

    @cached_property
    def _replay(self) -> Replay:
        """Made on demand, since replay can be turned on in a running job."""
        return Replay(self._scorer.model)

    def add(self, samples: list[Sample]) -> None:
        """Run every pack that is full. The rest waits for more samples, or for `finish`."""
        for sample in samples:
            if sample.trained[:1].any():
                raise ValueError("A sample's first token cannot be trained: nothing predicts it.")
            if sample.routing is not None:
                self._replay.check_shape(sample)
            if count := int(sample.trained.sum()):
                self._trained += count
                if sample.advantage or self._loss.kl_coefficient:
                    self._waiting.append(sample)
                elif len(self._idle) < WITNESSES:
                    self._idle.append(sample)
        self._drain(leave=1)

    def finish(self) -> tuple[Tensor, int, dict[str, float]]:
        """The mean gradient over all trained tokens, how many were scored, and their metrics."""
        if not self._waiting and not self._totals:
            self._waiting = self._idle
        self._drain(leave=0)
        gradient, trained = self._sum, max(self._trained, 1)
        totals = {name: float(total) for name, total in self._totals.items()}
        self._reset()
        return gradient.div_(trained), int(totals.get("tokens", 0)), _means(totals, trained)

    def _drain(self, leave: int) -> None:
        packs = plan(self._waiting, self._scorer.budget)
        while len(packs) > leave:
            if self._attempt(packs[0]):
                del packs[0]
            else:
                packs = plan(_samples(packs), self._scorer.budget)
        self._waiting = _samples(packs)

    def _attempt(self, branches: list[Branch]) -> bool:
        """Train on a pack, or else step down to a way that may work. A failure adds nothing."""
        scorer, size = self._scorer, size_of(branches)
        try:
            self._train(build(branches, scorer.width(size)))
            return True
        except JobError:
            raise
        except torch.OutOfMemoryError as error:
            model = scorer.model
            if model.is_gradient_checkpointing or not model.supports_gradient_checkpointing:
                raise JobError(
                    "OutOfMemory",
                    f"The trainer's GPU ran out of memory on {size} tokens, and gradient "
                    "checkpointing cannot save more. Lower training.microBatchTokens or "
                    "model.maxLength.",
                ) from error
            log.warning("Out of memory on %d tokens: turning gradient checkpointing on", size)
            checkpoint_layers(model)
        except Exception:
            if scorer.way != "compiled":
                raise
            log.warning("The compiled model failed: going on without it", exc_info=True)
            scorer.way = "packed"
        gc.collect()  # The failed pass's activations hang on its traceback.
        return False

    def _train(self, pack: Pack) -> None:
        scorer, adapter = self._scorer, self._adapter
        with contextlib.ExitStack() as stack:
            stack.enter_context(scorer.running())
            if pack.routing is not None:
                stack.enter_context(self._replay.replaying(scorer.tensor(pack.routing)))
            loss, totals = self._loss_of(pack)
            parts = torch.autograd.grad(loss, adapter.parameters, materialize_grads=True)
        self._sum += torch.cat([part.flatten() for part in parts])

        totals["rows"] = pack.size
        if pack.routing is not None:
            totals["recorded"] = int((pack.routing[:, 0, 0] != NO_RECORD).sum())
            totals["agreed"] = self._replay.agreed()
        for name, total in totals.items():
            self._totals[name] = self._totals.get(name, 0) + total

    def _loss_of(self, pack: Pack) -> tuple[Tensor, dict[str, Tensor | int]]:
        scorer, base = self._scorer, None
        if self._loss.kl_coefficient:
            with torch.no_grad(), self._adapter.zeroed():
                base = scorer.logprobs(pack, self._temperature)
        tokens = losses.Tokens(
            log_p=scorer.logprobs(pack, self._temperature),
            log_q=scorer.tensor(pack.logprobs),
            advantages=scorer.tensor(pack.advantages),
            owners=scorer.tensor(pack.owners),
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
        values["loss"] = loss
        totals = {name: value.detach().sum(dtype=torch.float64) for name, value in values.items()}
        return loss.sum(), {**totals, "tokens": len(loss)}


def _samples(packs: list[list[Branch]]) -> list[Sample]:
    return [branch.sample for branches in packs for branch in branches]


def _means(totals: dict[str, float], trained: int) -> dict[str, float]:
    means = {"loss": totals.get("loss", 0) / trained}
    for name in ("mismatchKL", "meanRatio", "clippedFraction", "kl"):
        if name in totals:
            means[name] = totals[name] / totals["tokens"]
    if "recorded" in totals:
        means["routingUnrecorded"] = 1 - totals["recorded"] / totals["rows"]
        if totals["recorded"]:
            means["routingAgreement"] = totals["agreed"] / totals["recorded"]
    return means
