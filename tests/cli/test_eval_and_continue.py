"""What `eval` and `continue` start from a folder. `tests/runs/test_eval.py` lets it run."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rljob.api.spec import Spec
from rljob.cli import app
from rljob.cli.archive import select_recorded
from rljob.cli.train.evaluation_spec import derive, held_out, without_idle_teacher
from rljob.cli.train.launch import DefaultName, NewRun
from rljob.core.bundle import datasets, write_tar
from rljob.core.errors import JobError
from rljob.local.job import LocalJob
from rljob.store.lock import lock_folder
from tests.api.samples import AGENT, SPEC, TEACHER, WARM_START, merged
from tests.cli.helpers import NO_CLUSTER, rljob

RELEASED = Path(__file__).parents[1] / "compatibility/released"


class Started(Exception):
    def __init__(self, job):
        self.job, self.files = job, {path.name for path in job.code.iterdir()}


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    for name in ("finished", "stopped"):
        shutil.copytree(RELEASED / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start(monkeypatch):
    """Runs a command up to where its processes would start."""

    def stop(job, drive):
        raise Started(job)

    def call(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), env=NO_CLUSTER)
        assert isinstance(result.exception, Started), result.output
        result.exception.said = result.output
        return result.exception

    monkeypatch.setattr(LocalJob, "run", stop)
    return call


def edit_spec(run, **changes):
    path = Path(run, "spec.json")
    path.write_text(json.dumps(merged(json.loads(path.read_text()), changes)))


def test_eval_runs_a_released_checkpoint_beside_its_run_with_its_own_code(start, tmp_path):
    Path("2 more.jsonl").touch()
    Path("finished-eval").mkdir()
    started = start("eval", "finished", "--checkpoint=best", "--dataset=2 more.jsonl")
    spec = started.job.spec
    assert started.job.output == tmp_path / "finished-eval-2" and "game.py" in started.files
    assert (spec.checkpoint.resume_from, spec.checkpoint.resume_step) == (
        str(tmp_path / "finished"),
        6,
    )
    assert spec.standalone and spec.environment.args == {"bonus": 0.25}
    ((dataset,), (one,)) = datasets(spec), spec.held_out
    assert (one.name, dataset.source, dataset.format) == (
        "set-2-more",
        str(tmp_path / "2 more.jsonl"),
        "Raw",
    )

    base = start("eval", "finished", "--checkpoint=base", "-o", "base").job.spec
    commit = json.loads(Path("finished/run.json").read_text())["commit"]
    assert commit and (base.model.revision, base.checkpoint.resume_from) == (commit, None)


def test_another_model_gets_no_revision_of_the_runs(start):
    edit_spec("finished", model={"revision": "v1"})
    command = ("eval", "finished", "--checkpoint=base", "--set=model.name=org/other")
    assert start(*command).job.spec.model.revision == "main"
    assert start(*command, "--set=model.revision=v1").job.spec.model.revision == "v1"


@pytest.mark.parametrize("phase", ["Running", "Suspended"])
def test_the_folder_of_a_clusters_job_is_not_trained_in_place(start, phase):
    Path("stopped/.lock").unlink(missing_ok=True)
    status = Path("stopped/status.json")
    status.write_text(json.dumps(json.loads(status.read_text()) | {"phase": phase}))
    assert "writing to it. Continue in a new folder, with -o" in rljob(
        "continue", "stopped", code=2
    )
    assert start("continue", "stopped", "-o", "new").job.output.name == "new"


def test_a_copy_with_stale_checkpoints_must_fetch_them_again(start):
    (newest,) = Path("finished/checkpoints").iterdir()
    early = newest.rename(newest.with_name("step-000003-attempt-1"))
    rljob("fetch", "finished", "-o", "copy", "--with=checkpoints")
    early.rename(newest)
    rljob("fetch", "finished", "-o", "copy")
    for command in (["continue", "--steps=9"], ["eval"], ["eval", "--checkpoint=best"]):
        assert "`fetch --with checkpoints`" in rljob(*command, "copy", code=2)
    assert start("eval", "copy", "--checkpoint=3").job.spec.checkpoint.resume_step == 3
    rljob("fetch", "finished", "-o", "copy", "--with=checkpoints")
    assert "from step 6" in start("continue", "copy", "--steps=9").said


def test_two_commands_at_once_get_a_folder_each(tmp_path):
    wish = (tmp_path / "run-eval", DefaultName("run", "eval"))
    with NewRun().reserved(*wish) as first, NewRun().reserved(*wish) as second:
        assert (first.name, second.name) == ("run-eval", "run-eval-2")


def test_a_runs_copy_of_its_files_is_shipped_without_secrets_that_nobody_has_let_through(tmp_path):
    spec = Spec.model_validate(
        merged(
            SPEC,
            {"rewards": [{"name": "a", "function": "own:a"}], "dataset": {"source": "token.jsonl"}},
        )
    )
    copy, project = tmp_path / "copy", tmp_path / "project"
    for folder in (copy, project):
        folder.mkdir()
    for name in ("own.py", "token.jsonl", "prod.env", "ca.pem"):
        (copy / name).touch()
    found = select_recorded(spec, copy, None, {"ca.pem": copy / "ca.pem"})
    assert (found.files.keys(), found.secrets) == (
        {"own.py", "token.jsonl", "ca.pem"},
        ["prod.env"],
    )

    (copy / "own.py").write_text("hf_" + "a" * 34)
    (project / "own.py").touch()
    with pytest.raises(JobError, match=r"needs own\.py, but it looks like it holds a secret"):
        select_recorded(spec, copy, project, {})
    (project / ".rljobignore").write_text("!own.py")
    assert select_recorded(spec, copy, project, {}).files["own.py"] == copy / "own.py"


def test_continue_trains_a_folder_in_place_unless_it_branches_off(start, tmp_path):
    stored = Spec.model_validate_json(Path("stopped/spec.json").read_bytes())
    same = start("continue", "stopped").job
    assert (same.output, same.spec) == (tmp_path / "stopped", stored)
    for steps, total in ("8", 8), ("+8", 14):
        assert start("continue", "finished", "--steps", steps).job.spec.training.steps == total
    branch = start("continue", "finished", "--steps=8", "--checkpoint=6").job
    assert (branch.output.name, branch.spec.checkpoint.resume_step) == ("finished-to-8", 6)

    edit_spec("finished", training={"schedule": "Cosine"})
    assert "now ends at step 8, not 6" in start("continue", "finished", "--steps=8").said


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("continue finished", "to step 6 would do nothing"),
        ("continue finished --steps=+0", "would do nothing"),
        ("continue finished --steps=-1", "--steps takes the total"),
        ("continue finished --steps=9 --checkpoint=base", "takes newest, best or a step"),
        ("continue finished --steps=9 -o stopped", "stopped exists"),
        ("continue finished --steps=9 --files=absent", "there is no folder absent"),
        ("eval finished --checkpoint=3", "no checkpoint of step 3, but of 6"),
        ("eval finished --checkpoint=0", "use --checkpoint base"),
        ("eval finished --checkpoint=last", "takes newest, best, base or a step"),
        ("eval finished --dataset=absent.jsonl", "there is no file absent.jsonl"),
        ("eval finished --split=test", "test.jsonl is one file"),
        ("eval finished --set=training.steps=1", "needs training.steps: 0"),
        ("eval finished --set=evaluation=null", "training.steps must be at least 1"),
        ("eval finished --name=stopped", "stopped exists"),
        ("eval absent.yaml", "No such file"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(start, command, words):
    assert words in rljob(*command.split(), code=2)
    assert sorted(path.name for path in Path().iterdir()) == ["finished", "stopped"]


def test_a_run_that_trains_now_is_evaluated_but_not_continued(start):
    with lock_folder(Path("stopped")):
        assert "is training now" in rljob("continue", "stopped", code=2)
        assert start("eval", "stopped").job.spec.checkpoint.resume_step is None


@pytest.mark.parametrize("command", [["eval"], ["continue", "--steps=9"]])
def test_what_the_stored_spec_hides_must_be_given_again(start, command):
    edit_spec(
        "finished",
        env=[{"name": "KEY", "value": "***"}],
        environment={"args": {"url": "https://***@host/a"}},
        rollout={"stop": ["***"]},
        podTemplate={"spec": {"imagePullSecrets": "***"}},
    )
    said = rljob(*command, "finished", code=2)
    assert "again: --set 'environment.args.url=...' --set 'env[KEY].value=...' (" in said
    again = ["--set=env[KEY].value=a", "--set=environment.args.url=https://me@host/a"]
    spec = start(*command, "finished", *again).job.spec
    assert (spec.env[0].value, spec.rollout.stop) == ("a", ["***"])


def test_a_file_that_the_run_could_not_keep_comes_from_its_project(start, tmp_path):
    Path("finished/code.tar").write_bytes(write_tar([("game.py", b"", False)]))
    assert "has no copy of test.jsonl" in rljob("eval", "finished", code=2)
    (project := tmp_path / "project").mkdir()
    (project / "test.jsonl").touch()
    assert start("eval", "finished", "--files=project").files == {"game.py", "test.jsonl"}


def test_a_new_run_records_its_project_and_a_later_command_leaves_that(tmp_path, monkeypatch):
    async def nothing(runner):
        (tmp_path / "new/run.json").touch()

    spec = Spec.model_validate_json(Path("finished/spec.json").read_bytes())
    monkeypatch.setattr("rljob.local.runner.LocalReplica", lambda *_, **__: None)
    for project in (tmp_path / "stopped", tmp_path):
        LocalJob(spec, tmp_path, tmp_path / "new", project).run(nothing)
    shutil.copy("new/.project", "finished")
    Path("finished/code.tar").write_bytes(write_tar([]))
    assert "has no copy of test.jsonl" in rljob("eval", "finished", code=2)
    Path("stopped/test.jsonl").touch()
    assert "has no copy of train.jsonl" in rljob("continue", "finished", "--steps=9", code=2)


def evaluation_of(source=None, **changes):
    spec = Spec.model_validate(merged(SPEC, changes))
    derived = without_idle_teacher(derive(spec, held_out(spec, source, None), verify=False))
    return Spec.model_validate(derived.to_dict())


def test_each_held_out_set_keeps_its_rows_though_the_training_set_is_not_read():
    sets = [{"name": "same", "split": "test"}, {"name": "other", "source": "org/other"}]
    job = {"dataset": {"config": "main", "revision": "v1"}, "evaluation": {"datasets": sets}}
    _, *wanted = datasets(Spec.model_validate(merged(SPEC, job)))
    assert datasets(evaluation_of(**job, warmStart=WARM_START)) == wanted


def test_an_evaluation_keeps_what_plays_and_scores_and_no_gpu_that_it_would_not_use():
    spec = evaluation_of("a.jsonl", agent=AGENT, teacher=TEACHER, training={"weights": "Full"})
    assert spec.agent.sandbox and not spec.teacher and not spec.training.full_weights
    assert evaluation_of("a.jsonl", teacher=TEACHER, rewards=None).teacher
    for mode, kept in ("DRA", True), ("TimeSlicing", False):
        spec = evaluation_of("a.jsonl", sharedGPU={"mode": mode}, inference={"replicas": 2})
        assert (bool(spec.shared_gpu), spec.inference.replicas, spec.trainer.gpus) == (kept, 1, 0)


def test_a_default_name_fits_a_job():
    name = DefaultName("2_" + "Long-" * 20, "eval").for_a_job()
    first = name.free([])
    assert (first, name.free([first])) == ("long-" * 7 + "lo-eval", "long-" * 7 + "eval-2")
