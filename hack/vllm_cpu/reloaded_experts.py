"""Lets a mixture of experts take new weights on a CPU.

vLLM packs the experts' weights for its CPU kernels only at the first load. After a reload those
kernels would read unpacked weights as packed ones.
"""

from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

_setup_kernel = UnquantizedFusedMoEMethod._setup_kernel


def _pack_again(method: UnquantizedFusedMoEMethod, layer: object, **weights: object) -> None:
    reloading = method.moe_kernel is not None
    _setup_kernel(method, layer, **weights)
    if reloading:
        method.moe_kernel.fused_experts.process_weights_after_loading(layer)


UnquantizedFusedMoEMethod._setup_kernel = _pack_again


class Extension:
    """Naming this as the worker's extension is what gets the module imported there."""
