"""Runs with one slow part, which the status must name."""

import asyncio
import time

import pytest

from rljob.api.status import ADVICE
from rljob.core.learner import Learner
from rljob.core.types import Group, Request
from rljob.store.folder import RunFolder
from rljob.task import task as real
from rljob.telemetry.bottleneck import BottleneckDetector, Waits
from rljob.telemetry.timing import GroupTimer
from tests.models import byte_tokenizer
from tests.task.helpers import LocalText, write

SLOW = 0.25
"""Seconds a step: far more than all else takes, also on a busy machine."""
WAITS = ("inferenceWaitSeconds", "rewardWaitSeconds", "trainerWaitSeconds", "storageWaitSeconds")
ENVIRONMENT = """
import asyncio, random
from rljob.task.environment import Environment, Step

class Chat(Environment):
    def __init__(self, seconds):
        self.seconds = seconds

    async def step(self, text):
        await asyncio.sleep(self.seconds * random.uniform(0.5, 1.5))
        return Step("Go on.", reward=random.random())
"""


def one_at_a_time(call, seconds):
    turn = asyncio.Lock()

    async def slow(*args):
        async with turn:
            await asyncio.sleep(seconds)
        return await call(*args)

    return slow


async def start(rig, engine=0.0, rewards=0.0, learner=0.0, **options):
    """Each part takes that many seconds for a batch, and cannot work on two at once."""
    replica = await rig.replica()
    replica.engine._decode = one_at_a_time(replica.engine._decode, engine / 4)
    rig.task.before_scoring = one_at_a_time(rig.task.before_scoring, rewards / 4)
    rig.set(sync={"verify": False})
    trainer = rig.trainer(**options)
    call = trainer.child.call
    update = one_at_a_time(call, learner)
    trainer.child.call = lambda method, *args: (update if method is Learner.update else call)(
        method, *args
    )
    return trainer


async def assert_names(part, rig, trainer, settled=3):
    report = await trainer.succeeds()
    assert report.progress.throughput.bottleneck == part and ADVICE[part]
    assert {line["bottleneck"] for line in rig.metrics()[settled:]} == {part}
    assert trainer.attempt.metrics.get_sample_value("rljob_bottleneck", {"part": part}) == 1
    for line in rig.metrics():
        assert 0 <= sum(line[column] for column in WAITS) <= line["stepSeconds"]


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize(
    ("part", "slow"), [("Inference", "engine"), ("Rewards", "rewards"), ("Trainer", "learner")]
)
async def test_the_slow_part_is_named(rig, part, slow, staleness):
    rig.set(sync={"maxStaleness": staleness}, training={"steps": 5 + staleness})
    await assert_names(part, rig, await start(rig, **{slow: 2 * SLOW}), settled=staleness + 1)


async def test_a_learner_that_is_mostly_busy_is_not_the_bottleneck_while_it_waits(rig):
    trainer = await start(rig, engine=2 * SLOW, learner=1.2 * SLOW)
    await assert_names("Inference", rig, trainer)


async def test_rewards_are_not_blamed_just_for_coming_last(rig):
    """The learner's every wait falls within the scoring of a group that was long in generating."""
    rig.set(sync={"maxStaleness": 1}, rollout={"promptsPerStep": 1}, training={"steps": 6})
    (await rig.replica()).engine.token_seconds = lambda prompt: 3 * SLOW / 4
    rig.task.before_scoring = lambda row: asyncio.sleep(SLOW)
    await assert_names("Inference", rig, rig.trainer())


@pytest.mark.parametrize("part", ["Inference", "Rewards"])
async def test_a_queue_is_named_before_a_longer_latency_that_batches_overlap(rig, part):
    def late(call):
        async def slow(*args):
            await asyncio.sleep(3 * SLOW)
            return await call(*args)

        return slow

    def queued(call):
        return one_at_a_time(call, 2 * SLOW / 4)

    rig.set(sync={"maxStaleness": 2, "verify": False}, training={"steps": 8})
    engine = (await rig.replica()).engine
    slow_engine, slow_rewards = (queued, late) if part == "Inference" else (late, queued)
    engine._decode = slow_engine(engine._decode)
    rig.task.before_scoring = slow_rewards(rig.task.before_scoring)
    await assert_names(part, rig, rig.trainer(), settled=5)


async def test_slow_storage_is_named(rig, monkeypatch):
    flush = RunFolder.flush
    monkeypatch.setattr(RunFolder, "flush", lambda *a, **k: time.sleep(SLOW) or flush(*a, **k))
    rig.set(training={"steps": 9})
    await assert_names("Storage", rig, await start(rig), settled=8)


@pytest.mark.parametrize(
    ("part", "engine", "environment"), [("Rewards", 1, 4), ("Inference", 4, 1)]
)
async def test_turns_are_told_from_an_environment(
    rig, clock, monkeypatch, part, engine, environment
):
    """With eight episodes in a group, one is generating nearly all the time in both cases."""
    clock.real = True  # the environments have a process of their own
    byte_tokenizer().save_pretrained(rig.model)
    write(rig.folder / "job", {"rows.jsonl": [{"prompt": "Hi"}], "chat.py": ENVIRONMENT})
    monkeypatch.setattr(real, "TokenizerPool", LocalText)
    rig.set(
        model={"maxLength": 512},
        dataset={"source": "rows.jsonl"},
        rewards=[],
        environment={
            "factory": "chat:Chat",
            "maxTurns": 4,
            "args": {"seconds": environment * SLOW / 4},
        },
        rollout={"promptsPerStep": 1, "samplesPerPrompt": 8, "maxTokens": 1},
        sync={"maxStaleness": 1},
        training={"steps": 3},
    )
    (await rig.replica(await rig.engine(max_length=512))).engine.token_seconds = lambda _: (
        engine * SLOW / 4
    )
    trainer = rig.trainer(start_task=real.Task.start, code=rig.folder / "job")
    await assert_names(part, rig, trainer, settled=2)
    assert rig.metrics()[-1]["rewards"]["environment/turns"] == 4


def named(steps, staleness=0):
    verdict = BottleneckDetector()
    return [verdict.after(waits, 10, staleness) for waits in steps]


def test_a_near_tie_does_not_flap_and_a_real_change_is_followed():
    close = [Waits(inference=4.5, trainer=4), Waits(inference=4, trainer=4.7)] * 20
    verdicts = named([*close, *[Waits(inference=2, trainer=7)] * 10])
    assert set(verdicts[:40]) == {"Inference"} and set(verdicts[44:]) == {"Trainer"}


@pytest.mark.parametrize("staleness", [2, 16])
def test_batches_that_arrive_in_bursts_do_not_flap(staleness):
    cycle = [Waits(inference=3 * (staleness + 1)), *[Waits()] * staleness]
    assert set(named(cycle * 8, staleness)) == {"Inference"}


def test_a_slow_first_step_is_soon_forgotten():
    assert named([Waits(trainer=600), Waits(inference=6, trainer=3)]) == ["Trainer", "Inference"]


async def test_an_agents_parallel_calls_count_once():
    class Slow:
        async def generate(self, request):
            await asyncio.sleep(1)

    sampler = (timer := GroupTimer()).timed(Slow())
    await asyncio.gather(
        *(sampler.generate(Request([], 1, 1, 1, (), (0, n + 1))) for n in range(8))
    )
    await asyncio.sleep(5)
    assert timer.spent(Group(0, "", [], agent_seconds=6)) == pytest.approx((1, 0, 5), abs=0.01)
