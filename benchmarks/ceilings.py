"""The coordinator's and sidecar's own limits, with an engine and a learner that take no time.

    python -m benchmarks.ceilings [LOAD ...]

The coordinator, its reward and tokenizer workers and the sidecar are real processes.
"""

import asyncio
import contextlib
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from aiohttp import web

from rljob.api.spec import Spec
from rljob.api.wire import TOKEN_VARIABLE, Settings
from rljob.coordinator.main import main as coordinator_main
from rljob.core.learner import Update
from rljob.core.processes.process import Process
from rljob.learner.weights.export import Export
from rljob.local.process import Program, loopback, url
from tests.fakes.engine import FakeEngine
from tests.fakes.learner import FakeLearner

SAMPLES, TOKENS = 8, 256
ADAPTER_BYTES = "BENCHMARK_ADAPTER_BYTES"


@dataclass(frozen=True)
class Load:
    prompts: int
    steps: int
    staleness: int = 1
    adapter_bytes: int = 0


LOADS = {
    "2048-in-flight": Load(128, 30),
    "ten-times": Load(1280, 6),
    "1000-steps": Load(16, 1000),
    "40-mb": Load(1, 50, staleness=0, adapter_bytes=40_000_000),
}


class CannedEngine(FakeEngine):
    """Answers at once, with a body of the size and shape that vLLM sends."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        rng = random.Random(0)
        choices = []
        for index in range(SAMPLES):
            ids = rng.choices(range(1000), k=TOKENS)
            tops = [{"token_id": id_, "logprob": -10 * rng.random(), "rank": 99} for id_ in ids]
            logprobs = {"content": [top | {"top_logprobs": [top]} for top in tops]}
            choices.append(
                {"index": index, "finish_reason": "length", "token_ids": ids, "logprobs": logprobs}
            )
        self._body = json.dumps({"choices": choices}).encode()

    async def _generate(self, request: web.Request) -> web.Response:
        await request.read()
        return web.Response(body=self._body)


class IdleLearner(FakeLearner):
    def accumulate(self, samples: object) -> None:
        pass

    def update(self, training: object, step: int, last: bool) -> Update:
        self._version = step
        return Update(True, 1, {})

    def serialise(self, check: object) -> Export:
        line = json.dumps({"version": getattr(self, "_version", 0)}).encode() + b"\n"
        return Export({}, line.ljust(int(os.environ.get(ADAPTER_BYTES, 0))))


@dataclass(frozen=True)
class Reading:
    step: int
    wall: float
    cpu: dict[str, float]
    mebibytes: dict[str, float]


@contextlib.asynccontextmanager
async def running(
    module: str, spec: dict[str, Any], task: Path, work: Path, **variables: str
) -> AsyncIterator[dict[str, psutil.Process]]:
    """Run a sidecar, with the engine and the coordinator that `module` starts."""
    settings = Settings(generation=1, spec=Spec.model_validate(spec))
    (work / "settings.json").write_text(settings.model_dump_json())
    ours, theirs = loopback(), loopback()
    commands = {
        "engine": [module, "engine", f"{work}/socket"],
        "sidecar": [
            *("rljob.sidecar", "--name=a", f"--url={url(theirs)}", f"--fd={theirs.fileno()}"),
            *(f"--coordinator={url(ours)}", f"--engine={work}/socket", f"--folder={work}/adapters"),
        ],
        "coordinator": [
            *(module, f"--settings={work}/settings.json", f"--output={work}/run"),
            *(f"--code={task}", "--attempt=1", f"--fd={ours.fileno()}"),
        ],
    }
    environment = {TOKEN_VARIABLE: "benchmark", "PYTHONPATH": os.pathsep.join(sys.path)} | variables
    async with contextlib.AsyncExitStack() as stack:
        processes = {}
        for name, command in commands.items():
            log = work / f"{name}.log"
            program = Program([sys.executable, "-m", *command], environment, log, [ours, theirs])
            started = await stack.enter_async_context(program.running())
            processes[name] = psutil.Process(started.pid)

        async def watch() -> None:
            await started.wait()
            raise SystemExit(program.last_words())

        stack.callback(asyncio.create_task(watch()).cancel)
        yield processes


async def measure(folder: Path, work: Path, load: Load) -> tuple[Reading, Reading]:
    """Readings after a tenth of the steps, and near the end."""
    prompts, steps = load.prompts, load.steps
    spec = {
        "model": {"name": str(folder / "task/model"), "maxLength": 2 * TOKENS},
        "dataset": {"source": "rows.jsonl", "format": "Raw"},
        "rewards": [{"name": "even", "function": "rewards:even"}],
        "rollout": {"promptsPerStep": prompts, "samplesPerPrompt": SAMPLES, "maxTokens": TOKENS},
        "training": {"steps": 10 * steps},
        "sync": {"maxStaleness": load.staleness, "verify": False},
    }
    metrics, size = work / "run/metrics.jsonl", {ADAPTER_BYTES: str(load.adapter_bytes)}
    async with running("benchmarks.ceilings", spec, folder / "task", work, **size) as processes:

        async def reading(step: int) -> Reading:
            while (done := metrics.read_bytes().count(b"\n") if metrics.exists() else 0) < step:
                await asyncio.sleep(0.02)
            cpu = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
            rss = {name: process.memory_info().rss / 2**20 for name, process in processes.items()}
            return Reading(done, time.monotonic(), cpu, rss)

        await reading(1)  # its workers have started, and do not inherit the one core
        if not load.adapter_bytes:
            processes["coordinator"].cpu_affinity(processes["coordinator"].cpu_affinity()[-1:])
        return await reading(max(2, steps // 10)), await reading(steps)


def report(title: str, prompts: int, first: Reading, last: Reading) -> None:
    steps = last.step - first.step
    tokens = steps * prompts * SAMPLES * TOKENS
    print(f"{title}: {tokens / (last.wall - first.wall):,.0f} tokens/s, ", end="")
    print(f"{(last.wall - first.wall) / steps:.3f} s a step")
    for name in ("coordinator", "sidecar"):
        cpu = last.cpu[name] - first.cpu[name]
        print(
            f"  {name}: {tokens / cpu:,.0f} tokens a CPU second, {cpu / steps:.3f} CPU s a step; "
            f"{first.mebibytes[name]:.0f} MiB at step {first.step}, "
            f"{last.mebibytes[name]:.0f} MiB at step {last.step}",
            flush=True,
        )


def main(titles: list[str]) -> None:
    from benchmarks.workloads import SMALL, Workload, prepare  # keeps torch out of the children

    with tempfile.TemporaryDirectory(prefix="rljob-") as name:
        folder = Path(name)
        prepare(Workload(config=SMALL | {"num_hidden_layers": 1}), folder / "task")
        for title in titles:
            load, work = LOADS[title], Path(tempfile.mkdtemp(dir=folder))
            report(title, load.prompts, *asyncio.run(measure(folder, work, load)))
            if load.adapter_bytes:
                lines = map(json.loads, (work / "run/metrics.jsonl").read_text().splitlines())
                seconds = statistics.median(
                    line["syncSeconds"] for line in list(lines)[: load.steps]
                )
                print(f"  from update to serving: {seconds:.3f} s")


async def run_engine(address: str) -> None:
    await CannedEngine(address).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    match sys.argv[1:]:
        case titles if set(titles) <= LOADS.keys():
            main(titles or list(LOADS))
        case ["engine", address]:
            asyncio.run(run_engine(address))
        case _:
            from benchmarks.ceilings import IdleLearner  # by a name that its process can import

            coordinator_main(start_learner=lambda: Process.start(IdleLearner))
