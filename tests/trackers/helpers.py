import asyncio
import json
import time

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rljob.store.folder import RunFolder
from tests.rig import until
from tests.view.recipes import supervised
from tests.view.runs import lines

HELD_OUT = "evaluation/test.reward"


def curves(rig):
    """What the run's own files say, as (step, value) by a tracker's name for it."""
    results = [
        json.loads(file.read_text())[0] for file in sorted(rig.output.glob("evaluation/*.json"))
    ]
    return {
        "reward": [(line["step"], line["reward"]) for line in rig.metrics()],
        HELD_OUT: [(result["step"], result["reward"]) for result in results],
    }


def assert_table(rig, step, columns, rows):
    """The rows are the samples that the run has saved of this step."""
    saved = rig.output / f"rollouts/step-{step:06}.jsonl"
    wanted = ("step", "row", "prompt", "completion", "reward", "advantage", "length")
    samples = [json.loads(line) for line in saved.read_text().splitlines()]
    assert sorted([str(row[columns.index(name)]) for name in wanted] for row in rows) == sorted(
        [str(sample[name]) for name in wanted] for sample in samples
    )


WARM_LOSS = [(1, 3.0), (3, 1.0), (4, 0.75)]


def after_a_warm_start(monkeypatch):
    """Give each attempt the lines of a warm start that is over, whose loss was WARM_LOSS."""
    rewind, text = RunFolder.rewind, lines(supervised(4, began=time.time() - 10))

    def with_warm_start(folder, *arguments):
        rewind(folder, *arguments)
        folder.local_warm_start.write_bytes(text)

    monkeypatch.setattr(RunFolder, "rewind", with_warm_start)


def scalars(folder, name):
    """As TensorBoard reads them."""
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    return (
        [(one.step, one.value) for one in events.Scalars(name)]
        if name in events.Tags()["scalars"]
        else []
    )


def pause(trainer, after):
    """Hold the learner once it has made `after` steps, until `trainer.child.awake` is set."""
    update = trainer.learner.update

    def counted(training, step, last):
        if step == after:
            trainer.child.awake.clear()
        return update(training, step, last)

    trainer.learner.update = counted
    return trainer


async def eventually(blocking):
    async with asyncio.timeout(120):
        while not await asyncio.to_thread(blocking):
            await asyncio.sleep(0.1)


async def killed_after_step_6(rig, has_step_6):
    """The tracker gets steps 5 and 6, which the next attempt takes again with other rewards."""
    trainer = pause(rig.trainer(), after=6)
    await until(
        lambda: trainer.attempt.history.checkpoint == 4 and trainer.attempt.evaluations.best
    )
    await eventually(has_step_6)
    await trainer.kill()
    reward = rig.task.reward
    rig.task.reward = lambda row, tokens: 10 + reward(row, tokens)


async def warning(trainer, reason):
    warnings = trainer.attempt.notices.warnings
    return (await until(lambda: warnings.get(reason))).message
