import pytest

from rljob.telemetry.trackers import tables, tracking


@pytest.fixture(scope="session")
def skinny(tmp_path_factory):
    """A PYTHONPATH that hides libraries which MLflow does not need, and takes long to import."""
    folder = tmp_path_factory.mktemp("skinny")
    for name in ("pandas", "pyarrow"):
        (folder / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    return str(folder)


@pytest.fixture(autouse=True)
async def job(rig, monkeypatch):
    """A job with an evaluation, whose trackers are fed often and waited for at the end."""
    monkeypatch.setattr(tracking, "SEND_SECONDS", 0.1)
    monkeypatch.setattr(tracking, "LONGEST_REST_SECONDS", 1)
    monkeypatch.setattr(tracking, "LAST_SECONDS", dict.fromkeys(tracking.LAST_SECONDS, 120))
    monkeypatch.setattr(tables, "LEAST_STEPS_BETWEEN", 3)
    monkeypatch.setenv("HOME", str(rig.folder))
    rig.set(
        training={"steps": 8},
        checkpoint={"everySteps": 4},
        evaluation={"everySteps": 4, "datasets": [{"name": "test"}]},
        output={"saveRollouts": True},
        env=[{"name": "KEY", "value": "hunter2"}],
    )
    await rig.replica()
