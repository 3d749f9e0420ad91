"""Real processes, killed at random moments."""

import asyncio
import os
import random
import signal
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from rljob.api.wire import TOKEN_VARIABLE
from rljob.core.concurrency import cancel
from rljob.local.process import Program, loopback, url
from tests.rig import TOKEN, assert_one_outcome_each, lines, until

KINDS = {"coordinator", "learner", "sidecar", "engine"}
ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("at_least", [6, pytest.param(50, marks=pytest.mark.soak)])
@pytest.mark.parametrize("weights", ["LoRA", "Full"])
async def test_kills_of_every_kind_of_process_leave_one_outcome_for_each_prompt(
    rig, at_least, weights
):
    rng, running, attempts = random.Random(0), {}, iter(range(1, 1000))
    settings, metrics = rig.folder / "settings.json", rig.output / "metrics.jsonl"
    rig.set(training={"steps": 1_000_000, "weights": weights}, checkpoint={"everySteps": 2})
    full = ["--full-weights"] * rig.full
    settings.write_text(rig.set().model_dump_json())

    async def keep(name, module, arguments, sockets=()):
        while True:
            environment = {
                TOKEN_VARIABLE: TOKEN,
                "PYTHONPATH": str(ROOT),
                "TMPDIR": str(rig.folder),
            }
            command = [sys.executable, "-m", module, *arguments()]
            program = Program(command, environment, rig.folder / f"{name}.log", sockets)
            async with program.running() as running[name]:
                if (code := await running[name].wait()) == 0:
                    return
            assert code in (1, -signal.SIGKILL), program.last_words()

    def trainer_arguments():
        where = f"--settings={settings}", f"--output={rig.output}", f"--fd={rig.sock.fileno()}"
        return *where, f"--attempt={next(attempts)}"

    def replica(index):
        sock, address = loopback(), f"{rig.folder}/{index}.sock"
        flags = [f"--name={index}", f"--url={url(sock)}", f"--fd={sock.fileno()}"]
        flags += [
            f"--coordinator={rig.url}",
            f"--engine={address}",
            f"--folder={rig.folder}/{index}",
        ]
        yield keep(f"engine{index}", "tests.fakes.engine", lambda: [address, *full])
        yield keep(f"sidecar{index}", "rljob.sidecar", lambda: [*flags, *full], [sock])

    def learner():
        children = psutil.Process(running["coordinator"].pid).children()
        return children[0].pid if children else None

    def history():
        return metrics.read_bytes() if metrics.exists() else b""

    trainer = asyncio.create_task(
        keep("coordinator", "tests.fakes.trainer", trainer_arguments, [rig.sock])
    )
    others = [asyncio.create_task(process) for index in range(2) for process in replica(index)]
    kills = Counter()
    try:
        while kills.total() < at_least or set(kills) != KINDS:
            # Most kills fall while steps are being made, the others during a recovery.
            if not kills or rng.random() < 0.5:
                before = len(history())
                await until(lambda: len(history()) > before or trainer.done())  # noqa: B023
            await asyncio.sleep(rng.uniform(0, 0.3))
            assert not trainer.done(), trainer.result()
            name = rng.choice(["learner", *sorted(running)])
            try:
                pid = learner() if name == "learner" else running[name].pid
                if pid and (name == "learner" or running[name].returncode is None):
                    os.kill(pid, signal.SIGKILL)
                    kills[name.rstrip("01")] += 1
            except (ProcessLookupError, psutil.NoSuchProcess):
                continue

        before = len(history())
        await until(lambda: len(history()) > before)
        steps = history().count(b"\n") + 30
        await rig.edit(training={"steps": steps})
        settings.write_text(rig.set().model_dump_json())
        await asyncio.wait_for(trainer, 240)
    finally:
        await cancel([trainer, *others])

    assert_one_outcome_each(rig.output, steps, rows=37)
    assert max(line["maxStaleness"] for line in lines(metrics)) <= 2
    _, found, after = (rig.folder / "coordinator.log").read_text().partition("Traceback")
    assert not found, after[:3000]
