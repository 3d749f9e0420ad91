"""What `rljob run` shows of the trainer's last report."""

import pytest

from rljob.api.errors import JobError
from rljob.api.status import Progress
from rljob.api.wire import Notice, Report
from rljob.cli.train.run import run
from rljob.local.runner import Runner
from tests.runs.helpers import write_job


def test_a_stopped_run_says_that_its_last_checkpoint_failed(tmp_path, monkeypatch, capsys):
    notice = Notice(reason="CheckpointFailed", message="the disk is full")
    report = Report(attempt=1, generation=1, state="Stopped", progress=Progress(), notice=notice)

    async def stopped(_runner, _stop, show):
        show(report)
        return report

    monkeypatch.setattr(Runner, "run", stopped)
    with pytest.raises(JobError, match="stopped"):
        run(write_job(tmp_path / "job", "unused/model"), tmp_path / "run")
    assert "Suspended: the disk is full" in capsys.readouterr().out
