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
from rljob.sidecar.engine import Engine, served_as

AT_ONCE = 4
"""The probe adapters in one of vLLM's batches. No job has fewer `adapter_slots`, and vLLM keeps
twice as many in memory, so these evict no adapter that it serves meanwhile."""


async def warm_up(engine: Engine, *, routing: bool, labels: bool = False) -> None:
    """Generate a token, which a frozen engine cannot. Its experts or its label may be needed."""
    reply = await engine.generate(BASE_MODEL, list(range(1, 9)), max_tokens=1)
    if labels and not reply["choices"][0].get("weight_versions"):
        raise JobError(
            Reason.WEIGHTS_NOT_APPLIED,
            "vLLM does not say which weights sampled a token; full weights need 0.35 or later",
        )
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


async def verify_model(engine: Engine, verification: Verification) -> None:
    """Prove that the swap to `verification.model` has reached every kind of tensor."""
    probe = verification.base
    _, scores = await engine.score(BASE_MODEL, probe.tokens)
    if (gap := _gap(scores, probe)) > probe.tolerance:
        nearest = min([probe, *(verification.without or ())], key=lambda one: _gap(scores, one))
        blame = "" if nearest is probe else f", and is nearest to missing {nearest.subject}"
        raise JobError(
            Reason.WEIGHTS_NOT_APPLIED,
            f"after a swap, vLLM does not compute what the trainer does{blame} "
            f"({_describe(gap, probe)}). Check that inference.args does not quantise or alter "
            "the weights. If it does not, vLLM cannot reload this model: train it with LoRA",
        )
    await _verify_picture(engine, verification)


async def _verify_base(engine: Engine, verification: Verification) -> None:
    if gap := await _mismatch(engine, BASE_MODEL, verification.base):
        raise JobError(
            Reason.BASE_WEIGHTS_DIFFER,
            f"vLLM's base model is not the trainer's ({gap}). Check that both read the same "
            "weights, and that inference.args does not quantise or alter them",
        )
    await _verify_picture(engine, verification)


async def _verify_picture(engine: Engine, verification: Verification) -> None:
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


async def spot_check(engine: Engine, adapter: Adapter, probe: Probe) -> None:
    if gap := await _mismatch(engine, served_as(adapter), probe):
        message = f"vLLM no longer agrees with the trainer on {adapter.name} ({gap})"
        raise JobError(Reason.POLICY_DIFFERS, message)


async def _mismatch(engine: Engine, model: str, probe: Probe) -> str | None:
    """Describe the gap between the engine's logprobs and the probe's, if it is too wide."""
    tokens, scores = await engine.score(model, probe.unexpanded or probe.tokens, probe.image)
    if tokens != probe.tokens:
        return f"it becomes other tokens: {len(tokens)} there, and {len(probe.tokens)} here"
    gap = _gap(scores, probe)
    return None if gap <= probe.tolerance else _describe(gap, probe)


def _gap(scores: list[float], probe: Probe) -> float:
    scores = scores[-len(probe.logprobs) :]
    gaps = [abs(ours - theirs) for ours, theirs in zip(scores, probe.logprobs, strict=True)]
    return statistics.median(gaps) if all(map(math.isfinite, gaps)) else math.inf


def _describe(gap: float, probe: Probe) -> str:
    return f"logprobs differ by {gap:.2g}, at most {probe.tolerance:.2g} is allowed"
