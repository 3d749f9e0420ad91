"""Splits a shared GPU between the trainer and the replicas, by what the model needs."""

from rljob.api.engine import (
    SEQUENCES,
    SHARED_FRACTION,
    USABLE_FRACTION,
    engine_flags,
    samples_in_flight,
)
from rljob.api.flags import Flags
from rljob.api.spec import Spec
from rljob.core.learner import GpuSplit
from rljob.learner.memory.estimate import Estimate
from rljob.learner.weights.dry_run import try_model
from rljob.models import hub
from rljob.models.families import why_unpacked
from rljob.models.quantization import quantization_of

EFFICIENT_TOKENS = 8192
"""Micro-batches of this size come before more cache. Larger ones are little faster."""
HEADROOM = 2 * 2**30
LARGE_GPU = 70 * 2**30
"""From this size on, vLLM runs more sequences and tokens at once by default."""
OWN_SHARE = Flags("--gpu-memory-utilization --num-gpu-blocks-override")
CACHE_BYTES, BATCHED_TOKENS = Flags("--kv-cache-memory-bytes"), Flags("--max-num-batched-tokens")


def split_gpu(spec: Spec, commit: str | None, total: int) -> GpuSplit | None:
    """The shares of a GPU of `total` bytes, or None if each vLLM must measure its own."""
    args, replicas = spec.inference.args, spec.inference.replicas
    config = hub.read_config(spec.model, commit)
    if spec.inference.gpu_memory_fraction or OWN_SHARE.found_in(args) or why_unpacked(config):
        return None
    estimate = Estimate(spec, try_model(spec, commit, None), quantization_of(config), stored=0)
    replica = estimate.replica()
    sequences, tokens = (1024, 8192) if total >= LARGE_GPU else (256, 2048)
    sequences = SEQUENCES.size_in(args) or sequences
    working = estimate.engine_working_memory(sequences, BATCHED_TOKENS.size_in(args) or tokens)
    fixed = replica.weights + replica.updates + working

    # vLLM does not start unless the share that the operator told it of is free.
    least = int(SHARED_FRACTION * total) // replicas
    if not (cache := CACHE_BYTES.size_in(args)):
        full = min(-(-samples_in_flight(spec) // replicas), sequences) * replica.sample
        spare = int(USABLE_FRACTION * total - _trainer_bytes(estimate)) // replicas
        cache = max(min(full, spare - fixed), least - fixed)
        # The working memory is guessed generously, which a small cache could not afford.
        if cache < min(full, max(2 * working, replica.sample)):
            return None
    trainer = USABLE_FRACTION - replicas * max(fixed + cache, least) / total
    options = {"kv-cache-memory-bytes": cache}
    if replica.state:  # vLLM refuses to allow more sequences than it can keep the state of
        options["max-num-seqs"] = max(1, min(sequences, cache // replica.state))
    return GpuSplit(trainer, options, engine_flags(spec)) if trainer > 0 else None


def _trainer_bytes(estimate: Estimate) -> int:
    """What the trainer keeps. It has nothing to fall back on once all layers are recomputed."""
    needs = estimate.trainer(EFFICIENT_TOKENS)
    activations = max(2 * needs.recomputed, 0 if estimate.recomputes else needs.activations)
    return needs.weights + needs.trained + activations + HEADROOM
