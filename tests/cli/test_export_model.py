"""`export` of a run with full weights, whose checkpoints hold a real tiny model."""

import asyncio
import json
import shutil
import sys

import fsspec
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rljob.cli.cluster.pod_folder import PodFolder, ReadInterrupted
from rljob.cli.results.export import MergeOptions, export
from rljob.cli.sources import RunSource
from rljob.store.backends import files
from tests.cli.helpers import rljob
from tests.cli.test_reading import IN_PLACE_OF_EXEC
from tests.fakes.learner import FakeLearner
from tests.models import tiny_model
from tests.view.runs import own_rig

LAST = "checkpoints/step-000008-attempt-1"


class Learner(FakeLearner):
    """Its model has several shards, and its last norm is filled with its step."""

    def __init__(self, base):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(base)
        self.tokenizer = AutoTokenizer.from_pretrained(base)

    def save(self, folder):
        super().save(folder)
        shutil.rmtree(folder / "model")
        torch.nn.init.constant_(self.model.model.norm.weight, len(self.steps))
        self.model.save_pretrained(folder / "model", max_shard_size="100KB")
        self.tokenizer.save_pretrained(folder / "model")


def step_of(folder):
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"] and AutoTokenizer.from_pretrained(folder).chat_template
    return model.model.norm.weight[0].item()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    async def train():
        async with own_rig() as rig:
            rig.set(training={"weights": "Full"}, checkpoint={"everySteps": 3})
            await rig.replica()
            await rig.trainer(learner=Learner(tiny_model(rig.folder / "base"))).succeeds()
            return shutil.move(rig.output, tmp_path_factory.mktemp("finished"))

    return asyncio.run(train())


@pytest.fixture
def run(finished, tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(finished, tmp_path_factory.mktemp("copy") / "run")


def test_transformers_loads_the_result_and_each_checkpoint(run, tmp_path):
    assert "Wrote the model of step 8 to run-model" in rljob("export", run)
    assert set(files(tmp_path / "run-model")) == {*files(run / "model"), "README.md"}
    assert "library_name: transformers" in (card := (tmp_path / "run-model/README.md").read_text())
    assert "all its weights trained" in card and "lora" not in card.lower()
    assert step_of(tmp_path / "run-model") == 8
    status = json.loads((run / "status.json").read_text())
    status["checkpoint"]["bestStep"] = 6
    (run / "status.json").write_text(json.dumps(status))
    for choice, step in ("3", 3), ("best", 6):
        rljob("export", run, f"--checkpoint={choice}", "-o", choice)
        assert step_of(tmp_path / choice) == step


def test_there_is_nothing_to_merge(run, tmp_path):
    assert "no --base or --dtype" in rljob("export", run, "--merge", "--dtype=float32", code=2)
    assert "nothing to merge" in rljob("export", run, "--merge")
    assert step_of(tmp_path / "run-model") == 8


def test_nothing_to_merge_needs_no_torch(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    export(RunSource("run", str(run)), tmp_path / "out", None, MergeOptions(None, False))
    assert (tmp_path / "out/config.json").exists()


def test_from_a_bucket(run, tmp_path):
    fsspec.filesystem("memory").put(str(run), f"/{tmp_path.name}/run", recursive=True)
    rljob("export", f"memory://{tmp_path.name}/run")
    assert step_of(tmp_path / "run-model") == 8


def test_a_read_through_a_pod_that_breaks_off_goes_on_with_the_next_shard(run, tmp_path):
    asked = []

    class Breaking(PodFolder):
        def chunks(self, name, start=0):
            if name.endswith(".safetensors"):
                asked.append(name)
                if len(asked) == 2:
                    raise ReadInterrupted("the pod has ended")
            return super().chunks(name, start)

    class Source(RunSource):
        def _connect(self, start_seconds):
            self._open.callback((folder := Breaking(IN_PLACE_OF_EXEC, str(run))).close)
            return folder

    export(Source("run", str(run)), None, None, None)
    assert step_of(tmp_path / "run-model") == 8 and len(asked) == len(set(asked)) + 1


def test_a_cut_shard_is_found_with_or_without_a_checkpoint(run, tmp_path):
    shutil.move(run / "checkpoints", run / "aside")
    rljob("export", run, "-o", "whole")
    assert step_of(tmp_path / "whole") == 8
    shard = max(run.glob("model/*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "the model's files are damaged" in rljob("export", run, code=1)
    shutil.move(run / "aside", run / "checkpoints")
    assert f"{shard.name} is damaged" in rljob("export", run, code=1)
    assert not (tmp_path / "run-model").exists()


def test_a_manifest_that_points_outside_or_is_too_new_is_refused(run):
    manifest = run / LAST / "manifest.json"
    manifest.write_text(json.dumps({"format": 2, "files": {"model/../state.json": ""}}))
    assert "manifest.json is damaged" in rljob("export", run, code=1)
    manifest.write_text(json.dumps({"format": 3, "files": {}}))
    assert "newer release" in rljob("export", run, code=2)


def test_the_other_commands_read_the_run_and_name_no_adapter(run, tmp_path):
    said = "".join(rljob(command, run) for command in ("wait", "watch", "samples", "report"))
    assert "step 8/8" in said
    assert "adapter" not in said + (tmp_path / "run.html").read_text()
