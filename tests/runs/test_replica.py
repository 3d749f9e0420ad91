"""The processes that `rljob run` keeps for a replica, with the fake engine as their `vllm`."""

import asyncio
import os
import sys
from pathlib import Path

import psutil
import pytest

from rljob.api.wire import CHAT_TOKEN_VARIABLE, TOKEN_VARIABLE
from rljob.core.concurrency import cancel
from rljob.local.replica import LocalReplica
from tests.rig import CHAT_TOKEN, TOKEN, until

VLLM = f"""#!/bin/sh
for word; do case $word in --uds=*) address=${{word#--uds=}} ;; esac; done
exec {sys.executable} -m tests.fakes.engine "$address"
"""


@pytest.mark.slow
async def test_a_killed_engine_is_started_again_and_the_run_goes_on(rig, monkeypatch, caplog):
    (rig.folder / "logs").mkdir()
    (rig.folder / "vllm").write_text(VLLM)
    (rig.folder / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{rig.folder}:{os.environ['PATH']}")
    replica = LocalReplica(
        "only",
        rig.set(training={"steps": 1_000_000}).spec,
        coordinator=rig.url,
        scratch=rig.folder,
        output=rig.folder,
        engine_env={"PYTHONPATH": str(Path(__file__).parents[2])},
        sidecar_env={TOKEN_VARIABLE: TOKEN, CHAT_TOKEN_VARIABLE: CHAT_TOKEN},
    )
    trainer, keeping = rig.trainer(), asyncio.create_task(replica.run())
    try:
        await trainer.reaches(1)
        await until(lambda: replica._came_up)
        address = str(rig.folder / "only.sock")
        (engine,) = (child for child in psutil.Process().children() if address in child.cmdline())
        engine.kill()
        await until(lambda: "restarting the vLLM of only" in caplog.text)
        await trainer.reaches(trainer.report.progress.step + 5)
    finally:
        await cancel([keeping])
