"""What verification's search has found reaches the next attempt, if it is of the same model."""

import pytest

from rljob.api.spec import Spec
from rljob.coordinator.checks import strengths
from rljob.core.learner import Strength
from rljob.store.folder import RunFolder
from rljob.store.layout import STRENGTHS
from tests.fakes.learner import FakeLearner
from tests.rig import merge

FOUND = {"mlp.up_proj": Strength(0.5, 7.25)}


class Searching(FakeLearner):
    known = None

    def verification(self, folder, known):
        self.known = known
        return super().verification(folder, known)._replace(strengths=FOUND)


async def interrupted(rig):
    """What the learner of one more attempt is told."""
    trainer = rig.trainer(learner=Searching())
    await trainer.reaches(len(rig.metrics()) + 1 if rig.output.exists() else 1)
    assert trainer.attempt.publisher.verification
    trainer.stop.set()
    await trainer.ends()
    return trainer.learner.known


async def test_later_attempts_get_them_until_the_run_has_finished(rig):
    rig.set(training={"steps": 10_000})
    await rig.replica()
    assert await interrupted(rig) == {}
    assert await interrupted(rig) == FOUND

    file = rig.output / STRENGTHS
    for damaged in (file.read_bytes().replace(b"0.5", b"0.1"), b"\xff"):
        file.write_bytes(damaged)
        assert await interrupted(rig) == {}
    assert await interrupted(rig) == FOUND

    rig.set(training={"steps": len(rig.metrics()) + 1})
    await rig.trainer(learner=Searching()).succeeds()
    assert not file.exists()


async def test_they_hold_only_for_the_same_model_settings_and_libraries(rig, tmp_path, monkeypatch):
    folder = RunFolder(str(tmp_path / "run"), 1, tmp_path)
    folder.claimed = True
    monkeypatch.setattr(folder, "write", folder.storage.write)

    def stored(commit="a", **changes):
        spec = Spec.model_validate(merge(rig.settings, changes))
        return strengths.StoredStrengths(folder, spec, commit)

    await stored().save(FOUND)
    assert await stored(training={"steps": 77}).load() == FOUND
    assert await stored("b").load() == {}
    for changes in ({"name": "other/model"}, {"maxLength": 99}):
        assert await stored(model=changes).load() == {}
    assert await stored(lora={"rank": 3}).load() == {}
    monkeypatch.setattr(strengths, "LIBRARIES", ("torch",))
    assert await stored().load() == {}
    await stored().save({"mlp.up_proj": Strength(0.5, float("nan"))})
    assert await stored().load() == {}


@pytest.mark.parametrize("call", ["read_strengths", "write_strengths"])
async def test_a_fault_of_the_storage_costs_only_the_search(rig, monkeypatch, call):
    def fail(*_):
        raise OSError("no room")

    monkeypatch.setattr(RunFolder, call, fail)
    await rig.replica()
    await rig.trainer(learner=Searching()).succeeds()
