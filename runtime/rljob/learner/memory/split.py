"""Splits a shared GPU between the trainer and the replicas, by what the model needs."""

from rljob.api.engine import SHARED_FRACTION, USABLE_FRACTION, samples_in_flight
from rljob.api.flags import Flags
from rljob.api.spec import Spec
from rljob.core.types import GpuSplit
from rljob.learner.memory.estimate import Estimate
from rljob.models.support import has_own_share

EFFICIENT_TOKENS = 8192
"""Micro-batches of this size come before more cache. Larger ones are little faster."""
LARGE_GPU = 70 * 2**30
"""From this size on, vLLM runs more sequences and tokens at once by default."""
CACHE_BYTES = Flags("--kv-cache-memory-bytes")
SEQUENCES, BATCHED_TOKENS = Flags("--max-num-seqs"), Flags("--max-num-batched-tokens")


def split_gpu(spec: Spec, estimate: Estimate, total: int) -> GpuSplit | None:
    """The shares of a GPU of `total` bytes, or None if each vLLM must measure its own."""
    args, replicas = spec.inference.args, spec.inference.replicas
    if has_own_share(spec):
        return None
    replica, trainer = estimate.replica(), estimate.trainer(EFFICIENT_TOKENS)
    sequences, tokens = (1024, 8192) if total >= LARGE_GPU else (256, 2048)
    sequences = SEQUENCES.size_in(args) or sequences
    working = estimate.engine_working_memory(sequences, BATCHED_TOKENS.size_in(args) or tokens)
    fixed = replica.weights + replica.adapters + working

    if cache := CACHE_BYTES.size_in(args):
        engines = float(replicas * (fixed + cache))
    else:
        recomputes = spec.training.gradient_checkpointing or spec.trainer.shard_model
        activations = trainer.recomputed if recomputes else trainer.activations
        spare = USABLE_FRACTION * total - trainer.weights - trainer.adapter - activations
        samples = min(samples_in_flight(spec), replicas * sequences)
        engines = min(replicas * fixed + samples * replica.sample, spare)
    # vLLM does not start unless the share that the operator told it of is free.
    engines = max(engines, SHARED_FRACTION * total)
    split = GpuSplit(USABLE_FRACTION - engines / total, int(engines), fixed)
    return split if split.trainer > 0 and split.cache(replicas) >= replica.sample else None
