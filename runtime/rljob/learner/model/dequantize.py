"""A checkpoint's tensors, read as if it had never been quantised.

transformers is given these, and never learns of the quantisation. Its own dequantisers drop some
scales silently, or act only once the whole model is loaded, which is too late for sharding.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from rljob.api.training import Model
from rljob.models import hub
from rljob.models.families import Config
from rljob.models.quantization import BLOCK, COMPRESSED, FP8, Quantization
from rljob.models.support import invalid

OF_WEIGHTS = re.compile(
    r"(weight|proj)_(scale|scale_inv|scale_2|global_scale|zero_point|g_idx|packed|blocks|scales)$"
)
"""The names of tensors that change what a weight means."""
OF_ACTIVATIONS = re.compile(r"[._](input_scale|input_zero_point|activation_scale|[kv]_scale)$")
"""The names of tensors that neither side uses, as neither quantises activations."""
EXPERT = re.compile(r"(.*\.experts)\.\d+\.(?:gate|up|down)_proj\.weight")
FUSED = (
    *(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3")),
    *(("q_a_proj", "kv_a_proj_with_mqa"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")),
)
"""The modules that vLLM joins into one matrix."""


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is made when it is indexed, as transformers does to a file's slices."""

    make: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.make()[index]


def refuse_unused_scales(model: str, names: Iterable[str]) -> None:
    if unused := sorted(filter(OF_WEIGHTS.search, names)):
        raise invalid(
            f"{model} has {unused[0]}, which no quantization_config in its config.json accounts "
            "for. Use the model's bfloat16 weights, or mend its config.json."
        )


def join_experts(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Stack any experts that a quantiser has stored one by one."""
    layers = Counter(found[1] for name in tensors if (found := EXPERT.fullmatch(name)))
    joined = {name: tensor for name, tensor in tensors.items() if not EXPERT.fullmatch(name)}

    def stack(layer: str, *parts: str) -> Tensor:
        names = (
            [f"{layer}.{e}.{part}.weight" for part in parts] for e in range(layers[layer] // 3)
        )
        return torch.stack([torch.cat([tensors[name][...] for name in own]) for own in names])

    for layer in layers:
        joined[f"{layer}.gate_up_proj"] = LazyTensor(partial(stack, layer, "gate_proj", "up_proj"))
        joined[f"{layer}.down_proj"] = LazyTensor(partial(stack, layer, "down_proj"))
    return joined


class StoredTensors:
    """The safetensors files of a model."""

    def __init__(self, model: Model, commit: str | None, device: torch.device) -> None:
        self._name, self._device = model.name, device
        self.files: dict[str, str] = {}
        """The name of the file that holds each tensor."""
        self._readers: dict[str, Any] = {}
        for name in hub.find_weights(model, commit).files:
            if name.endswith(".safetensors"):
                file: Any = safe_open(hub.download(model, commit, name), "pt")
                self.files |= dict.fromkeys(file.keys(), name)
                self._readers |= dict.fromkeys(file.keys(), file)

    def tensors(
        self, quantization: Quantization | None, dtype: torch.dtype
    ) -> dict[str, LazyTensor]:
        """Every tensor under its plain name. Those that are quantised become `dtype`."""
        if not quantization:
            return {name: LazyTensor(partial(self._read, name)) for name in self._readers}
        makers: dict[str, Callable[[], Tensor]] = {}
        used: set[str] = set()
        for name, file in self._readers.items():
            stored, stem = file.get_slice(name).get_dtype(), name.rpartition("_")[0]
            if name.endswith(".weight_packed") and quantization.method == COMPRESSED:
                scheme = self._scheme(quantization, stem)
                parts = self._present(f"{stem}_{part}" for part in _packed_parts(scheme))
                makers[stem] = partial(self._unpack, parts, scheme, dtype)
            elif name.endswith("_blocks") and (scales := self._present([f"{stem}_scales"])):
                parts = [name, *scales]
                makers[stem] = partial(self._mxfp4, name, scales[0], dtype)
            elif stored == "F8_E4M3" and not OF_WEIGHTS.search(name):
                parts = [name, self._scale_of(name)]
                joined = self._joined_with(name) if self._rescaled(quantization, name) else []
                makers[name] = partial(self._fp8, name, joined, dtype)
            elif name.endswith(".weight") and not stored.startswith(("BF", "F16", "F32", "F64")):
                raise invalid(f"{self._name} stores {name} as {stored}, unlike what it declares.")
            else:
                parts = []
            used.update(parts)
        plain = [
            name for name in self._readers if not (name in used or OF_ACTIVATIONS.search(name))
        ]
        refuse_unused_scales(self._name, plain)
        makers |= {name: partial(self._read, name) for name in plain}
        return {name: LazyTensor(make) for name, make in makers.items()}

    def _read(self, name: str) -> Tensor:
        tensor: Tensor = self._readers[name].get_tensor(name)
        return tensor.to(self._device)

    def _present(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._readers]

    def _scale_of(self, weight: str) -> str:
        scales = self._present([f"{weight}_scale_inv", f"{weight}_scale"])
        if not scales or "F" not in self._readers[scales[0]].get_slice(scales[0]).get_dtype():
            raise invalid(f"{self._name} has no floating-point scale for the FP8 tensor {weight}.")
        return scales[0]

    def _scheme(self, quantization: Quantization, weight: str) -> Config:
        """The scheme that targets this weight's module by its name, or else by its class."""
        module, schemes = weight.removesuffix(".weight"), quantization.schemes
        targets = [(target, scheme) for scheme in schemes for target in scheme.get("targets", ())]
        for target, scheme in targets:
            if target == module or (target.startswith("re:") and re.match(target[3:], module)):
                return scheme
        if by_class := [scheme for target, scheme in targets if target == "Linear"]:
            return by_class[0]
        if len(schemes) > 1:
            raise invalid(f"{self._name} quantises {module}, which none of its config_groups name.")
        return schemes[0]

    def _rescaled(self, quantization: Quantization, weight: str) -> bool:
        """Whether vLLM gives this FP8 weight the largest scale of those that it is joined with."""
        scheme = self._scheme(quantization, weight)
        if scheme["weights"].get("strategy", "tensor") != "tensor":
            return False
        return ".experts." in weight or (
            quantization.method != FP8 and bool(scheme.get("input_activations"))
        )

    def _joined_with(self, weight: str) -> list[str]:
        parent, _, module = weight.removesuffix(".weight").rpartition(".")
        group = next((group for group in FUSED if module in group), ())
        return self._present(f"{parent}.{other}.weight" for other in group)

    def _fp8(self, name: str, joined: list[str], dtype: torch.dtype) -> Tensor:
        weight, scale = self._read(name), self._read(self._scale_of(name)).float()
        if joined:
            largest = max(self._read(self._scale_of(other)).float().max() for other in joined)
            rounded = (weight.float() * scale).half().float() / largest
            weight, scale = rounded.clamp(-448, 448).to(weight.dtype), largest
        # vLLM's kernels round the scale before they multiply. In float16 it might underflow.
        wide = torch.float32 if dtype == torch.float16 else dtype
        return weight.to(wide).mul_(self._spread(scale.to(wide), weight.shape, name)).to(dtype)

    def _spread(self, scale: Tensor, shape: torch.Size, name: str) -> Tensor:
        """A scale for the tensor, for each row or for each block, made to fit the weight."""
        scale = scale.reshape(*scale.shape, *[1] * (len(shape) - scale.ndim))
        for axis, (count, size) in enumerate(zip(scale.shape, shape, strict=True)):
            if count in (1, size):
                continue
            if count != -(-size // BLOCK):
                raise invalid(f"{self._name} has {count} scales for {size} numbers of {name}.")
            scale = scale.repeat_interleave(BLOCK, axis).narrow(axis, 0, size)
        return scale

    def _mxfp4(self, blocks: str, scales: str, dtype: torch.dtype) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        weight: Tensor = convert_moe_packed_tensors(
            self._read(blocks), self._read(scales), dtype=dtype, rows_per_chunk=2**20
        )
        return weight

    def _unpack(self, names: list[str], settings: Config, dtype: torch.dtype) -> Tensor:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        parts = {name.rpartition(".")[2]: self._read(name) for name in names}
        if lacking := [part for part in _packed_parts(settings) if f"weight_{part}" not in parts]:
            raise invalid(f"{self._name} has no weight_{lacking[0]} for {names[0]}.")
        if settings["weights"].get("type", "int") == "int":  # as vLLM's kernels round it
            parts["weight_scale"] = parts["weight_scale"].to(dtype)
            parts["weight_shape"] = parts["weight_shape"].cpu()
        scheme = QuantizationScheme(targets=[], weights=settings["weights"])
        compressor = BaseCompressor.get_value_from_registry(settings["format"])
        weight: Tensor = compressor.decompress(parts, scheme)["weight"]
        return weight.to(dtype)


def _packed_parts(scheme: Config) -> list[str]:
    """What follows `weight_` in the names of a packed weight's tensors."""
    weights = scheme["weights"]
    wanted = {
        "shape": weights.get("type", "int") == "int",
        "zero_point": not weights.get("symmetric", True),
        "global_scale": weights.get("strategy") == "tensor_group",
    }
    return ["packed", "scale", *(part for part, needed in wanted.items() if needed)]
