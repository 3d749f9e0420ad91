"""The coordinator's limits with an agent: `python -m benchmarks.agents [crowd] [long]`.

The coordinator, its tokenizers and the sidecar are real. The engine and the learner take no time.
This process stands in for the sandboxes: each episode is a coroutine that runs a tool loop.
"""

import asyncio
import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import psutil
from aiohttp import web

from benchmarks.ceilings import running
from rljob.coordinator.main import main as coordinator_main
from rljob.core import serving
from rljob.core.concurrency import Supervisor, race
from rljob.core.processes.process import Process
from rljob.task.agents.runner import SandboxPods
from rljob.task.agents.sandbox.link import POLL, PREFIX, SETUP
from tests.fakes.engine import FakeEngine

TOKEN, PORT = "sandbox", "BENCHMARK_GATEWAY_PORT"
SAMPLED_TOKENS, RESULT_TOKENS, PROMPT_TOKENS = 64, 64, 256
CROWD, CROWD_TURNS = 2000, 10
LONG, MARKS = 16, (25, 50, 100, 200, 400)
STRETCH = 10
"""A call's cost at a mark is the mean of so many turns before it."""
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


class CannedEngine(FakeEngine):
    """Answers at once with a tool call, in bodies of the size and shape that vLLM sends."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        ids = list(range(SAMPLED_TOKENS))
        tops = [{"token_id": id_, "logprob": -1.234567, "rank": 99} for id_ in ids]
        logprobs = {"content": [top | {"top_logprobs": [top]} for top in tops]}
        choice = {"index": 0, "finish_reason": "stop", "token_ids": ids, "logprobs": logprobs}
        function = {"name": "look", "arguments": json.dumps({"at": "t1 " * 16})}
        call = {"id": "call-1", "type": "function", "function": function}
        message = {"role": "assistant", "content": "t2 " * 32, "tool_calls": [call]}
        self._sampled = json.dumps({"choices": [choice]}).encode()
        self._parsed = json.dumps({"choices": [{"message": message}]}).encode()

    async def _generate(self, request: web.Request) -> web.Response:
        await request.read()
        return web.Response(body=self._sampled)

    async def _derender(self, request: web.Request) -> web.Response:
        await request.read()
        return web.Response(body=self._parsed)


class Sandbox:
    """Plays all the episodes that it is given, for `turns` calls each."""

    def __init__(self, session: aiohttp.ClientSession, url: str, turns: int) -> None:
        self._session, self._url, self._turns = session, url, turns
        self._tasks = Supervisor()
        self._ended: list[dict[str, Any]] = []
        self.running: set[str] = set()
        self.calls = self.most = 0

    async def run(self) -> None:
        try:
            await race(self._poll(), self._tasks.failure())
        finally:
            await self._tasks.cancel()

    async def reaches(self, calls: int) -> None:
        while self.calls < calls:
            await asyncio.sleep(0.01)

    async def _poll(self) -> None:
        while not (setup := await self._setup()):
            await asyncio.sleep(0.1)
        us = {"name": "a", "instance": "1", "digest": setup["digest"]}
        while True:
            ended, self._ended = self._ended, []
            self.running -= {one["id"] for one in ended}
            state = us | {"running": list(self.running), "ended": ended}
            async with self._session.post(self._url + PREFIX + POLL, json=state) as response:
                for episode in json.loads(await response.read())["start"]:
                    self.running.add(episode["id"])
                    self._tasks.spawn(self._play(episode["id"], episode["key"]))
            self.most = max(self.most, len(self.running))
            await asyncio.sleep(0.1)

    async def _setup(self) -> Any:
        try:
            async with self._session.get(self._url + PREFIX + SETUP) as response:
                return await response.json()
        except aiohttp.ClientConnectionError:
            return None

    async def _play(self, id: str, key: str) -> None:
        result = {"role": "tool", "tool_call_id": "call-1", "content": "t4 " * RESULT_TOKENS}
        body = {"tools": [TOOL], "messages": [{"role": "user", "content": "t3 " * PROMPT_TOKENS}]}
        url, headers = f"{self._url}/v1/chat/completions", {"Authorization": f"Bearer {key}"}
        for _ in range(self._turns):
            data = msgspec.json.encode(body)
            async with self._session.post(url, data=data, headers=headers) as response:
                (choice,) = msgspec.json.decode(await response.read())["choices"]
            body["messages"] += [choice["message"], result]
            self.calls += 1
        self._ended.append({"id": id, "code": 0, "result": str(int(id[0], 16)), "words": ""})


Reading = tuple[int, float, float, float]
"""The calls so far, the time, and the CPU seconds of the coordinator and of its workers."""


async def measure(task: Path, episodes: int, turns: int, stops: list[int]) -> list[Reading]:
    """Keep so many episodes in flight, and take a reading after each of `stops` calls."""
    spec = {
        "model": {"name": str(task / "model"), "maxLength": 100_000},
        "dataset": {"source": "rows.jsonl"},
        "agent": {"command": ["unused"], "concurrency": episodes, "maxCalls": turns},
        "rollout": {"promptsPerStep": episodes // 8, "maxTokens": SAMPLED_TOKENS},
        "training": {"steps": 1000},
        "sync": {"maxStaleness": 1, "verify": False},
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    work = Path(tempfile.mkdtemp(dir=task.parent))
    async with (
        running("benchmarks.agents", spec, task, work, **{PORT: str(port)}) as processes,
        serving.client(TOKEN) as session,
    ):
        sandbox, ours = (
            Sandbox(session, f"http://127.0.0.1:{port}", turns),
            processes["coordinator"],
        )

        async def read() -> list[Reading]:
            readings = []
            for calls in stops:
                await sandbox.reaches(calls)
                workers = sum(map(_cpu, ours.children(recursive=True)))
                readings.append((sandbox.calls, time.monotonic(), _cpu(ours), workers))
            print(f"{sandbox.most} episodes at once, in {ours.memory_info().rss >> 20} MiB")
            return readings

        readings: list[Reading] = await race(read(), sandbox.run())
        return readings


def _cpu(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def describe(first: Reading, last: Reading) -> str:
    calls, seconds, own, workers = (b - a for a, b in zip(first, last, strict=True))
    cost = (
        f"{1000 * own / calls:.2f} ms of the coordinator, {1000 * workers / calls:.2f} of workers"
    )
    return f"{calls / seconds:.0f} calls a second; a call takes {cost}"


def crowd(task: Path) -> None:
    batch = CROWD * CROWD_TURNS
    print(" ", describe(*asyncio.run(measure(task, CROWD, CROWD_TURNS, [batch // 2, 2 * batch]))))


def long(task: Path) -> None:
    stops = [LONG * turn for mark in MARKS for turn in (mark - STRETCH, mark)]
    readings = asyncio.run(measure(task, LONG, MARKS[-1] + STRETCH, stops))
    for mark, first, last in zip(MARKS, readings[::2], readings[1::2], strict=True):
        print(f"  turn {mark}: {describe(first, last)}")


LOADS: dict[str, Callable[[Path], None]] = {"crowd": crowd, "long": long}


def main(names: list[str]) -> None:
    from benchmarks.workloads import SMALL, Workload, prepare  # keeps torch out of the children

    serving.allow_many_files()
    with tempfile.TemporaryDirectory(prefix="rljob-") as name:
        prepare(Workload(config=SMALL | {"num_hidden_layers": 1}), task := Path(name, "task"))
        template = files("trl") / "chat_templates/qwen2_5.jinja"
        (task / "model/chat_template.jinja").write_text(template.read_text())
        for name in names:
            LOADS[name](task)


async def run_engine(address: str) -> None:
    await CannedEngine(address).start()
    await asyncio.Event().wait()


def listen() -> socket.socket:
    return socket.create_server(("127.0.0.1", int(os.environ[PORT])))


if __name__ == "__main__":
    match sys.argv[1:]:
        case names if set(names) <= LOADS.keys():
            main(names or list(LOADS))
        case ["engine", address]:
            asyncio.run(run_engine(address))
        case _:
            from benchmarks.ceilings import IdleLearner

            pods = SandboxPods(listen, TOKEN)
            coordinator_main(start_learner=lambda: Process.start(IdleLearner), pods=pods)
