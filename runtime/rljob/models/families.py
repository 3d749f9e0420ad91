"""The one table of model families, by `model_type`. Free of torch.

A model of another family trains too, if transformers and vLLM know it: on text, the slow way.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

Config = dict[str, Any]
"""A model's `config.json`."""


@dataclass(frozen=True)
class Mixture:
    """Where a family's experts are within a decoder layer, and how its router weighs them."""

    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    gate: Literal["softmax", "softmax of chosen", "sigmoid", "scaled share"] = "softmax of chosen"
    """How the router's logits become the chosen experts' weights."""
    returns: tuple[str, str, str] = ("logits", "weights", "ids")
    """The order of the router's results."""
    served_as: str | None = None
    """vLLM's path for `experts`, if it has another. PEFT reads adapters that use either."""
    joined: bool = False
    """Whether transformers reads the experts only as joined tensors, and not one by one."""
    transposed: bool = False
    """Whether checkpoints hold the experts' matrices transposed, which transformers does not."""
    switch: str | None = None
    """The key of the config that turns the experts on, if the family has dense models too."""


@dataclass(frozen=True)
class Vision:
    """How a family wraps a text model, to show it pictures."""

    decoder: str
    """The text model's family, unless `text_config` names another."""
    mrope: bool = False
    """Whether a picture's tokens have a row and a column as their position."""
    bidirectional: tuple[str, ...] = ()
    """The types of layer in which a picture's tokens all see each other."""
    switch: str | None = None
    """The key of the text config that turns that on, if it is not always so."""


@dataclass(frozen=True)
class Family:
    """What sets a family apart from a plain decoder, whose samples can be packed."""

    title: str
    mixture: Mixture | None = None
    vision: Vision | None = None
    recurrent: bool = False
    """Whether some of its layers are a gated delta network, in place of attention."""
    one_window: bool = False
    """Whether `sliding_window` applies to every layer. Others have `layer_types`."""
    unserved: str | None = None
    """A linear module that vLLM 0.35 cannot give an adapter, so that it fails to start."""
    reloads: bool = True
    """Whether vLLM 0.35 can swap its full weights. It leaves gpt-oss's experts as they were."""
    tool_parser: str = "hermes"
    """vLLM's name for the format of its tool calls."""
    reasoning_parser: str | None = None
    """The same for its reasoning, in those of its models that reason."""


_SOFTMAX, _SIGMOID = Mixture(gate="softmax"), Mixture(gate="sigmoid")
_GRANITE = Mixture(
    "block_sparse_moe.router", "block_sparse_moe.experts", returns=("ids", "weights", "logits")
)
_MIXTRAL = Mixture(served_as="block_sparse_moe.experts")
_GEMMA4 = Mixture("router", "experts", "scaled share", joined=True, switch="enable_moe_block")
FULL, SLIDING = "full_attention", "sliding_attention"
_GEMMA4_VISION = Vision(
    "gemma4_text", bidirectional=(SLIDING,), switch="use_bidirectional_attention"
)

FAMILIES = {
    "cohere": Family("Command R"),
    "deepseek_v3": Family("DeepSeek-V3, Moonlight", _SIGMOID, tool_parser="deepseek_v3"),
    "gemma2": Family("Gemma 2"),
    "gemma3": Family("Gemma 3", vision=Vision("gemma3_text", bidirectional=(FULL, SLIDING))),
    "gemma3_text": Family("Gemma 3, text only"),
    "gemma4": Family("Gemma 4", vision=_GEMMA4_VISION),
    "gemma4_text": Family(
        "Gemma 4, text only", _GEMMA4, tool_parser="gemma4", reasoning_parser="gemma4"
    ),
    "gemma4_unified": Family("Gemma 4 12B", vision=_GEMMA4_VISION),
    "glm4_moe": Family("GLM-4.5", _SIGMOID, tool_parser="glm45", reasoning_parser="glm45"),
    "gpt_oss": Family("gpt-oss", Mixture("mlp.router"), reloads=False, tool_parser="openai"),
    "granite": Family("Granite 3", tool_parser="granite"),
    "granitemoe": Family("Granite 3 MoE", _GRANITE, tool_parser="granite"),
    "idefics3": Family("SmolVLM, Idefics3", vision=Vision("llama")),
    "llama": Family("Llama, SmolLM2"),
    "ministral3": Family("Ministral 3, text only", one_window=True, tool_parser="mistral"),
    "mistral": Family("Mistral", one_window=True, tool_parser="mistral"),
    "mistral3": Family("Mistral 3", vision=Vision("mistral")),
    "mixtral": Family("Mixtral", _MIXTRAL, one_window=True, tool_parser="mistral"),
    "olmo2": Family("OLMo 2"),
    "olmo3": Family("OLMo 3", tool_parser="olmo3", reasoning_parser="olmo3"),
    "olmoe": Family("OLMoE", _SOFTMAX),
    "phi3": Family("Phi-3, Phi-4", one_window=True, unserved="qkv_proj"),
    "qwen2": Family("Qwen2, Qwen2.5"),
    "qwen2_5_vl": Family("Qwen2.5-VL", vision=Vision("qwen2", mrope=True)),
    "qwen2_moe": Family("Qwen2 MoE", _SOFTMAX),
    "qwen3": Family("Qwen3", reasoning_parser="qwen3"),
    "qwen3_5": Family("Qwen3.5", vision=Vision("qwen3_5_text", mrope=True)),
    "qwen3_5_moe": Family("Qwen3.5 MoE", vision=Vision("qwen3_5_moe_text", mrope=True)),
    "qwen3_5_moe_text": Family(
        "Qwen3.5 MoE, text only",
        Mixture(),
        recurrent=True,
        tool_parser="qwen3_xml",
        reasoning_parser="qwen3",
    ),
    "qwen3_5_text": Family(
        "Qwen3.5, text only", recurrent=True, tool_parser="qwen3_xml", reasoning_parser="qwen3"
    ),
    "qwen3_moe": Family("Qwen3 MoE", _SOFTMAX, one_window=True, reasoning_parser="qwen3"),
    "qwen3_next": Family("Qwen3-Next", _SOFTMAX, recurrent=True, reasoning_parser="qwen3"),
    "qwen3_vl": Family("Qwen3-VL", vision=Vision("qwen3", mrope=True)),
    "qwen3_vl_moe": Family(
        "Qwen3-VL MoE", Mixture(joined=True, transposed=True), Vision("qwen3", mrope=True)
    ),
    "smollm3": Family("SmolLM3"),
    "smolvlm": Family("SmolVLM2", vision=Vision("llama")),
}
"""A wrapper's row has only what it adds to the row of its decoder."""

WITHOUT_LORA = frozenset({"gemma3n", "gemma3n_text"})
"""Families that transformers trains, and whose adapters vLLM cannot serve."""

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def text_config(config: Config) -> Config:
    return config.get("text_config") or config


def family_of(config: Config) -> Family | None:
    """All that holds for this model, or None if its family is not in the table."""
    kind, text = config.get("model_type", ""), text_config(config)
    family = FAMILIES.get(kind)
    if family and (vision := family.vision):
        inner = text.get("model_type")
        name = vision.decoder if inner in (None, kind, f"{kind}_text") else inner
        if not (decoder := FAMILIES.get(name)):
            return None
        if vision.switch and not text.get(vision.switch):
            vision = replace(vision, bidirectional=())
        mixture = family.mixture or decoder.mixture
        family = replace(decoder, title=family.title, mixture=mixture, vision=vision)
    if family and family.mixture and family.mixture.switch and not text.get(family.mixture.switch):
        return replace(family, mixture=None)
    return family


def vision_of(config: Config) -> Vision | None:
    family = family_of(config)
    return family.vision if family else None


def is_moe(config: Config) -> bool:
    """Whether it is a mixture-of-experts model, of any family."""
    if family := family_of(config):
        return family.mixture is not None
    return any(text_config(config).get(key) for key in EXPERT_COUNTS)


def why_unpacked(config: Config) -> str | None:
    """Why this model's samples must go through the trainer one at a time, if they must."""
    if not family_of(config):
        return f"RLJob does not know the layers of the family {config.get('model_type')}"
    text = text_config(config)
    rope = str(text.get("rope_parameters") or text.get("rope_scaling"))
    kind = next((kind for kind in ("dynamic", "longrope") if kind in rope), None)
    return kind and f"its RoPE ({kind}) changes with the longest sample in a pass"
