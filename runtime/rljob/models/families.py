"""What we know about each model family, by `model_type`. Free of torch."""

from dataclasses import dataclass
from typing import Any, Literal

from rljob.api.engine import check_split
from rljob.api.spec import Spec
from rljob.core.errors import JobError, Reason


@dataclass(frozen=True)
class Mixture:
    """Where a family's experts are within a decoder layer, and how its router weighs them."""

    router: str
    experts: str
    gate: Literal["softmax", "softmax of chosen", "sigmoid"]
    """How the router's logits become the chosen experts' weights."""
    returns: tuple[str, str, str] = ("logits", "weights", "ids")
    """The order of the router's results."""
    served_as: str | None = None
    """vLLM's path for `experts`, if it has another. PEFT reads adapters that use either."""


MIXTURES = {
    "deepseek_v3": Mixture("mlp.gate", "mlp.experts", "sigmoid"),
    "glm4_moe": Mixture("mlp.gate", "mlp.experts", "sigmoid"),
    "gpt_oss": Mixture("mlp.router", "mlp.experts", "softmax of chosen"),
    "granitemoe": Mixture(
        "block_sparse_moe.router",
        "block_sparse_moe.experts",
        "softmax of chosen",
        returns=("ids", "weights", "logits"),
    ),
    "mixtral": Mixture(
        "mlp.gate", "mlp.experts", "softmax of chosen", served_as="block_sparse_moe.experts"
    ),
    "olmoe": Mixture("mlp.gate", "mlp.experts", "softmax"),
    "qwen2_moe": Mixture("mlp.gate", "mlp.experts", "softmax"),
    "qwen3_moe": Mixture("mlp.gate", "mlp.experts", "softmax"),
}

PACKABLE = frozenset(
    {"cohere", "gemma2", "gemma3_text", "granite", "llama", "mistral", "olmo2", "olmo3", "phi3"}
    | {"qwen2", "qwen3", "smollm3", *MIXTURES}
)
"""The families whose samples are packed. Tests show that each scores the same packed as alone."""

ONE_WINDOW = frozenset({"mistral", "mixtral", "phi3", "qwen3_moe"})
"""The families whose `sliding_window` applies to every layer. Others have `layer_types`."""

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def invalid(problem: str) -> JobError:
    return JobError(Reason.INVALID_MODEL, problem)


def is_moe(config: dict[str, Any]) -> bool:
    """Whether a `config.json` describes a mixture-of-experts model, of any family."""
    text = config.get("text_config") or config
    return config.get("model_type") in MIXTURES or any(text.get(key) for key in EXPERT_COUNTS)


def check(spec: Spec, config: dict[str, Any]) -> None:
    """Raise a JobError if the spec asks for something that this model's family cannot do."""
    check_split(spec, config)
    if spec.router_replay.enabled:
        require_mixture("routerReplay.enabled", config)
    if spec.lora.experts:
        require_mixture("lora.experts", config)
    if spec.trainer.shard_model and config.get("quantization_config"):
        raise invalid(
            "trainer.shardModel cannot shard a quantised model. Turn it off, or use the model's "
            "bfloat16 weights."
        )


def require_mixture(field: str, config: dict[str, Any]) -> Mixture:
    family = config.get("model_type")
    if family in MIXTURES:
        return MIXTURES[family]
    if is_moe(config):
        remedy = f"Turn it off, or use one of: {', '.join(MIXTURES)}."
        raise invalid(f"{field} does not support the model family {family}. {remedy}")
    problem = f"{field} needs a mixture-of-experts model, and this {family} model is dense"
    raise invalid(f"{problem}. Turn it off.")
