"""How well the autoscaler foresees what more replicas would save, on one real vLLM.

    python -m benchmarks.crowding

Each of four replicas would get a quarter of the groups. So the forecast for four is compared with
the time that this one takes for a quarter. On a CPU it is a small model with short rollouts.
"""

import argparse
import asyncio
import random
import tempfile
import time
from pathlib import Path

from benchmarks.models import build_model
from benchmarks.sidecar import DTYPE, GPU, NARROW, SAMPLES
from benchmarks.systems import engine_flags
from rljob.api.engine import BASE_MODEL
from rljob.api.spec import Spec
from rljob.api.wire import IdlePace, InferenceLoad
from rljob.replicas.crowding import RequestTimes
from rljob.sidecar import pace
from rljob.sidecar.engine import Engine
from rljob.telemetry.load import BatchTimes
from rljob_operator.policies.autoscale import MOST_GROWTH
from rljob_operator.policies.forecast import Forecast
from tests.engines import real_engine

CASES = {(256, 256): 64, (4096, 1024): 16} if GPU else {(32, 32): 4}
"""The tokens of a prompt and of a completion, with the most groups that the cache holds."""


async def sample(engine: Engine, idle: IdlePace, groups: int, prompt: int, new: int) -> BatchTimes:
    """Sample groups at once, and time them as the coordinator does."""
    batch = BatchTimes()
    sampling = {"n": SAMPLES, "max_tokens": new, "logprobs": 0, "ignore_eos": True}

    async def group(seed: int) -> None:
        tokens, since = random.choices(range(1000), k=prompt), time.monotonic()
        reply = await engine.generate(BASE_MODEL, tokens, seed=seed, detokenize=False, **sampling)
        now = time.monotonic()
        passes = max(len(choice["token_ids"]) for choice in reply["choices"])
        times = RequestTimes(requests=1, passes=passes, served=now - since)
        batch.add(now - since, times.crowding([idle]), now)

    await asyncio.gather(*map(group, range(groups)))
    return batch


def forecast(batch: BatchTimes, replicas: int) -> float:
    """For a job with no staleness, whose rewards and update take no time."""
    load = InferenceLoad(
        replicas=1,
        step_seconds=batch.inference,
        wait_seconds=batch.inference,
        other_wait_seconds=0,
        inference_seconds=batch.inference,
        alone_seconds=batch.alone,
        slack_seconds=0,
    )
    return Forecast(load, batches=1).step_seconds(replicas)


async def compare(address: str) -> None:
    engine = Engine(address)
    try:
        if not (idle := await pace.measure(engine, BASE_MODEL)):
            raise SystemExit("vLLM refuses to be timed")
        print(f"idle: {idle.request_seconds:.4f} s a request, {idle.token_seconds:.5f} s a token")
        for (prompt, new), most in CASES.items():
            await sample(engine, idle, most, prompt, 4)  # the first requests compile kernels
            groups, fewer = 1, None
            while groups <= most:
                batch = await sample(engine, idle, groups, prompt, new)
                line = f"{groups} x {SAMPLES} samples of {prompt} + {new} tokens: "
                line += f"{batch.inference:.2f} s, thought to take {batch.alone:.2f} s alone"
                if fewer:
                    line += f". On {MOST_GROWTH} replicas {fewer.inference:.2f} s, "
                    line += f"forecast {forecast(batch, MOST_GROWTH):.2f} s"
                print(line, flush=True)
                groups, fewer = groups * MOST_GROWTH, batch
    finally:
        await engine.close()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory(prefix="rljob-") as folder:
        model = build_model("1.7b", Path(folder), **({} if GPU else NARROW))
        shared = {"gpuMemoryFraction": 0.2, "args": engine_flags(28)}
        spec = {
            "model": {"name": str(model), "maxLength": max(map(sum, CASES)), "dtype": DTYPE},
            "dataset": {"source": "unused.jsonl"},
            "rewards": [{"name": "unused", "function": "unused:reward"}],
            "training": {"steps": 1, "weights": "Full"},
            "inference": {"gpus": GPU} | (shared if GPU else {}),
        }
        with real_engine(Spec.model_validate(spec)) as server:
            asyncio.run(compare(server.wait().address))


if __name__ == "__main__":
    main()
