"""Lets a mixture-of-experts model take adapters on a CPU, on all but its expert weights.

With LoRA on, vLLM picks expert kernels that need CUDA, whatever the adapters touch. Importing this
module in the worker makes it treat the experts as frozen. Dense models are unaffected.
"""

from vllm.lora.layers.fused_moe import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

_post_init = FusedMoEConfig.__post_init__


def _without_lora(config: FusedMoEConfig) -> None:
    config.is_lora_enabled = False
    _post_init(config)


FusedMoEConfig.__post_init__ = _without_lora
for layer in (FusedMoEWithLoRA, FusedMoE3DWithLoRA):
    layer.can_replace_layer = staticmethod(lambda *args, **kwargs: False)


class Extension:
    """Naming this as the worker's extension is what gets the module imported there."""
