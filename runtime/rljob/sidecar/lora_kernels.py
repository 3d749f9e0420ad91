"""Tile sizes for vLLM's LoRA kernels, in the files that it reads from VLLM_TUNED_CONFIG_FOLDER.

vLLM's defaults suit no GPU in particular. These were the fastest of 33 on an H200, at rank 32 with
three adapters in a batch, over the layers of Qwen3-0.6B and Qwen3-4B.
"""

import json
from pathlib import Path

GPUS = ("NVIDIA_H200", "NVIDIA_H100_80GB_HBM3")
"""The same chip. On any other, vLLM finds no file and keeps its defaults."""
MOST_SLICES = 16
"""vLLM fails on a merged layer whose number of parts is not listed."""

SHRINK = {
    32: (16, 128, 32, 2),
    96: (32, 64, 16, 3),
    768: (64, 128, 4, 3),
}
"""block_m, block_k, split_k and num_stages, by a batch's tokens. vLLM takes the nearest."""
EXPAND = {96: (32, 64, 4), 288: (64, 128, 4), 4096: (128, 128, 8)}
"""Likewise block_m, block_n and num_warps."""

Tiles = dict[str, int]


def shrink_tiles(block_m: int, block_k: int, split_k: int, num_stages: int) -> Tiles:
    sizes = {"block_m": block_m, "block_n": 32, "block_k": block_k, "split_k": split_k}
    return sizes | {"num_warps": 4, "num_stages": num_stages, "num_ctas": 1}


def expand_tiles(block_m: int, block_n: int, num_warps: int) -> Tiles:
    sizes = {"block_m": block_m, "block_n": block_n, "block_k": 32}
    return sizes | {"num_warps": num_warps, "num_stages": 1, "num_ctas": 1}


def write_configs(folder: Path) -> None:
    shrink = _table({tokens: shrink_tiles(*row) for tokens, row in SHRINK.items()})
    expand = _table({tokens: expand_tiles(*row) for tokens, row in EXPAND.items()})
    for gpu in GPUS:
        (folder / f"{gpu}_SHRINK.json").write_text(shrink)
        for adds_to_output in ("TRUE", "FALSE"):
            (folder / f"{gpu}_EXPAND_{adds_to_output}.json").write_text(expand)


def _table(by_tokens: dict[int, Tiles]) -> str:
    """vLLM looks up adapters, slices, tokens, input width and output width, in that order."""
    any_width = {tokens: {0: {0: tiles}} for tokens, tiles in by_tokens.items()}
    return json.dumps({0: dict.fromkeys(range(1, MOST_SLICES + 1), any_width)})
