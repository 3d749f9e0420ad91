"""AdamW on the master weights, with gradient clipping and a schedule."""

import math

import torch
from torch import Tensor

from rljob.api.training import Training
from rljob.learner.collectives import Collectives
from rljob.learner.weights.trainable import MOMENTS, STEP, State, Trainable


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
    def __init__(self, weights: Trainable) -> None:
        self._weights = weights
        self._adamw = torch.optim.AdamW([weights.master], fused=weights.master.is_cuda)

    def step(self, gradient: Tensor, norm: float, training: Training, rate: float) -> None:
        if norm > training.max_grad_norm:
            gradient.mul_(training.max_grad_norm / norm)
        self._adamw.param_groups[0].update(lr=rate, weight_decay=training.weight_decay)
        self._weights.master.grad = gradient
        self._adamw.step()
        self._adamw.zero_grad()
        self._weights.refresh()

    def state(self) -> State:
        """The state itself, which the next step changes. Its moments are laid out like `master`."""
        return dict(self._adamw.state.get(self._weights.master, {}))

    def restore(self, state: State) -> None:
        if state:
            self._adamw.load_state_dict(self._adamw.state_dict() | {"state": {0: state}})

    def broadcast_state(self, collectives: Collectives) -> None:
        """Take rank 0's state. Only that rank may have any so far."""
        master = self._weights.master
        own = self._adamw.state.get(master)
        if step := collectives.broadcast_object(float(own[STEP]) if own else 0.0):
            state = own or {name: torch.empty_like(master) for name in MOMENTS}
            for name in MOMENTS:
                collectives.broadcast(state[name])
            self.restore({**state, STEP: torch.tensor(step)})
