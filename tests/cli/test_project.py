"""What `init` writes, and what of a folder `submit` ships."""

import io
import os
import random
import runpy
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from rljob.api.errors import JobError
from rljob.api.manifest import ARCHIVE, load
from rljob.cli.archive import pack
from rljob.core.workspace import Workspace
from rljob.learner.weights.stored import WEIGHTS, read_start
from rljob.store.layout import ADAPTER_FILES
from rljob.task.code.archive import prepare
from tests.cli.helpers import NO_CLUSTER, rljob
from tests.models import tiny_model
from tests.rig import lines


@pytest.fixture
def project(tmp_path):
    rljob("init", tmp_path / "digits")
    return tmp_path / "digits"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def edit(project, old, new):
    text = (project / "job.yaml").read_text()
    assert old in text
    (project / "job.yaml").write_text(text.replace(old, new))


def packed(project):
    return pack(load(project / "job.yaml").spec, project / "job.yaml")


def change(project, **fields):
    job = yaml.safe_load((project / "job.yaml").read_text())
    job["spec"] = {key: value for key, value in (job["spec"] | fields).items() if value}
    (project / "job.yaml").write_text(yaml.safe_dump(job))


def write_adapter(folder, weights="weights"):
    config = '{"peft_type": "LORA", "r": 32, "lora_alpha": 32}'
    write(folder, dict(zip(ADAPTER_FILES, (config, weights), strict=True)))


def names(archive):
    with tarfile.open(fileobj=io.BytesIO(archive.data)) as tar:
        return set(tar.getnames())


def test_the_reward_that_init_writes_scores_its_data(project):
    rows = lines(project / "train.jsonl")
    assert not [row for row in lines(project / "test.jsonl") if row in rows]
    correct = runpy.run_path(project / "rewards.py")["correct"]
    answer = rows[0]["answer"]
    assert rows[0]["prompt"].endswith(f"{answer}. Last:")
    assert correct(completions=[f" {answer}", "x"], answer=[answer] * 2, prompts=["", ""]) == [1, 0]


@pytest.mark.parametrize(
    ("folder", "name"),
    [("My Task_2", "my-task-2"), ("2024", "my-job"), ("no", "no"), ("a" * 41 + "-bc", "a" * 41)],
)
def test_the_job_is_named_for_its_folder(tmp_path, folder, name):
    rljob("init", tmp_path / folder)
    assert load(tmp_path / folder / "job.yaml").metadata.name == name


def test_init_overwrites_nothing(tmp_path):
    write(tmp_path, {"rewards.py": "mine"})
    assert "already has rewards.py" in rljob("init", tmp_path, code=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert "cannot write" in rljob("init", tmp_path / "rewards.py/below", code=2)


def test_packages_reach_the_trainer_and_clutter_and_secrets_do_not(project, tmp_path):
    shipped = {"task/__init__.py": "", "task/deep/secrets.py": "x = 1", "tokens.json": "[]"}
    shipped["task/wandb/__init__.py"] = ""
    clutter = [".git/HEAD", ".env", "task/__pycache__/a.pyc", "env/pyvenv.cfg", "env/lib/a.py"]
    clutter += ["runs/one/run.json", "out/adapter_config.json", "train.log"]
    clutter += ["merged/config.json", "merged/model.safetensors"]
    secrets = {"prod.env": "", "hf_token.txt": "", "task/tls.key": "", "db.yaml": "kind: Secret"}
    secrets |= {"notes.txt": "key: hf_" + "a" * 34, "list.json": '{"items": [{"kind": "Secret"}]}'}
    secrets["setup.sh"] = "export WANDB_API_KEY=" + "0" * 40
    ours = {"other.yaml": "kind: RLJob", "r.html": '<meta name="generator" content="rljob">'}
    write(project, shipped | secrets | ours | dict.fromkeys(clutter, ""))
    write(tmp_path, {"common/util.py": "y = 2"})
    (project / "common").symlink_to(tmp_path / "common")
    (project / "task/circle").symlink_to(project)
    (project / "dangling").symlink_to("nowhere")
    (project / "task/deep/secrets.py").chmod(0o700)

    archive = packed(project)
    expected = {*shipped, "common/util.py", "rewards.py", "train.jsonl", "test.jsonl"}
    assert names(archive) == expected
    assert set(archive.selection.secrets) == set(secrets)
    assert set(archive.selection.left_out) == {*ours, "env/", "runs/one/", "out/", "merged/"}

    (mount := tmp_path / "mount").mkdir()
    (mount / ARCHIVE).write_bytes(archive.data)
    workspace = Workspace(tmp_path / "code", tmp_path / "packages")
    prepare(load(project / "job.yaml").spec, mount, None, workspace)
    for name in expected:
        assert (workspace.code / name).read_bytes() == (project / name).read_bytes()
    assert os.access(workspace.code / "task/deep/secrets.py", os.X_OK)


def test_the_digest_follows_the_files_alone(project):
    before = packed(project)
    os.utime(project / "rewards.py", (0, 0))
    edit(project, "steps: 12", "steps: 13")
    assert packed(project).data == before.data
    write(project, {"rewards.py": "def correct(): ..."})
    assert packed(project).digest != before.digest


def test_the_ignore_file_leaves_out_and_takes_in(project):
    write(project, {".rljobignore": "notes/\n!.style\n!ca.pem", "notes/a": "", ".style": ""})
    write(project, {"ca.pem": ""})
    assert names(packed(project)) == {".style", "ca.pem", "rewards.py", "train.jsonl", "test.jsonl"}


@pytest.mark.parametrize(
    ("rules", "shipped"),
    [
        ("!sft/adapter_config.json", {"sft/adapter_config.json"}),
        ("!sft/*.json", {"sft/adapter_config.json"}),
        ("!sft/**/*.txt\n!sft/**/*_config.json", {"sft/adapter_config.json", "sft/more/a.txt"}),
        ("!sft/more/", {"sft/more/a.txt"}),
        ("!.hidden/a.txt", {".hidden/a.txt"}),
        ("!.hidden/a.txt\n.hidden/a.txt", set()),
        ("!*.json\n!**/a.txt", set()),
    ],
)
def test_a_rule_takes_only_what_it_names_from_a_folder_that_is_left_out(project, rules, shipped):
    files = ["adapter_config.json", "adapter_model.safetensors", "token.json", "more/a.txt"]
    write(project, dict.fromkeys([*(f"sft/{f}" for f in files), ".hidden/a.txt", ".hidden/b"], ""))
    write(project, {".rljobignore": rules})
    assert names(packed(project)) - {"rewards.py", "train.jsonl", "test.jsonl"} == shipped


def test_a_dataset_in_a_folder_that_is_left_out_is_shipped_alone(project):
    write(project, dict.fromkeys(["out/run.json", "out/rows.jsonl", "out/big.bin"], ""))
    edit(project, "source: train.jsonl", "source: out/rows.jsonl")
    assert names(packed(project)) == {"out/rows.jsonl", "rewards.py", "train.jsonl", "test.jsonl"}


def test_an_allow_list_reaches_into_folders_as_in_git(project):
    write(project, {"lib/a.py": "", "lib/b.txt": "", ".rljobignore": "*\n!*/\n!*.py"})
    assert names(packed(project)) == {"lib/a.py", "rewards.py", "train.jsonl", "test.jsonl"}


def test_an_allow_list_lets_no_secret_through(project):
    write(project, dict.fromkeys(["lib/a.py", "lib/.env", "lib/id_rsa", "notes.md"], ""))
    write(project, {".rljobignore": "/*\n!/lib/\n!/*.py"})
    assert names(packed(project)) == {"lib/a.py", "rewards.py", "train.jsonl", "test.jsonl"}


def test_what_git_ignores_stays_unless_it_is_data_or_taken_in(project):
    write(project, dict.fromkeys(["keys.json", "words.txt", "rows/train.csv", "old.jsonl"], ""))
    write(project, {".gitignore": "*.json*\n*.txt\nrows/", ".rljobignore": "!*.txt"})
    edit(project, "source: train.jsonl", "source: rows")
    assert names(packed(project)) == {"words.txt", "rows/train.csv", "rewards.py", "test.jsonl"}


def test_the_files_of_a_mix_a_warm_start_and_an_algorithm_are_shipped(project):
    files = {"a.csv": "", "b.csv": "", "demos.csv": "", "loss.py": "", "lib/advantage.py": ""}
    write(project, files | {".gitignore": "*.csv"})
    own = {"loss": {"function": "loss:f"}, "advantage": {"function": "lib.advantage:f"}}
    change(
        project,
        dataset={"mix": [{"name": name, "source": f"{name}.csv"} for name in "ab"]},
        warmStart={"dataset": {"source": "demos.csv"}, "steps": 1},
        training={"steps": 1, **own},
    )
    assert names(packed(project)) >= {*files}
    for name in ("loss.py", "lib/advantage.py"):
        write(project, {".rljobignore": name})
        with pytest.raises(JobError, match=f"the job needs {name}"):
            packed(project)


@pytest.mark.parametrize("path", ["./sft", "./runs/one/adapter/", "./.hidden/sft", "./"])
def test_an_adapter_reaches_the_trainer_from_wherever_it_lies(project, tmp_path, path):
    write_adapter(project / path)
    write(project / path, {"optimizer.safetensors": ""})
    write(project, {"runs/one/run.json": "", ".gitignore": "*.safetensors\nruns/\n*.json"})
    before = names(packed(project))
    change(project, lora={"initFrom": path})
    archive = packed(project)
    assert names(archive) - before == {os.path.normpath(f"{path}/{one}") for one in ADAPTER_FILES}

    (mount := tmp_path / "mount").mkdir()
    (mount / ARCHIVE).write_bytes(archive.data)
    spec, workspace = load(project / "job.yaml").spec, Workspace(tmp_path / "c", tmp_path / "p")
    prepare(spec, mount, None, workspace)
    assert read_start(spec.lora.within(workspace.code), None).files[WEIGHTS] == b"weights"


def test_an_adapter_is_shipped_if_and_only_if_the_job_needs_it_from_here(project):
    elsewhere = {"dataset": {"source": "org/rows"}, "rewards": [{"name": "r", "builtin": "exact"}]}
    change(project, **elsewhere, evaluation=None, lora={"initFrom": "./sft"})
    with pytest.raises(JobError, match=r"lora\.initFrom: there is no file sft/adapter_config"):
        packed(project)
    change(project, code={"configMap": "mine"})
    assert packed(project) is None
    write_adapter(project / "sft")
    assert names(packed(project)) >= {f"sft/{name}" for name in ADAPTER_FILES}
    change(project, checkpoint={"resumeFrom": "pvc://earlier/run"})
    assert packed(project) is None


def test_an_adapter_that_is_too_big_is_told_where_to_go(project):
    write_adapter(project / "sft", random.Random(0).randbytes(1_100_000).hex())
    change(project, lora={"initFrom": "./sft"})
    with pytest.raises(JobError, match=f"`kubectl rljob upload {project}/sft pvc://.* --create`"):
        packed(project)


def test_a_job_that_uses_nothing_of_its_folder_ships_nothing(project):
    for name in ("train", "test"):
        edit(project, f"{name}.jsonl", f"org/{name}")
    assert "rewards.py" in names(packed(project))
    edit(project, 'function: "rewards:correct"', "builtin: exact")
    assert packed(project) is None


@pytest.mark.parametrize(
    ("files", "source", "said"),
    [
        ({}, "absent.csv", "no file absent.csv"),
        ({"../rows.csv": ""}, "../rows.csv", "outside the manifest's folder"),
        ({".rljobignore": "*.py"}, "train.jsonl", "`!rewards.py` in .rljobignore"),
        ({"rewards.py": f"KEY = 'AKIA{'A' * 16}'"}, "train.jsonl", "rewards.py.*holds a secret"),
        (
            {"data/big.txt": random.Random(0).randbytes(1_100_000).hex()},
            "train.jsonl",
            r"largest files are data/big.txt \(2.1 MiB\), train.jsonl.*code.url",
        ),
    ],
)
def test_a_job_that_would_lack_a_file_is_refused(project, files, source, said):
    write(project, files)
    edit(project, "source: train.jsonl", f"source: {source}")
    with pytest.raises(JobError, match=said):
        packed(project)


def test_with_the_light_install_validate_checks_the_manifest_and_says_what_it_skips(project):
    program = """
import sys
sys.modules.update(dict.fromkeys(["torch", "numpy", "fsspec", "huggingface_hub", "httpx"]))
import rljob.cli
rljob.cli.main()
"""
    command = [sys.executable, "-c", program, "validate", project / "job.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "skipped: the model, the data and the code" in done.stdout
    edit(project, "steps: 12", "stepz: 12")
    assert subprocess.run(command, capture_output=True).returncode == 2


def test_the_cluster_commands_need_none_of_the_trainers_libraries(tmp_path):
    program = """
import importlib, sys
sys.modules.update(dict.fromkeys(["torch", "numpy", "fsspec", "huggingface_hub", "aiohttp"]))
for group, names in {
    "train": "init submit upload evaluate resume",
    "look": "watch samples logs wait report",
    "runs": "listing compare fetch prune",
    "results": "export",
}.items():
    for name in names.split():
        importlib.import_module(f"rljob.cli.{group}.{name}")
importlib.import_module("rljob.view.report")
importlib.import_module("rljob.cli").main()
"""
    run = Path(__file__).parents[1] / "compatibility/released/finished"
    command = [sys.executable, "-c", program, "export", run, "--merge", "-o", tmp_path / "merged"]
    done = subprocess.run(command, env=os.environ | NO_CLUSTER, capture_output=True, text=True)
    said = "error: --merge needs torch. Install rljob with its `trainer` extra\n"
    assert (done.returncode, done.stderr) == (1, said)


@pytest.mark.slow
def test_validate_accepts_the_project_and_warns_of_a_tracker_with_no_address(project, tmp_path):
    edit(project, "HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model(tmp_path / "model")))
    edit(project, "saveRollouts: true", "trackers: {mlflow: {}}")
    said = rljob("validate", project / "job.yaml")
    assert "scores 1 (correct 1)" in said and "mlflow needs trackingURI" in said
