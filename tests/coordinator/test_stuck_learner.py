"""A learner that stands still."""

import psutil
import pytest

from rljob.core.processes.process import Process
from tests.fakes.learner import FakeLearner
from tests.rig import until


@pytest.fixture
def limit(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=":")

    def limit(**seconds):
        for name, value in ({"tick": 0.05} | seconds).items():
            monkeypatch.setattr(f"rljob.learner.watchdog.{name.upper()}_SECONDS", value)

    return limit


async def test_a_call_that_is_overdue_is_named_until_it_ends(rig, limit):
    limit(slow=0.3)
    await rig.replica()
    trainer = rig.trainer()
    trainer.child.awake.clear()
    await trainer.says("LearnerStuck", "`update` has run for over")
    trainer.child.awake.set()
    await trainer.succeeds()
    assert "LearnerStuck" not in trainer.attempt.notices.holdups


@pytest.mark.slow
async def test_a_frozen_learner_is_named_while_it_lasts_and_in_the_end_given_up(rig, limit):
    limit(frozen=1.5)
    rig.set(training={"steps": 1_000_000})
    await rig.replica()
    trainer = rig.trainer(start_learner=lambda: Process.start(FakeLearner))
    await trainer.reaches(1)
    (learner,) = (
        one for one in psutil.Process().children() if "tests.fakes.learner" in one.cmdline()
    )
    learner.suspend()
    await trainer.says("LearnerStuck", "stopped or frozen")
    learner.resume()
    await until(lambda: "LearnerStuck" not in trainer.attempt.notices.holdups)
    await trainer.reaches(trainer.report.progress.step + 2)

    limit(give_up=2)
    learner.suspend()
    code, report = await trainer.ends()
    assert (code, report.notice.reason) == (1, "LearnerStuck")  # so another attempt follows
    assert not learner.is_running()
