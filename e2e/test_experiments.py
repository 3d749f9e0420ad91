"""From a sweep to an exported adapter and an empty namespace, with only `kubectl rljob`."""

import json

import pytest
import yaml

from e2e import jobs
from e2e.kube import wait_for


@pytest.mark.soak
@pytest.mark.timeout(2400)
def test_a_sweep_is_compared_explained_evaluated_continued_and_pruned(namespace, plugin, tmp_path):
    plugin("init", "project")
    path = tmp_path / "project/job.yaml"
    job, demo = yaml.safe_load(path.read_text()), jobs.quickstart(namespace, "cpu")["spec"]
    job["spec"] |= {part: demo[part] for part in ("model", "env") if part in demo}
    path.write_text(yaml.safe_dump(job))
    plugin("submit", path, "--name=digits", "--sweep=training.learningRate=1e-3,3e-2")
    plugin("wait", "digits")
    best, worst = "digits-lr-1e-3", "digits-lr-3e-2"

    assert f"test: {best} is ahead" in plugin("compare", "digits")
    warned = {run["name"]: bool(run["warnings"]) for run in json.loads(plugin("list", "--json"))}
    assert warned == {best: False, worst: True}
    samples = json.loads(plugin("samples", worst, "--evaluation", "--row=0", "--json"))
    assert [one["step"] for one in samples] == [0, 4, 8, 12] and samples[-1]["reward"] == 0

    rows = (tmp_path / "project/train.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "other.jsonl").write_text("".join(rows[:7]))
    assert "7 of 7 prompts" in plugin("eval", best, "--dataset=other.jsonl")
    plugin("continue", best, "--steps=+2", "--name=more")
    plugin("wait", "more")
    assert "step 14" in plugin("export", "more", "-o", "adapter")
    assert {"README.md", "tokenizer.json"} <= {file.name for file in tmp_path.glob("adapter/*")}

    namespace.kubectl("delete", "rljob", worst)
    runs = json.loads(plugin("list", "--json"))
    (gone,) = (run for run in runs if run["name"].startswith(worst))
    assert gone["warnings"] and gone["sweep"] == "digits"
    plugin("prune", "digits", "more", f"{best}-eval", "--yes")
    assert not namespace.list("rljobs")
    wait_for("the claims to go", lambda: not namespace.list("pvc", "rljob.dev/job"), 120)
