"""Proof that this vLLM computes what the learner does.

After a JobError from here, the replica takes no traffic until its vLLM restarts.
"""

import base64
import math
import statistics

from rljob.api.engine import BASE_MODEL
from rljob.api.wire import Probe, Verification
from rljob.core.errors import JobError, Reason
from rljob.sidecar.adapters import AdapterStore
from rljob.sidecar.engine import Engine


async def warm_up(engine: Engine, *, routing: bool) -> None:
    """Generate a token, which a frozen engine cannot. With `routing`, its experts must come too."""
    reply = await engine.generate(BASE_MODEL, list(range(1, 9)), max_tokens=1)
    if not routing:
        return
    if not (record := reply["choices"][0].get("routed_experts")):
        raise JobError(
            Reason.ROUTING_MISSING, "vLLM returns no routed experts; it must be 0.32 or newer"
        )
    # A .npy file: one line of header, then the expert ids.
    if not any(base64.b64decode(record)[10:].partition(b"\n")[2]):
        raise JobError(
            Reason.ROUTING_MISSING,
            "vLLM's routed experts are all zero: its kernel for this model does not record them",
        )


async def verify(engine: Engine, store: AdapterStore, verification: Verification) -> None:
    if gap := await _mismatch(engine, BASE_MODEL, verification.base):
        raise JobError(
            Reason.BASE_WEIGHTS_DIFFER,
            f"vLLM's base model is not the trainer's ({gap}). Check that both read the same "
            "weights, and that inference.args does not quantise or alter them",
        )
    if verification.picture and (gap := await _mismatch(engine, BASE_MODEL, verification.picture)):
        raise JobError(
            Reason.PICTURES_DIFFER,
            f"vLLM does not see a picture as the trainer does ({gap}). Set the processor's options "
            "in model.processorArgs, and not in inference.args. For text alone, add "
            "--language-model-only to inference.args",
        )
    failures = []
    for adapter in verification.adapters:
        await store.add(adapter)
        store.retire(adapter.name)
        if adapter.probe and (gap := await _mismatch(engine, adapter.name, adapter.probe)):
            failures.append(f"{adapter.probe.subject} ({gap})")
        await store.sweep(keep=verification.adapters)
    if failures:
        raise JobError(
            Reason.ADAPTER_NOT_APPLIED,
            f"vLLM does not apply LoRA as the trainer does on {', '.join(failures)}. "
            "Name them in lora.targetModules if you used all-linear; if that fails, leave them out",
        )


async def spot_check(engine: Engine, name: str, probe: Probe) -> None:
    if gap := await _mismatch(engine, name, probe):
        raise JobError(
            Reason.POLICY_DIFFERS, f"vLLM no longer agrees with the trainer on {name} ({gap})"
        )


async def _mismatch(engine: Engine, model: str, probe: Probe) -> str | None:
    """Describe the gap between the engine's logprobs and the probe's, if it is too wide."""
    tokens, scores = await engine.score(model, probe.unexpanded or probe.tokens, probe.image)
    if tokens != probe.tokens:
        return f"it becomes other tokens: {len(tokens)} there, and {len(probe.tokens)} here"
    scores = scores[-len(probe.logprobs) :]
    gaps = [abs(ours - theirs) for ours, theirs in zip(scores, probe.logprobs, strict=True)]
    gap = statistics.median(gaps) if all(map(math.isfinite, gaps)) else math.inf
    if gap <= probe.tolerance:
        return None
    return f"logprobs differ by {gap:.2g}, at most {probe.tolerance:.2g} is allowed"
