"""Tiny quantised checkpoints, laid out as published ones are, and what their weights stand for.

Nothing here uses the libraries' quantisers, so it is a reference for their dequantisers.
"""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
MATRIX = re.compile(r"layers\.\d+\..*(proj|proj_qkv|proj_z|proj_with_mqa|\.w[123])(\.weight)?$")
TOWER = re.compile("visual|vision")


def fp8(weight, block, suffix="weight_scale", scale_dtype=torch.float32):
    """`block` is the rows and columns that share a scale, with None for all of them."""
    rows, columns = (size or whole for size, whole in zip(block, weight.shape[-2:], strict=True))
    stored, plain = torch.empty_like(weight, dtype=FP8), torch.empty_like(weight)
    counts = -(-weight.shape[-2] // rows), -(-weight.shape[-1] // columns)
    scales = torch.empty(*weight.shape[:-2], *counts, dtype=scale_dtype)
    for i in range(counts[0]):
        for j in range(counts[1]):
            part = ..., slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
            scales[..., i, j] = weight[part].abs().amax((-2, -1)) / 448
            scale = scales[..., i, j, None, None].float()
            stored[part] = (weight[part] / scale).clamp(-448, 448).to(FP8)
            plain[part] = stored[part].float() * scale
    return {"weight": stored, suffix: scales}, plain


def fp8_static(weight, names, shape):
    parts, plain = fp8(weight, (None, None))
    scales = parts["weight_scale"].reshape(shape), torch.full(shape, 0.05)
    return {"weight": parts["weight"], **dict(zip(names, scales, strict=True))}, plain


def integers(weight, bits, group=None, symmetric=True):
    groups = weight.unflatten(1, (-1, group or weight.shape[1]))
    half = 2 ** (bits - 1)
    scale = (groups.abs().amax(-1, keepdim=True) / (half - 1)).bfloat16()
    zero = torch.full(scale.shape, half) + (0 if symmetric else torch.randint(-2, 3, scale.shape))
    codes = (groups / scale + zero).round().clamp(0, 2 * half - 1)
    parts = {
        "weight_packed": _words(codes.flatten(1), bits),
        "weight_scale": scale[..., 0],
        "weight_shape": torch.tensor(weight.shape),
    }
    if not symmetric:
        parts["weight_zero_point"] = _words(zero[..., 0].T, bits).T
    return parts, ((codes - zero) * scale.float()).flatten(1)


def _words(codes, bits):
    shifts = torch.arange(0, 32, bits)
    return (codes.long().unflatten(1, (-1, len(shifts))) << shifts).sum(-1).to(torch.int32)


def _fp4(groups, scale):
    """Two codes to a byte, and the numbers that they stand for."""
    index = ((groups / scale).abs()[..., None] - FP4).abs().argmin(-1)
    codes = (index + 8 * (groups < 0)).to(torch.uint8)
    plain = FP4[index] * groups.sign() * scale
    return codes[..., 0::2] | codes[..., 1::2] << 4, plain.flatten(-2)


def mxfp4(weight):
    groups = weight.unflatten(-1, (-1, 32))
    exponent = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    packed, plain = _fp4(groups, 2**exponent)
    scale = (exponent[..., 0] + 127).to(torch.uint8)
    return {"weight_packed": packed.flatten(-2), "weight_scale": scale}, plain


def nvfp4(weight):
    groups, overall = weight.unflatten(-1, (-1, 16)), torch.tensor([1024.0])
    scale = (groups.abs().amax(-1, keepdim=True) / 6 * overall).to(FP8)
    packed, plain = _fp4(groups, scale.float() / overall)
    parts = {"weight_packed": packed.flatten(-2), "weight_scale": scale[..., 0]}
    return parts | {"weight_global_scale": overall}, plain


def gpt_oss_experts(weight):
    parts, plain = mxfp4(weight.mT)
    blocks = parts["weight_packed"].unflatten(-1, (-1, 16))
    return {"weight_blocks": blocks, "weight_scales": parts["weight_scale"]}, plain.mT


def compressed(layout, inputs=None, **weights):
    """The `quantization_config` of a compressed-tensors checkpoint."""
    weights = {"symmetric": True, "dynamic": False} | weights
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }


_E4M3 = {"type": "float", "num_bits": 8}
_DYNAMIC = _E4M3 | {"symmetric": True, "dynamic": True}
_STATIC = _E4M3 | {"symmetric": True, "dynamic": False, "strategy": "tensor"}
_FLOATS = partial(compressed, "float-quantized", **_E4M3)
_INTEGERS = partial(compressed, "pack-quantized", type="int")
_E2M1 = {"type": "float", "num_bits": 4}
FORMATS = {
    "fp8-block": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        partial(fp8, block=(128, 128), suffix="weight_scale_inv"),
    ),
    "fp8-tensor": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        partial(fp8_static, names=("weight_scale", "input_scale"), shape=()),
    ),
    "fp8-mistral": (
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        partial(fp8_static, names=("weight_scale_inv", "activation_scale"), shape=()),
    ),
    "mxfp4": ({"quant_method": "mxfp4"}, gpt_oss_experts),
    "ct-fp8-dynamic": (
        _FLOATS(_DYNAMIC | {"strategy": "token"}, strategy="channel"),
        partial(fp8, block=(1, None), scale_dtype=torch.bfloat16),
    ),
    "ct-fp8-block": (
        _FLOATS(
            _DYNAMIC | {"strategy": "group", "group_size": 128},
            strategy="block",
            block_structure=[128, 128],
        ),
        partial(fp8, block=(128, 128), scale_dtype=torch.bfloat16),
    ),
    "ct-fp8-static": (
        _FLOATS(_STATIC, strategy="tensor"),
        partial(fp8_static, names=("weight_scale", "input_scale"), shape=(1,)),
    ),
    "ct-w4a16": (
        _INTEGERS(num_bits=4, strategy="group", group_size=32),
        partial(integers, bits=4, group=32),
    ),
    "ct-w4a16-asymmetric": (
        _INTEGERS(num_bits=4, strategy="group", group_size=32, symmetric=False),
        partial(integers, bits=4, group=32, symmetric=False),
    ),
    "ct-w8a16": (_INTEGERS(num_bits=8, strategy="channel"), partial(integers, bits=8)),
    "ct-mxfp4a16": (
        compressed(
            "mxfp4-pack-quantized",
            **_E2M1,
            strategy="group",
            group_size=32,
            scale_dtype="torch.uint8",
        ),
        mxfp4,
    ),
    "ct-nvfp4a16": (
        compressed("nvfp4-pack-quantized", **_E2M1, strategy="tensor_group", group_size=16),
        nvfp4,
    ),
}
"""Each format's `quantization_config`, and what turns a matrix into its tensors."""


def quantize(model, form):
    """Quantise a tiny model's folder in place. Return a folder with the same weights, plain."""
    settings, encode = FORMATS[form]
    reference = shutil.copytree(model, model.with_name(f"{model.name}-plain"))
    stored, plain, skipped = {}, load_file(model / "model.safetensors"), ["lm_head"]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name, weight in plain.items():
            module = name.removesuffix(".weight")
            chosen = MATRIX.search(name) and not TOWER.search(name)
            if not chosen or (form == "mxfp4" and ".experts." not in name):
                stored[name] = weight
                skipped += [module] if weight.ndim == 2 and module != name else []
                continue
            parts, plain[name] = encode(weight)
            for part, tensor in parts.items():
                whole = part.startswith("weight")
                stored[name + part.removeprefix("weight") if whole else f"{module}.{part}"] = tensor
    save(stored, model)
    save(plain, reference)
    key = "ignore" if form.startswith("ct-") else "modules_to_not_convert"
    edit_config(model, quantization_config=settings | {key: sorted(set(skipped))})
    return reference


def save(tensors, folder):
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
