"""Puts pictures into a pack, through the frozen vision tower."""

import inspect
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rljob.core.inputs import Image
from rljob.learner.model.loading import CausalLM
from rljob.learner.model.packing import Indices, Pack
from rljob.models.families import Vision
from rljob.models.processor import Processor

CACHE_BYTES = 1 << 30


@dataclass(frozen=True)
class Features:
    """A picture as the decoder takes it."""

    embeddings: Tensor
    """[1 + deep layers, placeholders, hidden]. Qwen3-VL adds the further ones after its layers."""
    grid: tuple[int, int] | None
    """The rows and columns of its placeholders, if the family gives them positions."""


class ImageEncoder:
    """Encodes each picture once, and keeps the latest in the host's memory."""

    def __init__(self, model: CausalLM, vision: Vision, processor: Processor) -> None:
        self._model, self.vision, self.processor = model, vision, processor
        self._cache: OrderedDict[Image, Features] = OrderedDict()
        self._cached_bytes = 0

    def inputs(self, pack: Pack, tokens: Tensor) -> dict[str, Any]:
        """The decoder's arguments for a pack with pictures, in place of its ids."""
        decoder, device = self._model.get_decoder(), tokens.device
        features = [self._features(placed.image) for placed in pack.images]
        first, *deep = torch.cat([one.embeddings for one in features], 1).to(device)
        shown = torch.from_numpy(self._placeholders(pack)).to(device)
        padding = decoder.config.pad_token_id or 0
        ids = tokens.masked_fill(shown, padding)[None]
        embeddings = decoder.get_input_embeddings()(ids).masked_scatter(shown[None, :, None], first)
        inputs: dict[str, Any] = {"input_ids": None, "inputs_embeds": embeddings}
        if deep:
            inputs |= {"visual_pos_masks": shown[None], "deepstack_visual_embeds": deep}
        if getattr(decoder.config, "hidden_size_per_layer_input", 0):
            inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(ids, None)
        if self.vision.mrope:
            positions = _mrope_positions(pack, [one.grid for one in features if one.grid])
            inputs["position_ids"] = torch.from_numpy(positions).to(device)[:, None]
        return inputs

    def reach(self, pack: Pack) -> Indices:
        """The last token that each may see if pictures are bidirectional: the end of its run."""
        shown, index = self._placeholders(pack), np.arange(len(pack.tokens))
        goes_on = shown & np.append(shown[1:], False)
        reach: Indices = np.minimum.accumulate(np.where(goes_on, len(index), index)[::-1])
        return reach[::-1].copy()

    def _placeholders(self, pack: Pack) -> np.ndarray[Any, Any]:
        """Where pictures go. A placeholder elsewhere, which the policy sampled, is a token."""
        shown = np.zeros(len(pack.tokens), np.bool_)
        for placed in pack.images:
            span = slice(placed.start, placed.end)
            shown[span] = pack.tokens[span] == self.processor.placeholder
        return shown

    def _features(self, image: Image) -> Features:
        key = Image(image.digest, b"")  # so that the cache does not keep the file
        if key not in self._cache:
            self._cache[key] = self._encode(image)
            self._cached_bytes += self._cache[key].embeddings.nbytes
        self._cache.move_to_end(key)
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1].embeddings.nbytes
        return self._cache[key]

    @torch.no_grad()
    def _encode(self, image: Image) -> Features:
        model, encode = self._model, self._model.model.get_image_features
        given = self.processor.process(image).to(model.device, model.dtype)
        wanted = {
            name: given[name] for name in inspect.signature(encode).parameters if name in given
        }
        output = encode(**wanted, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        flat = [torch.cat([*level]).reshape(-1, level[0].shape[-1]) for level in levels]
        grid = None
        if self.vision.mrope:
            merged = given["image_grid_thw"][0] // model.config.vision_config.spatial_merge_size
            grid = int(merged[1]), int(merged[2])
        return Features(torch.stack(flat).to("cpu", model.dtype), grid)


def _mrope_positions(pack: Pack, grids: list[tuple[int, int]]) -> Indices:
    """Each token's time, row and column. A picture moves later tokens on by its longer side."""
    positions = np.tile(pack.positions, (3, 1))
    for placed, grid in zip(pack.images, grids, strict=True):
        start, end = placed.start, placed.end
        positions[:, start:end] = positions[0, start] + np.indices((1, *grid)).reshape(3, -1)
        positions[:, end : pack.ends[start]] += max(grid) - (end - start)
    return positions
