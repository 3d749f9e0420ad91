"""Proof that this vLLM computes what the learner does.

After a JobError from here, the replica takes no traffic until its vLLM restarts.
"""

import asyncio
import base64
import math
import statistics
from collections.abc import Awaitable, Iterable

from rljob.api.engine import BASE_MODEL
from rljob.api.wire import Adapter, Probe, Verification
from rljob.core.concurrency import T, together
from rljob.core.errors import JobError, Reason
from rljob.sidecar.adapters import AdapterStore
from rljob.sidecar.engine import Engine

AT_ONCE = 4
"""The probe adapters in one of vLLM's batches. No job has fewer `adapter_slots`, and vLLM keeps
twice as many in memory, so these evict no adapter that it serves meanwhile."""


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
    adapters, failures = verification.adapters, []
    await together([_verify_base(engine, verification), store.fetch(adapters)])
    for start in range(0, len(adapters), AT_ONCE):
        batch = adapters[start : start + AT_ONCE]
        await _each_to_its_end(_load(store, adapter) for adapter in batch)
        failures += await _each_to_its_end(_failure(engine, adapter) for adapter in batch)
        await store.sweep(keep=adapters)
    if failed := ", ".join(filter(None, failures)):
        raise JobError(
            Reason.ADAPTER_NOT_APPLIED,
            f"vLLM does not apply LoRA as the trainer does on {failed}. "
            "Name them in lora.targetModules if you used all-linear; if that fails, leave them out",
        )


async def _verify_base(engine: Engine, verification: Verification) -> None:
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


async def _load(store: AdapterStore, adapter: Adapter) -> None:
    await store.add(adapter)
    store.retire(adapter.name)  # it is never to serve


async def _failure(engine: Engine, adapter: Adapter) -> str | None:
    if adapter.probe and (gap := await _mismatch(engine, adapter.name, adapter.probe)):
        return f"{adapter.probe.subject} ({gap})"
    return None


async def _each_to_its_end(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `together`, but an error waits for the rest: vLLM would go on with a cancelled call."""
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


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
