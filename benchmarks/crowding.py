"""How well the autoscaler foresees what more replicas would save, on one real vLLM.

    python -m benchmarks.crowding 4b
    python -m benchmarks.crowding full

Each of four replicas would get a quarter of the groups. So the forecast for four is compared with
the time that this one takes for a quarter. On a CPU it is a small model with short rollouts.
"""

import argparse
import asyncio
import random
import tempfile
import time
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.models import build_model
from benchmarks.sidecar import DTYPE, GPU, NARROW, SAMPLES
from benchmarks.systems import engine_flags
from benchmarks.workloads import WORKLOADS
from rljob.api.engine import POLICY_MODEL
from rljob.api.spec import Spec
from rljob.api.wire import IdlePace, InferenceLoad
from rljob.replicas.crowding import RequestTimes
from rljob.sidecar import lora_kernels, pace
from rljob.sidecar.engine import Engine
from rljob.telemetry.load import BatchTimes
from rljob_operator.policies.forecast import Forecast
from tests.engines import real_engine

REPLICAS = 4
CACHE_GIB = 32
CASES = {(256, 256): (1, 4, 16, 64), (4096, 1024): (1, 4, 16)} if GPU else {(32, 32): (1, 4)}
"""The tokens of a prompt and of a completion, with numbers of groups that the cache holds."""


async def sample(
    engine: Engine, model: str, idle: IdlePace, groups: int, prompt: int, new: int
) -> BatchTimes:
    """Sample groups at once, and time them as the coordinator does."""
    batch = BatchTimes()
    sampling = {"n": SAMPLES, "max_tokens": new, "logprobs": 0, "ignore_eos": True}

    async def group(seed: int) -> None:
        tokens, since = random.choices(range(1000), k=prompt), time.monotonic()
        reply = await engine.generate(model, tokens, seed=seed, detokenize=False, **sampling)
        now = time.monotonic()
        passes = max(len(choice["token_ids"]) for choice in reply["choices"])
        times = RequestTimes(requests=1, passes=passes, served=now - since)
        batch.add(now - since, times.crowding([idle]), now)

    await asyncio.gather(*map(group, range(groups)))
    return batch


def forecast(batch: BatchTimes) -> float:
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
    return Forecast(load, batches=1).step_seconds(REPLICAS)


async def compare(address: str, model: str) -> None:
    engine = Engine(address)
    try:
        if not (idle := await pace.measure(engine, model)):
            raise SystemExit("vLLM refuses to be timed")
        print(f"idle: {idle.request_seconds:.4f} s a request, {idle.token_seconds:.5f} s a token")
        for (prompt, new), counts in CASES.items():
            seconds: dict[float, float] = {}
            for groups in counts:
                await sample(engine, model, idle, groups, prompt, 4)  # this may compile kernels
                batch = await sample(engine, model, idle, groups, prompt, new)
                seconds[groups] = batch.inference
                line = f"{groups} x {SAMPLES} samples of {prompt} + {new} tokens: "
                line += f"{batch.inference:.2f} s, thought to take {batch.alone:.2f} s alone. "
                line += f"On {REPLICAS} replicas: forecast {forecast(batch):.2f} s"
                if share := seconds.get(groups / REPLICAS):
                    line += f", measured {share:.2f} s"
                print(line, flush=True)
    finally:
        await engine.close()


def build_adapter(model: Path, folder: Path, rank: int) -> Path:
    base = AutoModelForCausalLM.from_pretrained(model)
    get_peft_model(base, LoraConfig(r=rank, target_modules="all-linear")).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=["reference", "4b", "full"], help="gives the model")
    workload = WORKLOADS[parser.parse_args().workload]
    with tempfile.TemporaryDirectory(prefix="rljob-") as folder:
        model = build_model(workload.shape, Path(folder, "model"), **({} if GPU else NARROW))
        memory = {"gpuMemoryFraction": 0.2, "args": engine_flags(CACHE_GIB)}
        spec = Spec.model_validate(
            {
                "model": {"name": str(model), "maxLength": max(map(sum, CASES)), "dtype": DTYPE},
                "dataset": {"source": "unused.jsonl"},
                "rewards": [{"name": "unused", "function": "unused:reward"}],
                "training": {"steps": 1, "weights": "Full" if workload.full_weights else "LoRA"},
                "inference": {"gpus": GPU} | (memory if GPU else {}),
            }
        )
        with real_engine(spec) as server:
            if not workload.full_weights:
                lora_kernels.write_configs(server.folder)
                adapter = build_adapter(model, Path(folder, "adapter"), spec.lora.rank)
                body = {"lora_name": POLICY_MODEL, "lora_path": str(adapter)}
                server.wait().client.post("/v1/load_lora_adapter", json=body).raise_for_status()
            asyncio.run(compare(server.wait().address, POLICY_MODEL))


if __name__ == "__main__":
    main()
