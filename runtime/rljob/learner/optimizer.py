"""AdamW on the adapter, with gradient clipping and a schedule."""

import math

import torch
from torch import Tensor

from rljob.api.training import Training
from rljob.learner.collectives import Collectives
from rljob.learner.weights.lora import LoraWeights


def learning_rate(training: Training, step: int) -> float:
    """The rate of a step, counted from 1. It is never zero, which would waste the step."""
    if step <= training.warmup_steps:
        return training.learning_rate * step / training.warmup_steps
    span = max(training.steps, step) - training.warmup_steps
    progress = (step - training.warmup_steps - 1) / span
    factors = {
        "Constant": 1.0,
        "Linear": 1 - progress,
        "Cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return training.learning_rate * factors[training.schedule]


class Optimizer:
    def __init__(self, adapter: LoraWeights) -> None:
        self._adapter = adapter
        self._adamw = torch.optim.AdamW([adapter.master], fused=adapter.master.is_cuda)

    def step(self, gradient: Tensor, norm: float, training: Training, rate: float) -> None:
        if norm > training.max_grad_norm:
            gradient.mul_(training.max_grad_norm / norm)
        self._adamw.param_groups[0].update(lr=rate, weight_decay=training.weight_decay)
        self._adapter.master.grad = gradient
        self._adamw.step()
        self._adamw.zero_grad()
        self._adapter.refresh()

    def state(self) -> dict[str, Tensor]:
        """Copy the state to the CPU. The moments are laid out like `master`."""
        state = self._adamw.state.get(self._adapter.master, {})
        return {name: value.to("cpu", copy=True) for name, value in state.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        if state:
            self._adamw.load_state_dict(self._adamw.state_dict() | {"state": {0: state}})

    def broadcast_state(self, collectives: Collectives) -> None:
        """Take rank 0's state. Only that rank may have any so far."""
        master = self._adapter.master
        own = self._adamw.state.get(master)
        if step := collectives.broadcast_object(float(own["step"]) if own else 0.0):
            moments = ("exp_avg", "exp_avg_sq")
            state = own or {name: torch.empty_like(master) for name in moments}
            for name in moments:
                collectives.broadcast(state[name])
            self.restore({**state, "step": torch.tensor(step)})
