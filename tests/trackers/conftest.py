import pytest

from rljob.telemetry.trackers import tracking


@pytest.fixture(autouse=True)
async def job(rig, monkeypatch):
    """A job with an evaluation, whose trackers are fed often and waited for at the end."""
    monkeypatch.setattr(tracking, "SEND_SECONDS", 0.1)
    monkeypatch.setattr(tracking, "LONGEST_REST_SECONDS", 1)
    monkeypatch.setattr(tracking, "LAST_SECONDS", dict.fromkeys(tracking.LAST_SECONDS, 120))
    monkeypatch.setenv("HOME", str(rig.folder))
    rig.set(
        training={"steps": 12},
        checkpoint={"everySteps": 4},
        evaluation={"everySteps": 4, "datasets": [{"name": "test"}]},
        env=[{"name": "KEY", "value": "hunter2"}],
    )
    await rig.replica()
