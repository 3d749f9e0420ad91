"""The forward pass, in the fastest mode that suits the model."""

import contextlib
import inspect
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor
from torch._inductor import config as inductor
from torch.fx.experimental import _config as shapes

from rljob.api.status import LearnerStatus
from rljob.core.inputs import Images
from rljob.learner.model import masks
from rljob.learner.model.attention import PACKED_ATTENTION
from rljob.learner.model.fused_lora import fuse_lora
from rljob.learner.model.head import Entropy, OutputHead, Scores, Targets, plain_scores
from rljob.learner.model.loading import CausalLM, decoder_layers
from rljob.learner.model.packing import Pack, build, single_sequence
from rljob.learner.model.recurrent import Recurrence
from rljob.learner.model.vision import ImageEncoder
from rljob.models.families import Family, family_of, why_unpacked

ForwardMode = Literal["compiled", "packed", "alone"]
"""`compiled`: packs, FlexAttention, and layers and head that are compiled once.
`packed`: packs under a dense mask. `alone`: one sequence at a time through the model's own forward.
"""

DENSE_MASK_TOKENS = 2048
"""The largest pack under a dense mask, whose cost is the square of its size."""
COMPILED_VARIANTS = 64
NARROWEST = 2 * masks.BLOCK
"""A pack of one block would be compiled apart."""


def fastest_mode(model: CausalLM) -> ForwardMode:
    if why_unpacked(model.config.to_dict()):
        return "alone"
    compiles = model.device.type == "cuda" and os.environ.get("TORCH_COMPILE_DISABLE") != "1"
    return "compiled" if compiles else "packed"


class Forward:
    """Computes the logprobs of a pack's trained tokens."""

    def __init__(
        self,
        model: CausalLM,
        micro_batch_tokens: int,
        mode: ForwardMode,
        encoder: ImageEncoder | None = None,
    ) -> None:
        self.model, self.mode, self.encoder = model, mode, encoder
        self._micro_batch_tokens = micro_batch_tokens
        config = model.config.to_dict()
        family = family_of(config) or Family(model.config.model_type)
        self._family = replace(family, vision=encoder.vision if encoder else None)
        self._slow_because = why_unpacked(config)
        self._config = model.config.get_text_config()
        self._head = OutputHead(model)
        self._own_attention = self._config._attn_implementation
        self._recurrence = Recurrence(model) if self._family.recurrent else None
        if mode == "compiled":
            self._compile()

    def _compile(self) -> None:
        torch._dynamo.config.recompile_limit = COMPILED_VARIANTS
        # Only the width varies: not a layer's constants, nor a size that happens to equal it.
        torch._dynamo.config.specialize_float, shapes.use_duck_shape = True, False
        # This fusion, which the gradient of a trained norm sets off, is compiled again by width.
        inductor.triton.mix_order_reduction = False
        # So the first layer shares the others' code.
        self.model.get_decoder().enable_input_require_grads()
        fuse_lora(self.model)
        for layer in decoder_layers(self.model):
            part: Any = layer
            if self._family.mixture:
                # Experts stay eager: replay and PEFT's expert adapter change them on every pass.
                part = getattr(layer, "self_attn", None) or layer.linear_attn
            # Only `forward`, so that FSDP's hooks stay outside.
            part.forward = torch.compile(part.forward, dynamic=True)

    def stop_compiling(self, error: Exception) -> None:
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
        self.mode, self._slow_because = "packed", f"compiling failed ({cause})"

    @property
    def status(self) -> LearnerStatus:
        causes = (self._slow_because, self._recurrence.fault if self._recurrence else None)
        slow = "; ".join(filter(None, causes)) or None
        return LearnerStatus(mode=cast(Any, self.mode.capitalize()), slow_because=slow)

    @property
    def shares_prefixes(self) -> bool:
        """Whether a pack may be a tree. A recurrent layer's state cannot branch."""
        return not self._recurrence

    @property
    def budget(self) -> int:
        """The most tokens to put in a pack, memory aside."""
        if self.mode == "packed":
            return min(self._micro_batch_tokens, DENSE_MASK_TOKENS)
        return self._micro_batch_tokens if self.mode == "compiled" else 0

    def width(self, size: int) -> int:
        """The size to pad a pack to."""
        return max(NARROWEST, size + -size % masks.BLOCK) if self.mode == "compiled" else size

    @contextlib.contextmanager
    def running(self, *, eager: bool = False) -> Iterator[None]:
        """Set the model up for `logprobs` and its backward pass."""
        compiled = self.mode == "compiled" and not eager
        attention = PACKED_ATTENTION if compiled else self._own_attention
        self._config._attn_implementation = attention
        with torch.compiler.set_stance("default" if compiled else "force_eager"):
            yield

    @torch.no_grad()
    def sequence_logprobs(self, tokens: list[int], images: Images = ()) -> Tensor:
        """The logprobs of `tokens[1:]` at temperature 1. It compiles nothing."""
        with self.running(eager=True):
            return self.logprobs(build(single_sequence(tokens, images)), 1.0, eager=True)

    def tensor(self, array: np.ndarray[Any, Any]) -> Tensor:
        return torch.from_numpy(array).to(self.model.device, non_blocking=True)

    def logprobs(self, pack: Pack, temperature: float, *, eager: bool = False) -> Tensor:
        return self.scores(pack, temperature, eager=eager).logprobs

    def scores(
        self, pack: Pack, temperature: float, *, entropy: Entropy = None, eager: bool = False
    ) -> Scores:
        compiled = self.mode == "compiled" and not eager
        tokens, sources = self.tensor(pack.tokens), self.tensor(pack.sources)
        targets = Targets(self.tensor(pack.targets), temperature, pack.candidates)
        if self.mode == "alone" and not pack.images:
            return plain_scores(self._own_logits(tokens, sources), targets, entropy=entropy)
        positions = self.tensor(pack.positions)
        inputs: dict[str, Any] = {"input_ids": tokens[None], "position_ids": positions[None]}
        if pack.images:
            assert self.encoder, "the task lets pictures through only if the model sees them"
            inputs |= self.encoder.inputs(pack, tokens)
        if self._recurrence:
            inputs["sequences"] = self._recurrence.sequences(pack, positions)
        mask = self._mask(pack, positions, compiled)
        output = self.model.get_decoder()(**inputs, attention_mask=mask, use_cache=False)
        hidden = output.last_hidden_state[0]
        return self._head.scores(hidden[sources], targets, entropy=entropy, compiled=compiled)

    def _mask(self, pack: Pack, positions: Tensor, compiled: bool) -> Any:
        """The decoder's `attention_mask`, or None if its own causal one will do."""
        both_ways = self.encoder if self.encoder and self.encoder.vision.bidirectional else None
        if not compiled and pack.sequences == 1 and not (both_ways and pack.images):
            return None
        reach = self.tensor(both_ways.reach(pack)) if both_ways else None
        visibility = masks.Visibility(self.tensor(pack.ends), positions, reach=reach)
        make = masks.block_mask if compiled else partial(masks.dense_mask, self.model.dtype)
        return masks.for_layers(self._family, self._config, visibility, make)

    def _own_logits(self, tokens: Tensor, sources: Tensor) -> Tensor:
        """Use the model's own head, which suits any family but holds all logits at once."""
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            logits = self.model(tokens[None], use_cache=False, logits_to_keep=sources).logits[0]
        else:
            logits = self.model(tokens[None], use_cache=False).logits[0, sources]
        return cast(Tensor, logits)
