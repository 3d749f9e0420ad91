"""A real coordinator and real sidecars in the test's own event loop, over real sockets."""

import asyncio
import contextlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from rljob.api.spec import Spec
from rljob.api.wire import Settings
from rljob.coordinator import main as coordinator
from rljob.coordinator.attempt import Attempt, AttemptOptions
from rljob.coordinator.checks.mismatch import FreshSamples
from rljob.coordinator.prompts.ledger import Ledger
from rljob.core import serving
from rljob.core.concurrency import Supervisor, cancel
from rljob.core.notices import Notices
from rljob.local.process import loopback, url
from rljob.sidecar import main as sidecar
from rljob.sidecar.replica import SidecarOptions
from rljob.store.checkpoints import LedgerState
from tests.fakes.engine import FakeEngine
from tests.fakes.learner import FakeLearner, InProcess
from tests.fakes.task import FakeTask

TOKEN, CHAT_TOKEN = "job-token", "chat-token"


async def until(condition, seconds=120, every=0.005):
    async with asyncio.timeout(seconds):
        while not (value := condition()):
            await asyncio.sleep(every)
    return value


def merge(base, changes):
    return base | {
        key: merge(base.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in changes.items()
    }


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_one_outcome_each(output, steps, rows, seed=0):
    """The history holds each step once, and each prompt drawn exactly once, with no gap."""
    history = lines(output / "outcomes.jsonl")
    assert [line["step"] for line in history] == list(range(1, steps + 1))
    assert [line["step"] for line in lines(output / "metrics.jsonl")] == list(range(1, steps + 1))
    seen = Counter(tuple(one[:2]) for line in history for one in line["trained"] + line["skipped"])
    ledger = Ledger(rows, seed, LedgerState())
    drawn = [ledger.draw() for _ in range(seen.total())]
    assert seen == Counter((draw.epoch, draw.row) for draw in drawn)
    # The fake learner's weights are the rows that it has trained on.
    (file,) = [*output.glob("adapter/adapter_model.*"), *output.glob("model/*.safetensors")]
    weights = json.loads(file.read_text())
    assert [set(step) for step in weights] == [{row for _, row in h["trained"]} for h in history]


@dataclass
class Replica:
    engine: object
    url: str
    chat_url: str
    folder: Path
    stop: asyncio.Event
    task: asyncio.Task

    async def kill(self):
        await cancel([self.task])


@dataclass
class Trainer:
    attempt: Attempt
    child: object
    stop: asyncio.Event
    task: asyncio.Task

    @property
    def report(self):
        return self.attempt.report()

    @property
    def learner(self):
        return self.child.target

    async def reaches(self, step):
        await until(lambda: self.report.progress.step >= step or self.task.done())
        assert self.report.progress.step >= step, self.task.result()[1].notice

    async def says(self, reason, words=""):
        def message():
            notice = self.report.notice
            return notice and notice.reason == reason and words in notice.message and notice.message

        return await until(message)

    async def ends(self):
        return await asyncio.wait_for(self.task, 240)

    async def succeeds(self):
        code, report = await self.ends()
        assert (code, report.state) == (0, "Succeeded"), report.notice
        return report

    async def fails(self, reason):
        code, report = await self.ends()
        assert (code, report.state, report.notice.reason) == (78, "Failed", reason), report.notice
        return report.notice.message

    async def kill(self):
        await cancel([self.task])


class Rig:
    def __init__(self, folder):
        self.folder, self.output = folder, folder / "run"
        self.model = folder / "model"
        self.model.mkdir()
        (self.model / "config.json").write_text('{"model_type": "qwen3"}')
        self.settings = {
            "model": {"name": str(self.model), "maxLength": 64},
            "dataset": {"source": "unused.jsonl"},
            "rewards": [{"name": "r", "builtin": "exact"}],
            "rollout": {"promptsPerStep": 4, "samplesPerPrompt": 2, "maxTokens": 4},
            "training": {"steps": 8},
        }
        self.variables = []
        self.task = FakeTask()
        self.sock = loopback()
        self.url = url(self.sock)
        self._attempts = self._replicas = self._generation = 0
        self._stack = contextlib.AsyncExitStack()
        self._no_fresh_samples = self._stack.enter_context(contextlib.ExitStack())
        self._no_fresh_samples.enter_context(mock.patch.object(FreshSamples, "start"))

    def draw_fresh_samples(self):
        """As a job does for `samplerKL`. Their number depends on timing, so they spoil counts."""
        self._no_fresh_samples.close()

    async def close(self):
        await self._stack.aclose()
        self.sock.close()

    def set(self, **changes):
        self.settings = merge(self.settings, changes)
        self._generation += 1
        spec = Spec.model_validate(self.settings)
        return Settings(generation=self._generation, spec=spec, variables=self.variables)

    async def edit(self, **changes):
        """Change a live job, as the operator does."""
        async with serving.client(TOKEN) as session:
            data = self.set(**changes).model_dump_json()
            async with session.put(f"{self.url}/v1/settings", data=data) as response:
                assert response.ok

    def make_moe(self):
        config = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2}
        (self.model / "config.json").write_text(json.dumps(config))

    @property
    def full(self):
        return self.settings["training"].get("weights") == "Full"

    async def engine(self, **options):
        self._replicas += 1
        options = {"full": self.full} | options
        engine = await FakeEngine(self.folder / f"e{self._replicas}.sock", **options).start()
        self._stack.push_async_callback(engine.stop)
        return engine

    async def replica(self, engine=None, *, name=None, via=None, routing=None, stall_seconds=180):
        engine = engine or await self.engine(routing=bool(routing))
        self._replicas += 1
        name = name or f"replica-{self._replicas}"
        sock, chat, stop = loopback(), loopback(), asyncio.Event()
        options = SidecarOptions(
            name, url(sock), self.folder / name, bool(routing), stall_seconds, self.full
        )
        addresses = url(sock), url(chat)
        task = self._spawn(
            sidecar.run(
                options,
                coordinator=via or self.url,
                engine=engine.address,
                token=TOKEN,
                sock=sock,
                stop=stop,
                chat_listener=(chat, CHAT_TOKEN),
            )
        )
        return Replica(engine, *addresses, options.folder, stop, task)

    def trainer(self, *, learner=None, output=None, sock=None, leader=None, **options):
        """Start the next attempt. `options` may bring the real task or the real learner.

        `leader` is given the attempt, and returns its leader.
        """
        self._attempts += 1
        scratch = self.folder / f"scratch-{self._attempts}"
        scratch.mkdir()
        child, stop, output = (
            InProcess(learner or FakeLearner()),
            asyncio.Event(),
            output or self.output,
        )

        async def start_learner():
            return child

        parts = {"start_learner": start_learner, "start_task": self.task.start} | options
        options = AttemptOptions(self._attempts, str(output), str(output), scratch, TOKEN, **parts)
        attempt = Attempt(self.set(), options, Notices(), Supervisor())
        task = self._spawn(
            coordinator.run(attempt, sock or self.sock.dup(), stop, leader and leader(attempt))
        )
        return Trainer(attempt, child, stop, task)

    def metrics(self):
        return lines(self.output / "metrics.jsonl")

    def assert_whole_history(self):
        assert_one_outcome_each(self.output, self.settings["training"]["steps"], self.task.rows)

    def _spawn(self, coroutine):
        task = asyncio.create_task(coroutine)

        async def end():
            await cancel([task])
            if not task.cancelled():
                task.result()  # a crash fails the test

        self._stack.push_async_callback(end)
        return task
