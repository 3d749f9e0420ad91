"""The forward pass, in the fastest mode that suits the model."""

import contextlib
import inspect
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rljob.learner.model import masks
from rljob.learner.model.head import CPU_CHUNK, OutputHead
from rljob.learner.model.loading import CausalLM, decoder_layers
from rljob.learner.model.packing import Pack, build, single_sequence
from rljob.models.families import MIXTURES, PACKABLE

ForwardMode = Literal["compiled", "packed", "alone"]
"""`compiled`: packs, FlexAttention, and layers and head compiled at a few fixed widths.
`packed`: packs under a dense mask. `alone`: one sequence at a time through the model's own forward.
"""

DENSE_MASK_TOKENS = 2048
"""The largest pack under a dense mask, whose cost is the square of its size."""
COMPILED_VARIANTS = 64


def fastest_mode(model: CausalLM) -> ForwardMode:
    config = model.config
    # These kinds of RoPE change with the longest position in the pass.
    rope = str(getattr(config, "rope_parameters", None))
    if config.model_type not in PACKABLE or "dynamic" in rope or "longrope" in rope:
        return "alone"
    compiles = model.device.type == "cuda" and os.environ.get("TORCH_COMPILE_DISABLE") != "1"
    return "compiled" if compiles else "packed"


class Forward:
    """Computes the logprobs of a pack's trained tokens."""

    def __init__(self, model: CausalLM, micro_batch_tokens: int, mode: ForwardMode) -> None:
        self.model, self.mode = model, mode
        self._micro_batch_tokens = micro_batch_tokens
        self._head = OutputHead(model)
        self._own_attention = model.config._attn_implementation
        if mode == "compiled":
            self._compile()

    def _compile(self) -> None:
        torch._dynamo.config.recompile_limit = COMPILED_VARIANTS
        self.model.enable_input_require_grads()  # So the first layer shares the others' code.
        for layer in decoder_layers(self.model):
            if self.model.config.model_type in MIXTURES:
                # Experts stay eager: replay and PEFT's expert adapter change them on every pass.
                cast(Any, layer.self_attn).compile(dynamic=False)
            else:  # Only `forward`, so that FSDP's hooks stay outside.
                layer.forward = torch.compile(layer.forward, dynamic=False)

    @property
    def budget(self) -> int:
        """The most tokens to put in a pack."""
        if self.mode == "packed":
            return min(self._micro_batch_tokens, DENSE_MASK_TOKENS)
        return self._micro_batch_tokens if self.mode == "compiled" else 0

    def width(self, size: int) -> int:
        """The size to pad a pack to. Each new width costs a compilation, so there are few."""
        if self.mode != "compiled":
            return size
        quarter = _round_up(self.budget, 4 * masks.BLOCK) // 4
        return quarter if size <= quarter else max(4 * quarter, _round_up(size, quarter))

    @contextlib.contextmanager
    def running(self, *, eager: bool = False) -> Iterator[None]:
        """Set the model up for `logprobs` and its backward pass."""
        compiled = self.mode == "compiled" and not eager
        attention = "flex_attention" if compiled else self._own_attention
        self.model.config._attn_implementation = attention
        with torch.compiler.set_stance("default" if compiled else "force_eager"):
            yield

    @torch.no_grad()
    def sequence_logprobs(self, tokens: list[int]) -> Tensor:
        """The logprobs of `tokens[1:]` at temperature 1. It compiles nothing."""
        with self.running(eager=True):
            return self.logprobs(build(single_sequence(tokens)), 1.0, eager=True)

    def tensor(self, array: np.ndarray[Any, Any]) -> Tensor:
        return torch.from_numpy(array).to(self.model.device, non_blocking=True)

    def logprobs(self, pack: Pack, temperature: float, *, eager: bool = False) -> Tensor:
        compiled = self.mode == "compiled" and not eager
        tokens, sources, targets = map(self.tensor, (pack.tokens, pack.sources, pack.targets))
        if self.mode == "alone":
            return self._through_own_head(tokens, sources, targets, temperature)
        ends, positions = self.tensor(pack.ends), self.tensor(pack.positions)
        mask = None
        if compiled:
            mask = masks.for_layers(self.model.config, partial(masks.block_mask, ends, positions))
        elif pack.sequences > 1:
            make = partial(masks.dense_mask, ends, positions, self.model.dtype)
            mask = masks.for_layers(self.model.config, make)
        hidden = self.model.get_decoder()(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=mask,
            use_cache=False,
        ).last_hidden_state[0]
        return self._head.logprobs(hidden[sources], targets, temperature, compiled=compiled)

    def _through_own_head(
        self, tokens: Tensor, sources: Tensor, targets: Tensor, temperature: float
    ) -> Tensor:
        """Use the model's own head, which suits any family but holds all logits at once."""
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            logits = self.model(tokens[None], use_cache=False, logits_to_keep=sources).logits[0]
        else:
            logits = self.model(tokens[None], use_cache=False).logits[0, sources]
        chunks = zip(logits.split(CPU_CHUNK), targets.split(CPU_CHUNK), strict=True)
        return -torch.cat(
            [cross_entropy(z.float() / temperature, ids, reduction="none") for z, ids in chunks]
        )


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
