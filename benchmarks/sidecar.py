"""What the sidecar costs: the same rollouts on one real vLLM, directly and through it, in turns.

    python -m benchmarks.sidecar [--rounds 4]

On a GPU this is the reference workload. On a CPU it is a small model with short rollouts.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import torch

from benchmarks.models import build_model
from benchmarks.systems import engine_flags
from benchmarks.workloads import SMALL
from rljob.api.wire import ATTEMPT_HEADER, TOKEN_VARIABLE
from rljob.core.serving import client
from rljob.learner.learner import TorchLearner
from rljob.local.process import Program, loopback, url
from rljob.sidecar.engine import GENERATE
from tests.engines import real_engine
from tests.rig import TOKEN, Rig, until

GPU = int(torch.cuda.is_available())
DTYPE = "bfloat16" if GPU else "float32"
NARROW = SMALL | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
GROUPS, SAMPLES, TOKENS = (32, 8, 256) if GPU else (8, 8, 32)


async def batch(session: aiohttp.ClientSession, address: str, model: str) -> float:
    async def group() -> None:
        params = {"n": SAMPLES, "max_tokens": TOKENS, "logprobs": 0, "ignore_eos": True}
        prompt = random.choices(range(1000), k=TOKENS)
        body = {
            "model": model,
            "token_ids": prompt,
            "sampling_params": params | {"detokenize": False},
        }
        async with session.post(address, json=body, headers={ATTEMPT_HEADER: "1"}) as response:
            assert response.ok, await response.text()
            await response.read()

    began = time.perf_counter()
    await asyncio.gather(*(group() for _ in range(GROUPS)))
    return time.perf_counter() - began


async def compare(rig: Rig, rounds: int) -> None:
    model = build_model("reference", rig.folder / "weights", **({} if GPU else NARROW))
    settings = rig.set(
        model={"name": str(model), "maxLength": 2 * TOKENS, "dtype": DTYPE},
        inference={"gpus": GPU, "gpuMemoryFraction": 0.2, "args": engine_flags(12) if GPU else []},
        trainer={"gpus": GPU},
        sync={"verify": False},
    )
    rig.task.before_scoring = lambda row: asyncio.Event().wait()  # so that it never trains
    with real_engine(settings.spec) as engine, loopback() as sock:
        command = [sys.executable, "-m", "rljob.sidecar", "--name=a", f"--url={url(sock)}"]
        command += [f"--fd={sock.fileno()}", f"--coordinator={rig.url}"]
        command += [f"--engine={engine.address}", f"--folder={rig.folder}/adapters"]
        program = Program(command, {TOKEN_VARIABLE: TOKEN}, rig.folder / "sidecar.log", [sock])
        pool = rig.trainer(learner=TorchLearner()).attempt.pool
        await asyncio.to_thread(engine.wait)
        unix = aiohttp.UnixConnector(engine.address, force_close=True)
        async with (
            program.running() as sidecar,
            aiohttp.ClientSession(connector=unix) as direct,
            client(TOKEN) as through,
        ):
            (replica,) = await until(lambda: pool.ready, 300)
            (name,) = replica.state.adapters
            ways = {
                "direct": (direct, f"http://localhost{GENERATE}"),
                "sidecar": (through, f"{url(sock)}/v1/adapters/{name}/generate"),
            }
            await batch(*ways["direct"], name)
            seconds: dict[str, list[float]] = {mode: [] for mode in ways}
            for turn in range(rounds):
                for mode in sorted(ways, reverse=bool(turn % 2)):
                    seconds[mode].append(round(await batch(*ways[mode], name), 3))
            memory = psutil.Process(sidecar.pid).memory_info().rss / 2**20
    cost = sum(seconds["sidecar"]) / sum(seconds["direct"]) - 1
    print(f"seconds a batch: {json.dumps(seconds)}\nthe sidecar costs {cost:.1%}, {memory:.0f} MiB")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory(prefix="rljob-") as folder:
        rig = Rig(Path(folder))
        try:
            await compare(rig, rounds)
        finally:
            await rig.close()


if __name__ == "__main__":
    asyncio.run(main())
