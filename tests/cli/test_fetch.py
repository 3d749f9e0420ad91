"""`fetch`, and `prune` on folders."""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from typer.testing import CliRunner

from rljob.cli import app
from rljob.cli.cluster.pod_folder import PodFolder, ReadInterrupted
from rljob.cli.runs.fetch import fetch
from rljob.cli.sources import RunSource
from rljob.store import layout, mirror
from rljob.store.lock import lock_folder
from rljob.store.reader import FolderReader, StoredFile
from tests.cli.folders import RELEASED, contents, stored_run
from tests.cli.helpers import rljob

CHECKPOINT = "checkpoints/step-000006-attempt-1"


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return stored_run(Path("runs/one"))


def files(folder):
    """But for the status, which is written anew, and hidden files."""
    return {k: v for k, v in contents(folder).items() if k != "status.json" and k[0] != "."}


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}


class Through(RunSource):
    """A run that is read with a reader of the test's."""

    def __init__(self, run, reader):
        super().__init__("one", str(run))
        self._reader = reader

    def _connect(self, start_seconds):
        return self._reader


def test_a_copy_leaves_out_what_is_bulky_and_serves_the_other_commands(run):
    said = rljob("fetch", run, "-o", "copy")
    assert "Add --with checkpoints" in said and "Add --with rollouts" in said
    small = {k: v for k, v in files(run).items() if not k.startswith(("checkpoints", "rollouts"))}
    assert files(Path("copy")) == small
    for command in ("wait", "watch", "samples", "report", "compare", "list"):
        assert rljob(command, "copy")
    said = rljob("fetch", run, "-o", "copy", "--with", "checkpoints")
    assert "Copied 9 files" in said and "checkpoints" not in said
    assert "Left out" not in rljob("fetch", run, "-o", "copy", "--all")
    assert files(Path("copy")) == files(run)
    assert rljob("fetch", run, "-o", "copy") == "copy is up to date\n"


def test_a_run_that_trains_is_copied_again_as_far_as_it_has_changed():
    run = stored_run(Path("live"), "stopped", status={"phase": "Running"})
    with lock_folder(run):
        rljob("fetch", run)
        assert "a copy of an unfinished run" in RunSource("live", "runs/live").status().message
        assert "stopped at step 3" in rljob("wait", "runs/live", code=1)
        assert "Fetched" in rljob("list", "runs/live")
        for name in ("metrics.jsonl", "status.json", "evaluation/step-000006.json"):
            shutil.copy(RELEASED / "finished" / name, run / name)
        assert "Copied 2 files" in rljob("fetch", run)
    assert rljob("wait", "runs/live") == "live succeeded\n"


def test_nothing_but_an_earlier_copy_of_the_run_is_overwritten(run):
    other = stored_run(Path("other"), "stopped")
    rljob("fetch", other, "-o", "copy")
    rljob("fetch", run, "-o", "edited")
    Path("edited/metrics.jsonl").write_text("mine")
    os.utime(run / "metrics.jsonl", (0, 0))
    rljob("fetch", run, "-o", "linked")
    Path("linked/rollouts").symlink_to(other.absolute() / "rollouts")
    before = contents(Path())
    for output, said in [
        (other, "not a copy of this run"),
        (run, "not a copy of this run"),
        (".", "not a copy of this run"),
        ("copy", "a copy of another run"),
        ("edited", "metrics.jsonl is not as `fetch` left it"),
        ("linked", "is not as `fetch` left it"),
        ("other/spec.json", "cannot write"),
    ]:
        assert said in rljob("fetch", run, "-o", output, "--all", code=2)
    assert contents(Path()) == before

    shutil.rmtree(other)
    os.utime(stored_run(other) / "attempts/1", (0, 0))
    assert "a copy of another run" in rljob("fetch", other, "-o", "copy", code=2)


def test_hostile_names_and_links_stay_out(run, tmp_path, capsys):
    names = ["../out", f"{tmp_path}/out", "logs/../../out", "logs//a", "logs/\x1b[2J", "a\\b"]
    names += ["logs/" + "a" * 300, "SPEC.json", "evaluation", "logs/\udcff", ".git/config"]

    class Hostile(FolderReader):
        def files(self, below):
            return super().files(below) | dict.fromkeys([*names, mirror.JOURNAL], StoredFile(1, ""))

        def chunks(self, name, start=0):
            return iter([b"x"]) if name in names else super().chunks(name, start)

    expected = files(run)
    Path("secret").write_text("not the run's")
    (run / "groups").symlink_to(tmp_path)
    (run / "recipe.jsonl").symlink_to(tmp_path / "secret")
    fetch(Through(run, Hostile(str(run))), Path("copy"), [], everything=True)
    assert files(Path("copy")) == expected and names_in(".") == {"copy", "runs", "secret"}
    said = capsys.readouterr().out
    assert f"Left out {len(names)} with names that are not safe" in said and "\x1b" not in said


def test_a_copy_outlasts_a_broken_connection_and_a_pruned_checkpoint(run):
    read = []

    class Unsteady(PodFolder):
        def chunks(self, name, start=0):
            read.append(name)
            if name == "metrics.jsonl" and read.count(name) == 1:
                yield b"half"
                raise ReadInterrupted("the pod has ended")
            if name == f"{CHECKPOINT}/random.safetensors":
                raise FileNotFoundError
            yield from super().chunks(name, start)

    in_place_of_exec = ("sh", "-c", 'shift; exec "$0" "$@"', sys.executable)
    with contextlib.closing(Unsteady(in_place_of_exec, str(run))) as reader:
        fetch(Through(run, reader), Path("copy"), [], everything=True)
    missing = files(run).items() - files(Path("copy")).items()
    assert set(dict(missing)) == {
        f"{CHECKPOINT}/{n}" for n in ("random.safetensors", "manifest.json")
    }
    assert read.count("code.tar") == 1


def test_a_run_is_copied_from_an_object_store(run, tmp_path):
    url = f"memory://{tmp_path.name}/one"
    fsspec.filesystem("memory").pipe({f"{url}/{k}": v for k, v in contents(run).items()})
    rljob("fetch", url, "-o", "copy", "--all")
    assert files(Path("copy")) == files(run)
    assert "up to date" in rljob("fetch", url, "-o", "copy")


def test_every_name_at_the_top_of_a_runs_folder_is_known():
    """Or else `fetch` would leave it out, and `prune` would leave it behind."""
    names = {v for k, v in vars(layout).items() if k.isupper() and isinstance(v, str)}
    inner = {*layout.ADAPTER_FILES, layout.MODEL_CONFIG, layout.MODEL_INDEX, layout.MANIFEST}
    inner |= {layout.STATE, layout.OPTIMIZER, layout.RANDOM, layout.TRAINING_STATE}
    assert {name for name in names - inner if "/" not in name} <= mirror.ENTRIES


def test_prune_removes_nothing_unless_runs_are_chosen_and_it_is_confirmed(run, monkeypatch):
    before = contents(Path())
    for arguments in ([], ["--in=runs"], ["--in=runs", "--older-than=7"]):
        assert CliRunner().invoke(app, ["prune", "--yes", *arguments]).exit_code == 2
    assert "runs/one  Succeeded" in rljob("prune", run, "--dry-run", "--yes")
    assert "no terminal to ask on. Add --yes" in rljob("prune", run, code=1)
    assert "not the folder of a run" in rljob("prune", run, "./runs", "--yes", code=2)
    terminal = SimpleNamespace(stdin=SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr("rljob.cli.runs.prune.sys", terminal)
    assert CliRunner().invoke(app, ["prune", str(run)], input="\n").exit_code == 1
    assert contents(Path()) == before
    assert "Removed runs/one" in CliRunner().invoke(app, ["prune", str(run)], input="y\n").output
    assert not run.exists()


def test_prune_takes_the_folders_that_pass_every_filter(run):
    phases = {"old": "Succeeded", "old-failed": "Failed", "old-stopped": "Suspended"}
    for name, phase in phases.items():
        for path in stored_run(Path("runs", name), status={"phase": phase}).iterdir():
            os.utime(path, (0, 0))

    def left(*filters):
        rljob("prune", "--in=runs", "--yes", *filters)
        return names_in("runs")

    assert left("--older-than=7d", "--phase=succeeded") == {"one", "old-failed", "old-stopped"}
    assert left("--older-than=7d") == {"one", "old-stopped"}
    assert left("--phase=Suspended") == {"one"}


def test_prune_spares_what_is_in_use_or_not_a_runs(run):
    origin = {"checkpoint": {"resumeFrom": str(run.absolute())}}
    heir = stored_run(Path("runs/heir"), "stopped", spec=origin)
    mounted = stored_run(Path("runs/mounted"), status={"phase": "Running"})
    (mounted / ".lock").unlink()
    Path("tool").mkdir()
    for name in ("run.json", "status.json", ".lock"):
        Path("tool", name).write_text(json.dumps({"model": "x"}))
    Path("tool/main.py").touch()
    with lock_folder(heir):
        before = contents(Path())
        said = rljob("prune", run, heir, mounted, "--dry-run")
        assert "3 of the 3 chosen" in rljob("prune", run, heir, mounted, "--yes", code=1)
        assert "not the folder of a run" in rljob("prune", "./tool", "--yes", code=2)
    assert "heir starts from it" in said and "is using it" in said and "may be writing" in said
    assert contents(Path()) == before

    (heir / "notes.md").write_text("mine")
    (heir / "logs").symlink_to(Path("tool").absolute())
    assert "Its folder stays, with notes.md" in rljob("prune", heir, "--yes")
    assert names_in(heir) == {"notes.md"} and Path("tool/main.py").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["prune", "--yes", "--in=..", "--phase=Succeeded", "--sweep="],
        ["prune", "--yes", "--in=", "--phase=Succeeded"],
        ["prune", "--yes", "--namespace=", "."],
        ["prune", "--yes", ""],
        ["compare", ".", ""],
        ["fetch", ""],
        ["list", ""],
    ],
)
def test_an_empty_choice_is_refused(run, monkeypatch, arguments):
    monkeypatch.chdir(run)
    before = contents(Path())
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2 and "is empty" in result.output
    assert contents(Path()) == before


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def test_prune_spares_other_files_in_a_runs_own_folders():
    run = stored_run(Path("done"))
    before = contents(run)
    write(run, "model/config.json", "model/model.safetensors", "evaluation/notes.md")
    write(run, "adapter/README.md", "logs/mine.log", f"{CHECKPOINT}/adapter/model.gguf")
    write(run, "checkpoints/best/state.json")
    for nested in ("evaluation/other", "groups"):
        stored_run(run / nested)
    mine = {name: data for name, data in contents(run).items() if name not in before}
    assert "Its folder stays, with adapter/README.md, " in rljob("prune", run, "--yes")
    assert contents(run) == mine


def test_prune_removes_all_that_a_run_with_full_weights_writes():
    run = stored_run(Path("full"), spec={"training": {"weights": "Full"}})
    for adapter in list(run.rglob("adapter")):
        shutil.rmtree(adapter)
    model = ["model/tokenizer.json", "model/more/chat.jinja", f"model/{layout.shard_file(1, 2)}"]
    write(run, *model, layout.groups_file(1), layout.evaluated_samples_file(6, "test"))
    write(run, *map(layout.log_file, ("trainer", "inference-0-vllm", "inference-0-sidecar")))
    write(run, "tensorboard/events.out.tfevents.1.2", "wandb/offline-run-1_2-a/run-a.wandb")
    write(run, ".drafts/model/half", "evaluation/.DS_Store")
    write(run / CHECKPOINT, *model, f"training/{layout.shard_file(1, 1)}")
    manifest = {"format": 2, "files": dict.fromkeys(model, "")}
    (run / CHECKPOINT / "manifest.json").write_text(json.dumps(manifest))
    assert "stays" not in rljob("prune", run, "--yes") and not run.exists()
