"""Router replay: each token takes the experts that the sampler gave it."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rljob.core.errors import JobError, Reason
from rljob.core.types import Routing
from rljob.learner.model.loading import CausalLM, decoder_layers
from rljob.learner.model.packing import NO_RECORD
from rljob.models.families import Mixture
from rljob.models.support import invalid, require_mixture

ZERO_TOKENS = 32
"""The length from which a record of only zeros is bad, even with one expert a token."""


class RoutingReplay:
    """Makes routers choose the recorded experts. Their weights stay live, with a gradient."""

    def __init__(self, model: CausalLM) -> None:
        self._mixture = require_mixture("routerReplay.enabled", model.config.to_dict())
        layers = decoder_layers(model)
        self._routers: dict[int, Any] = {
            index: router
            for index, layer in enumerate(layers)
            if (router := dict(layer.named_modules()).get(self._mixture.router)) is not None
        }
        if not self._routers:
            raise invalid("routerReplay.enabled: no layer of the model has a router.")
        router, config = next(iter(self._routers.values())), model.config.get_text_config()
        self._experts = getattr(router, "num_experts", None) or config.num_experts
        self._shape = (len(layers), getattr(router, "top_k", None) or config.top_k_experts)
        self._agreed: dict[int, Tensor] = {}

    def check_shape(self, routing: Routing, tokens: int) -> None:
        if routing.shape[1:] != self._shape or len(routing) > tokens:
            raise _bad_record(
                f"has the shape {list(routing.shape)} for {tokens} tokens, "
                f"{self._shape[0]} layers and {self._shape[1]} experts a token"
            )
        if (highest := routing.max(initial=0)) >= self._experts:
            raise _bad_record(f"names expert {highest}, but the model has {self._experts}")

    @contextlib.contextmanager
    def replaying(self, routing: Tensor) -> Iterator[None]:
        """Replay in this block. Include the backward pass, as checkpointed layers run again."""
        self._check_choices(routing)
        self._agreed = {}
        with contextlib.ExitStack() as hooks:
            for index, router in self._routers.items():
                hook = partial(self._reroute, index, routing[:, index].long())
                hooks.enter_context(router.register_forward_hook(hook))
            yield
        if silent := self._routers.keys() - self._agreed.keys():
            raise JobError(
                Reason.REPLAY_NOT_APPLIED,
                f"The router of layer {min(silent)} was never called, so its record was not used.",
            )

    def agreed(self) -> Tensor:
        """For each token of the last pass, the share of routers that agreed with its record."""
        return torch.stack([*self._agreed.values()]).double().mean(0)

    def _check_choices(self, routing: Tensor) -> None:
        ids = routing[routing[:, 0, 0] != NO_RECORD][:, [*self._routers]].sort(-1).values
        repeated = (ids[..., 1:] == ids[..., :-1]).any(-1)
        if repeated.any():
            token, column = repeated.nonzero()[0].tolist()
            layer, choice = [*self._routers][column], ids[token, column].tolist()
            fault = f"repeats an expert ({choice})" if any(choice) else "is all zeros"
            raise _bad_record(f"{fault} in layer {layer}")
        if len(ids) >= ZERO_TOKENS and not ids.any():
            raise _bad_record("is all zeros")

    def _reroute(
        self, index: int, record: Tensor, router: Any, _inputs: Any, outputs: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        live = dict(zip(self._mixture.returns, outputs, strict=True))
        ids = torch.where(record == NO_RECORD, live["ids"], record)
        self._agreed[index] = (record[:, :, None] == live["ids"][:, None, :]).any(-1).all(-1)
        weights = _gate(self._mixture, router, live["logits"], ids).to(live["weights"].dtype)
        replayed = live | {"ids": ids, "weights": weights}
        return tuple(replayed[name] for name in self._mixture.returns)


def _gate(mixture: Mixture, router: Any, logits: Tensor, ids: Tensor) -> Tensor:
    """The weights that the family's router would give these experts."""
    logits = logits.float()
    if mixture.gate == "softmax of chosen":
        return logits.gather(1, ids).softmax(-1)
    if mixture.gate == "scaled share":  # Its router returns probabilities, and not logits.
        chosen = logits.gather(1, ids)
        scale: Tensor = router.per_expert_scale
        return chosen / (chosen.sum(-1, keepdim=True) + 1e-20) * scale[ids]
    scores = logits.softmax(-1) if mixture.gate == "softmax" else logits.sigmoid()
    weights = scores.gather(1, ids)
    if router.norm_topk_prob:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * float(getattr(router, "routed_scaling_factor", 1))


def _bad_record(fault: str) -> JobError:
    return JobError(
        Reason.BAD_ROUTING,
        f"The routing that vLLM returned {fault}. Its expert kernel may not record routing: "
        "check inference.image and inference.args, or turn routerReplay.enabled off.",
    )
