"""Which quantised checkpoints train, and how vLLM must run them. Free of torch.

The trainer dequantises the weights, and never quantises activations. So a format trains only if
vLLM can run it weight-only too.
"""

from dataclasses import dataclass
from typing import Any

from rljob.api.flags import Flags
from rljob.api.spec import Spec
from rljob.core.errors import JobError, Reason
from rljob.models.families import Config, is_moe, text_config

FP8, MXFP4, COMPRESSED = "fp8", "mxfp4", "compressed-tensors"
QUANTIZE = Flags("--quantization --quantization-config -q")
BLOCK = 128
"""The side of the only FP8 block that vLLM's weight-only kernels take."""
MARLIN_GROUPS = (None, -1, 32, 64, 128)
FORMATS = {
    "int": ("pack-quantized",),
    "float": (
        *("float-quantized", "naive-quantized"),
        *("mxfp4-pack-quantized", "nvfp4-pack-quantized"),
    ),
}
"""The formats of compressed-tensors that vLLM runs weight-only, by the type of their weights."""


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's quantisation, of a kind that trains."""

    method: str
    schemes: tuple[Config, ...]
    """The `config_groups` of compressed-tensors, each with its `format`. Other methods have one,
    which describes their weights in the same words."""

    @property
    def title(self) -> str:
        if self.method != COMPRESSED:
            return self.method.upper()
        kinds = sorted({_number_type(scheme["weights"]) for scheme in self.schemes})
        return f"{COMPRESSED} {' and '.join(kinds)}"


def quantization_of(config: Config) -> Quantization | None:
    """The model's quantisation, if it has any. Raise a JobError for one that does not train."""
    if not (settings := _settings(config)):
        return None
    method = str(settings.get("quant_method") or _unnamed_method(settings)).lower()
    if settings.get("kv_cache_scheme"):
        raise _refusal(f"{method} with a quantised KV cache")
    if method == MXFP4:
        return Quantization(method, ({"weights": {"type": "float", "num_bits": 4}},))
    if method == FP8:
        return Quantization(method, (_fp8_scheme(settings),))
    if method == COMPRESSED:
        return Quantization(method, _compressed_schemes(settings, is_moe(config)))
    raise _refusal(method)


def check(spec: Spec, config: Config) -> None:
    """Raise a JobError if this job's vLLM cannot compute with the trainer's weights."""
    if spec.training.full_weights:
        _refuse_with_full_weights(spec, config)
    if not (quantization := quantization_of(config)):
        return
    gpus, title = spec.inference.gpus, quantization.title
    if spec.model.dtype == "float32" and (gpus or quantization.method != COMPRESSED):
        problem = f"model.dtype: vLLM cannot run {title} weights in float32. Use bfloat16."
        raise JobError(Reason.INVALID_MODEL, problem)
    text = text_config(config)
    width = text.get("moe_intermediate_size") or text.get("intermediate_size") or 0
    blocks = any(scheme["weights"].get("strategy") == "block" for scheme in quantization.schemes)
    if gpus > 1 and is_moe(config) and blocks:
        possible = [ways for ways in range(1, 17) if ways == 1 or width % (ways * BLOCK) == 0]
        if width % (gpus * BLOCK):
            raise JobError(
                Reason.INVALID_MODEL,
                f"inference.gpus is {gpus}, which would cut through the FP8 blocks of experts that "
                f"are {width} wide. Use one of {', '.join(map(str, possible))}, and more "
                "inference.replicas.",
            )


def engine_options(spec: Spec, config: Config) -> dict[str, Any]:
    """The flags that select Marlin: vLLM's weight-only kernels, which take LoRA on experts too."""
    quantization = quantization_of(config)
    if quantization and spec.inference.gpus and any(map(_suits_marlin, quantization.schemes)):
        return {"linear-backend": "marlin", "moe-backend": "marlin"}
    return {}


def _settings(config: Config) -> Config | None:
    return config.get("quantization_config") or text_config(config).get("quantization_config")


def _refuse_with_full_weights(spec: Spec, config: Config) -> None:
    if _settings(config):
        raise JobError(
            Reason.INVALID_MODEL,
            f"model.name: {spec.model.name} is quantised, and training.weights: Full cannot train "
            "that. Use the model's bfloat16 weights, or training.weights: LoRA.",
        )
    if QUANTIZE.found_in(spec.inference.args):
        raise JobError(
            Reason.INVALID_MODEL,
            "inference.args: with training.weights: Full, replicas must serve the weights as they "
            "are trained. Remove --quantization.",
        )


def _suits_marlin(scheme: Config) -> bool:
    """Other integers are left to vLLM's choice, as all its kernels for them are weight-only."""
    weights = scheme["weights"]
    widths = (4, 8) if weights.get("symmetric", True) else (4,)
    return weights.get("type") == "float" or (
        weights.get("num_bits", 8) in widths and weights.get("group_size") in MARLIN_GROUPS
    )


def _fp8_scheme(settings: Config) -> Config:
    if experts := settings.get("store_dtype") or settings.get("expert_dtype"):
        raise _refusal(f"fp8 with {experts} experts")
    block = settings.get("weight_block_size")
    _check_block(block)
    return {"weights": {"type": "float", "num_bits": 8, "strategy": "block" if block else "tensor"}}


def _compressed_schemes(settings: Config, moe: bool) -> tuple[Config, ...]:
    if settings.get("transform_config"):
        raise _refusal(f"{COMPRESSED} with transforms")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _refusal(f"{COMPRESSED} with sparsity")
    groups = list((settings.get("config_groups") or {}).values())
    if not groups or not all(isinstance(group, dict) and group.get("weights") for group in groups):
        raise _refusal(f"{COMPRESSED} whose config_groups describe no weights")
    schemes = [g | {"format": g.get("format") or settings.get("format")} for g in groups]
    for scheme in schemes:
        weights, inputs = scheme["weights"], scheme.get("input_activations")
        kind = f"{COMPRESSED} with {_number_type(weights)} weights"
        fp8 = _number_type(weights) == _number_type(inputs or {}) == "FP8"
        if activations := scheme.get("output_activations") or (None if fp8 else inputs):
            short = f"W{weights.get('num_bits', 8)}A{activations.get('num_bits', 8)}"
            raise _refusal(f"{kind} and {_number_type(activations)} activations ({short})")
        if scheme["format"] not in FORMATS.get(weights.get("type", "int"), ()):
            raise _refusal(f"{kind} in the format {scheme['format']}")
        if weights.get("actorder") in (True, "group", "dynamic"):
            raise _refusal(f"{kind} in activation order (actorder: group)")
        _check_block(weights.get("block_structure"))
        all_linear = len(schemes) == 1 and scheme.get("targets") == ["Linear"]
        experts = moe and all_linear and "experts" not in str(settings.get("ignore"))
        if experts and _number_type(weights) == "FP8" and not inputs:
            raise _refusal(f"{kind} and no FP8 activations, which vLLM cannot load for experts")
    return tuple(schemes)


def _check_block(block: Any) -> None:
    if block and block != [BLOCK, BLOCK]:
        raise _refusal(f"FP8 in blocks of {block}, not [{BLOCK}, {BLOCK}]")


def _number_type(settings: Config) -> str:
    return f"{'FP' if settings.get('type') == 'float' else 'INT'}{settings.get('num_bits', 8)}"


def _unnamed_method(settings: Config) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in str(settings) else "a method that it does not name"


def _refusal(kind: str) -> JobError:
    return JobError(
        Reason.INVALID_MODEL,
        f"model.name: cannot train a checkpoint that is quantised with {kind}. Use the model's "
        f"bfloat16 weights, or an FP8, MXFP4 or weight-only {COMPRESSED} checkpoint.",
    )
