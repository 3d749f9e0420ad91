"""A folder continues only the run that it holds, and nothing that is refused harms it."""

import asyncio
import json
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import ValidationError

from rljob.algorithms.policy_gradient import PolicyGradient
from rljob.api.spec import Spec
from rljob.coordinator.algorithm import StartedAlgorithm
from rljob.store.recipe import HARMLESS
from tests.api.samples import FULL, able_to_hold, leaves, valid_values, with_value
from tests.rig import lines, merge, until

GUARANTEES = (Path(__file__).parents[2] / "docs/design/guarantees.md").read_text()
DOCUMENTED = re.findall(r"`([\w.\[\]]+)`", "".join(re.findall(r"(?m)^\| `.*?\|", GUARANTEES)))
EVALUATED = {"evaluation": {"everySteps": 1, "datasets": [{"name": "test"}]}}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def warned(report, reason):
    return "".join(one.message for one in report.warnings if one.reason == reason)


@pytest.fixture
async def finished(rig):
    """The files of a finished run."""
    rig.set(training={"steps": 2}, **EVALUATED)
    (rig.model / "model.safetensors").write_text("weights")
    await rig.replica()
    await rig.trainer().succeeds()
    return contents(rig.output)


def pair(rng, base, path, field):
    """Two valid specs that differ in this field."""
    values = [*valid_values(field), field.get("minimum"), 2, 3, 0.25, 0.5, 20, 30]
    values += [None, ["r"]] if path.endswith("].rewards") else []
    sources = [{"builtin": "exact"}, {"function": "a:b"}, {"url": "http://h"}, {}]
    others = [
        *({"rewards": [{"name": "a"} | one]} for one in sources),
        {"rewards": [{"name": name, "builtin": "exact"} for name in "ab"]},
        {"env": [{"name": "A", "value": "a"}]},
        {"env": [{"name": "A", "valueFrom": {}}]},
        {"evaluation": {"datasets": [{"name": "test", "temperature": 1}]}},
        {"environment": {}},
        {"code": None},
        {"storage": {}},
        {"dataset": {"mix": [{"name": "a", "source": "a"}]}, "evaluation": None},
        {"teacher": {"model": "a", "baseURL": "http://h"}},
        {"training": base["training"] | {"loss": {"function": "a:b"}}},
    ]
    for other in [{}, *others]:
        specs = {}
        for value in rng.sample(values, len(values)):
            try:
                spec = Spec.model_validate(with_value(merge_out(base | other), path, value))
                specs[spec.model_dump_json()] = spec.to_dict()
            except ValidationError:
                continue
        if len(specs) > 1:
            return list(specs.values())[:2]
    raise AssertionError(f"no two valid values of {path}")


def merge_out(spec):
    return {key: value for key, value in spec.items() if value is not None}


def test_the_harmless_fields_are_the_documented_ones():
    assert sorted(DOCUMENTED) == sorted(HARMLESS)


async def test_a_change_of_any_field_is_refused_announced_or_documented_as_harmless(
    rig, monkeypatch
):
    """Each field is changed between the checkpoint of a run and its resume."""

    async def plain_algorithm(_task, admission, *_):
        """The names of functions and teachers here are made up."""
        return StartedAlgorithm(PolicyGradient(admission.settings.spec.training), None, {})

    monkeypatch.setattr("rljob.coordinator.attempt.start_algorithm", plain_algorithm)
    rng, verdicts = random.Random(15), {}
    rig.make_moe()
    rig.set(rollout={"promptsPerStep": 3}, sync={"maxStaleness": 0, "verify": False})
    (await rig.replica(routing=True)).engine.token_seconds = lambda prompt: 0.02
    base = merge(FULL, rig.settings | {"sharedGPU": None, "training": {"steps": 10**6}})
    usable = {
        "model.name": [str(rig.model), str(shutil.copytree(rig.model, rig.folder / "other"))],
        "model.maxLength": [48, 64],
        "training.steps": [1000, 2000],
        "training.weights": ["LoRA", "Full"],
        "lora.initFrom": [None, str(rig.folder / "elsewhere")],
        "checkpoint.resumeFrom": [None, str(rig.folder / "elsewhere")],
    }
    small = {"minimum": 2, "maximum": 8}
    for number, (path, field) in enumerate(leaves()):
        if any(f"{path}.".startswith(f"{harmless}.") for harmless in DOCUMENTED):
            continue
        start = able_to_hold(path, merge(base, {"training": {"schedule": "Linear"}}))
        specs = pair(rng, start, path, field | small if field.get("type") == "integer" else field)
        if path in usable:
            specs = [with_value(start, path, value) for value in usable[path]]
        if path in ("checkpoint.resumeStep", "evaluation.standalone"):  # no first run has these
            specs = [base, with_value(start, path, 1 if path.endswith("Step") else True)]
        rig.output, rig.settings = rig.folder / f"run-{number}", specs[0]
        trainer = rig.trainer()
        await trainer.reaches(1)
        trainer.stop.set()
        await trainer.ends()

        before, rig.settings = contents(rig.output), specs[1]
        step = len(trainer.learner.steps)
        trainer = rig.trainer()
        await until(lambda t=trainer, s=step: t.task.done() or t.report.progress.step > s)
        trainer.stop.set()
        code, report = await trainer.ends()
        # An item of a list is named, and a map is compared key by key.
        words = r"\[.*?\]".join(map(re.escape, path.removesuffix("[].name").split("[]")))
        if code == 78:
            assert report.notice.reason == "InvalidResume", path
            assert re.search(words, report.notice.message) and contents(rig.output) == before, path
        else:
            assert re.search(words, warned(report, "RunChanged")), path
            recorded = lines(rig.output / "recipe.jsonl")[-1]
            assert recorded["step"] == step + 1 and re.search(words, str(recorded["changes"])), path
        verdicts[path] = code
    assert len(verdicts) > 60 and set(verdicts.values()) == {78, 143}


async def test_a_live_edit_is_recorded_with_its_first_step(rig):
    rig.set(training={"steps": 30})
    (await rig.replica()).engine.token_seconds = lambda prompt: 0.01
    trainer = rig.trainer()
    await trainer.reaches(3)
    await rig.edit(training={"learningRate": 0.5})
    await trainer.succeeds()
    _, change = lines(rig.output / "recipe.jsonl")
    assert change["step"] == trainer.learner.rates.index(0.5) + 1
    assert change["changes"] == ["training.learningRate (from 1e-05 to 0.5)"]


async def test_a_changed_secret_is_announced_and_never_stored(rig, finished):
    for steps, value in (3, "hunter2"), (4, "hunter3"):
        rig.set(training={"steps": steps}, env=[{"name": "KEY", "value": value}])
        report = await rig.trainer().succeeds()
    assert "env[KEY].value" in warned(report, "RunChanged")
    assert not [path for path, data in contents(rig.output).items() if b"hunter" in data]


async def test_more_steps_alone_change_nothing(rig, finished):
    rig.set(training={"steps": 4}, checkpoint={"keep": 1})
    assert not (await rig.trainer().succeeds()).warnings
    assert not any(line["changes"] for line in lines(rig.output / "recipe.jsonl"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rewards": [{"name": "other", "builtin": "exact"}]}, "finished at step 2 with other"),
        ({"dataset": {"promptColumn": "other"}}, "dataset.promptColumn"),
        ({"evaluation": {"datasets": [{"name": "new"}]}}, "evaluation.datasets[new]"),
        ({"lora": {"rank": 4}}, "lora.rank is 4"),
        ({"model": {"name": "/nowhere"}}, "/nowhere"),
        ({"routerReplay": {"enabled": True}, "training": {"steps": 3}}, "routerReplay"),
    ],
)
async def test_a_refused_rerun_leaves_a_finished_run_as_it_was(rig, finished, change, words):
    rig.set(**change)
    code, report = await rig.trainer().ends()
    assert code == 78 and words in report.notice.message
    assert contents(rig.output) == finished


async def test_a_finished_run_keeps_its_labels_until_it_has_a_new_step(rig, finished):
    rig.set(training={"steps": 100}, rewards=[{"name": "other", "builtin": "exact"}])
    scoring = asyncio.Event()
    rig.task.before_scoring = lambda row: scoring.set() or asyncio.Event().wait()
    trainer = rig.trainer()
    await scoring.wait()
    trainer.stop.set()
    await trainer.ends()
    assert finished.items() <= contents(rig.output).items()


async def test_a_rerun_with_nothing_to_do_removes_nothing(rig, finished):
    (rig.output / "adapter/README.md").write_text("mine")
    before = contents(rig.output)
    rig.set(training={"steps": 1}, checkpoint={"keep": 1})
    await rig.trainer().succeeds()
    assert before.keys() <= contents(rig.output).keys()


async def test_other_settings_over_steps_without_a_checkpoint_are_announced(rig):
    rig.set(training={"steps": 10**6}, checkpoint={"everySteps": 10**6})
    await rig.replica()
    trainer = rig.trainer()
    await until(lambda: (rig.output / "recipe.jsonl").exists() and len(rig.metrics()) > 1)
    await trainer.kill()
    rig.set(training={"steps": 2, "learningRate": 0.5})
    assert "training.learningRate" in warned(await rig.trainer().succeeds(), "RunChanged")


async def test_a_file_that_comes_or_goes_is_a_change(rig):
    await rig.replica()
    for steps, names in (1, ["a.json"]), (2, ["b.json", "plot.py"]):
        rig.set(training={"steps": steps})
        rig.task.code = replace(rig.task.code, digests=dict.fromkeys(names, "same"))
        report = await rig.trainer().succeeds()
    assert "changed: a.json, b.json." in warned(report, "RunChanged")


async def test_an_adapter_for_another_base_model_is_warned_of(rig):
    config = {"peft_type": "LORA", "r": 32, "lora_alpha": 32, "base_model_name_or_path": "org/Base"}
    (rig.folder / "adapter_config.json").write_text(json.dumps(config))
    rig.set(lora={"initFrom": str(rig.folder)})
    await rig.replica()
    assert "made for org/Base" in warned(await rig.trainer().succeeds(), "AdapterBaseDiffers")


async def test_other_weights_at_the_same_path_are_refused(rig, finished):
    (rig.model / "model.safetensors").write_text("Weights")
    rig.set(training={"steps": 3})
    assert "now holds other weights" in await rig.trainer().fails("InvalidResume")


@pytest.mark.parametrize("gone", ["checkpoints", "checkpoints/step-000002-attempt-1"])
async def test_without_its_checkpoint_a_finished_run_is_not_trained_over(rig, finished, gone):
    shutil.rmtree(rig.output / gone)
    before = contents(rig.output)
    assert "would replace its results" in await rig.trainer().fails("InvalidResume")
    assert contents(rig.output) == before


@pytest.mark.parametrize("folder", ["", "evaluation", "checkpoints", "attempts", "rollouts"])
@pytest.mark.parametrize("name", [".DS_Store", "._step-000001.json", "step-000001 copy.json"])
async def test_a_stray_file_is_ignored_and_stays(rig, finished, folder, name):
    (rig.output / folder).mkdir(exist_ok=True)
    (stray := rig.output / folder / name).write_bytes(b"\0\0\0\1Bud1")
    rig.set(training={"steps": 3})
    assert not (await rig.trainer().succeeds()).warnings
    assert stray.exists()


@pytest.mark.parametrize(
    "name", ["run.json", "code.tar", "status.json", "evaluation/step-000001.json"]
)
async def test_a_cut_file_is_named_and_the_run_goes_on(rig, finished, name):
    (rig.output / name).write_bytes(finished[rig.output / name][:-40][:600])
    rig.set(training={"steps": 3})
    assert name in str((await rig.trainer().succeeds()).warnings)
    assert json.loads((rig.output / "run.json").read_text())["model"] == str(rig.model)
