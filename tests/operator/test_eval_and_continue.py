"""`kubectl rljob eval` and `continue` against a real API server. No pod really runs."""

import base64
import io
import json
import random
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from rljob.api.manifest import ARCHIVE
from rljob.cli.cluster.kubectl import Cluster
from rljob.cli.cluster.submission import NameTaken
from rljob.cli.selection import Shipment
from rljob.cli.train.launch import DefaultName, NewRun
from rljob.cli.train.origin import ManifestOrigin
from tests.api import samples
from tests.cli.helpers import Program
from tests.operator import test_plugin
from tests.operator.cluster import until
from tests.operator.jobs import Handle
from tests.operator.kubelet import pod_status

user, plugin = test_plugin.user, test_plugin.plugin
RELEASED = Path(__file__).parents[1] / "compatibility/released/finished"
RESULT = {
    **{"name": "other", "step": 7, "reward": 0.5, "passAtK": 0.25, "standardError": 0.0625},
    **{"prompts": 64, "passPrompts": 64, "totalPrompts": 64, "rewards": {"correct": 0.5}},
    **{"completionLength": 1.5, "maxCompletionLength": 2, "truncated": 0.5},
}
OWN_CLAIM = {"url": None, "storageClassName": "manual"}


class Created(Handle):
    """A job that a command has created, or is about to."""

    def __init__(self, site, namespace, name):
        self.cluster, self.kubelet = site.cluster, site.kubelet
        self.namespace, self.name = namespace, name
        self.uid = until(lambda: self.body)["metadata"]["uid"]

    @property
    def files(self):
        name = self.body["spec"]["code"]["configMap"]
        shipped = until(lambda: self.cluster.get("ConfigMap", self.namespace, name))
        assert [owner["uid"] for owner in shipped["metadata"]["ownerReferences"]] == [self.uid]
        data = base64.b64decode(shipped["binaryData"][ARCHIVE])
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            return {entry.name: tar.extractfile(entry).read() for entry in tar}


@pytest.fixture
def created(site, namespace):
    site.use()
    return lambda name: Created(site, namespace, name)


@pytest.fixture
def manifest(tmp_path):
    (project := tmp_path / "project").mkdir()
    for name in ("rewards.py", "train.jsonl", "test.jsonl", "../other.jsonl"):
        (project / name).write_text(name)
    job = samples.manifest(
        "digits",
        dataset={"source": "train.jsonl", "format": "Raw"},
        rewards=[{"name": "correct", "function": "rewards:correct"}],
        evaluation={"datasets": [{"name": "test", "source": "test.jsonl", "passReward": 0.5}]},
        training={"schedule": "Cosine"},
        trainer={"gpus": 2, "resources": {"limits": {"nvidia.com/gpu": 2}}},
        env=[{"name": "KEY", "value": "secret"}],
    )
    job["metadata"]["labels"] = {"team": "rl", "rljob.dev/sweep": "old"}
    (project / "job.yaml").write_text(json.dumps(job))
    return project / "job.yaml"


def at_step(job, step):
    job.running()[1].fields["progress"] = {"step": step, "checkpoint": {"step": step}}
    return job.wait(checkpoint__step=step)["output"]["location"]


def end(job, code=0, **report):
    pod, coordinator = job.running()
    job.kubelet.exit(pod, code, coordinator.report(**{"state": "Succeeded"} | report))
    job.until(lambda: job.status["phase"] in ("Succeeded", "Failed"))
    return pod


def bind_claim(job):
    claim = job.wait(attempt=1)["output"]["location"].split("/")[2]
    volume = {"capacity": {"storage": "1Ti"}, "hostPath": {"path": "/runs"}}
    volume |= {"accessModes": ["ReadWriteOnce"], "storageClassName": "manual"}
    volume |= {"claimRef": {"namespace": job.namespace, "name": claim}}
    job.cluster.create("PersistentVolume", None, claim, spec=volume)
    place = ("PersistentVolumeClaim", job.namespace, claim)
    job.cluster.patch(*place, {"spec": {"volumeName": claim}})  # else the binder takes its time
    until(lambda: job.cluster.get(*place)["status"]["phase"] == "Bound")
    return claim


def test_eval_of_a_live_job_takes_no_trainer_gpu_and_prints_the_results(
    created, plugin, user, manifest
):
    plugin("submit", manifest, "--set=storage={storageClassName: manual}")
    bind_claim(parent := created("digits"))
    assert "no checkpoint yet. For its base model, use" in plugin("eval", "digits", code=1)
    location, spec = at_step(parent, 7), parent.body["spec"]
    shutil.rmtree(manifest.parent)

    with Program("eval", "digits", "--dataset=other.jsonl", **user) as program:
        bind_claim(job := created("digits-eval"))
        pod = end(job, progress={"evaluation": [RESULT]})
        said = program.ends(0)
    assert said.endswith(
        f"other: step 7 of digits, on {spec['model']['name']}\n"
        "  reward      0.5 ± 0.062 (standard error)\n"
        "  pass@1      0.25\n"
        "  rewards     correct 0.5\n"
        "  length      1.5 tokens on average, 2 at most, 50.0% cut off\n"
        "  rests on    64 of 64 prompts scored\n"
        "See the samples with: kubectl rljob samples digits-eval --evaluation\n"
    )
    assert job.files == parent.files | {"held-out/other.jsonl": b"../other.jsonl"}
    own = job.body["spec"]
    (held_out,) = own["evaluation"]["datasets"]
    assert (held_out["source"], held_out["passReward"]) == ("held-out/other.jsonl", 0.5)
    assert (own["dataset"]["format"], own["dataset"].get("source")) == ("Raw", None)
    assert (own["checkpoint"]["resumeFrom"], own["env"]) == (location, spec["env"])
    assert own["evaluation"]["standalone"] and parent.body["spec"] == spec

    (trainer,) = pod["spec"]["containers"]
    assert "nvidia.com/gpu" not in trainer["resources"].get("limits", {})
    assert "nvidia.com/gpu" in {one["key"] for one in pod["spec"]["tolerations"]}
    assert f"['{parent.pod('trainer')['spec']['nodeName']}']" in str(pod["spec"]["affinity"])
    (mount,) = (one for one in trainer["volumeMounts"] if one["mountPath"] == "/resume-from")
    assert mount["readOnly"]


def test_eval_of_a_manifest_prints_json_or_fails_as_its_job_does(created, plugin, user, manifest):
    rows = {"test_token.jsonl": "", "a.jsonl": "hf_" + "a" * 34, "ignored.jsonl": ""}
    Path("rows").mkdir()
    for name, text in (rows | {".gitignore": "ignored.*"}).items():
        Path("rows", name).write_text(text)
    flags = ("--json", "--dataset=rows", "--set=model.name=org/other")
    with Program("eval", manifest, *flags, **user) as program:
        end(job := created("digits-eval"), progress={"evaluation": [RESULT | {"step": 0}]})
        said = program.ends(0)
    found = json.loads(said[said.index("{") :])
    assert (found["name"], found["checkpoint"], found["verified"]) == ("digits-eval", "base", False)
    assert found["results"][0]["standardError"] == RESULT["standardError"]
    assert {"rewards.py", *(f"held-out/rows/{name}" for name in rows)} <= job.files.keys()
    assert found["model"] == "org/other" and "held-out/rows/a.jsonl" in said[: said.index("{")]

    with Program("eval", manifest, "--verify", **user) as program:
        notice = {"reason": "InvalidDataset", "message": "no prompt column"}
        end(job := created("digits-eval-2"), 78, state="Failed", notice=notice)
        assert "digits-eval-2 failed: InvalidDataset: no prompt column" in program.ends(1)
    own = job.body["spec"]
    assert (own["trainer"]["gpus"], own["sync"]["verify"], own["training"]["steps"]) == (2, True, 0)


def test_a_name_that_another_command_has_just_taken_is_left_to_it(
    created, plugin, user, manifest, monkeypatch
):
    plugin("submit", manifest, "--name=digits-eval", "--set=suspend=true")
    before = (other := created("digits-eval")).body["spec"]
    monkeypatch.setenv("PATH", user["PATH"])
    monkeypatch.setattr(Cluster, "select", lambda *_: [])  # as it was a moment ago
    origin = ManifestOrigin(manifest, Cluster(kubeconfig=Path(user["KUBECONFIG"])))
    job = (origin, origin.spec, DefaultName("digits", "eval"), Shipment())
    with pytest.raises(NameTaken):
        NewRun("digits-eval").submit(*job)
    assert NewRun().submit(*job).name == "digits-eval-2"
    assert created("digits-eval-2").files == other.files and other.body["spec"] == before


def test_a_job_is_continued_by_one_that_outlives_it(site, namespace, created, plugin, manifest):
    plugin("submit", manifest)
    location = at_step(parent := created("digits"), 7)
    assert "has not ended" in plugin("continue", "digits", "--steps=20", code=2)
    end(parent, progress={"step": 10, "checkpoint": {"step": 10}})
    Path("large.jsonl").write_bytes(random.randbytes(1 << 20))
    for arguments, words in [
        (("continue",), "to step 10 would do nothing"),
        (("continue", "--steps=5"), "--steps +5"),
        (("continue", "--steps=20", "--set=lora.rank=4"), "lora.rank is 4"),
        (("continue", "--steps=20", "--name=digits"), "there is an RLJob digits already"),
        (("continue", "--steps=20", "--name=No"), "--name: metadata.name must be"),
        (("continue", "--steps=20", "-o", "here"), "first copy the run"),
        (("eval", "--dataset=absent.jsonl"), "there is no file absent.jsonl"),
        (("eval", "--dataset=large.jsonl"), "Put the dataset at a URL"),
    ]:
        assert words in plugin(*arguments, "digits", code=2)
    assert len(site.cluster.list("RLJob", namespace)) == 1

    said = plugin("continue", location, "--steps=+5", "--set=suspend=true")
    assert "digits-to-15 created. It continues digits from step 10 to step 15" in said
    job, files, spec = created("digits-to-15"), parent.files, parent.body["spec"]
    site.cluster.delete("RLJob", namespace, "digits")
    until(lambda: not site.cluster.get("ConfigMap", namespace, spec["code"]["configMap"]))
    changes = {"training": {"steps": 15}, "checkpoint": {"resumeFrom": location}, "suspend": True}
    assert job.body["spec"] == samples.merged(spec, changes | {"code": job.body["spec"]["code"]})
    assert (job.files, job.body["metadata"]["labels"]) == (files, {"team": "rl"})


def test_a_released_run_on_a_claim_is_continued_after_its_job_has_gone(
    apply, site, created, user, tmp_path
):
    old = apply("old", storage=OWN_CLAIM)
    claim = bind_claim(old)
    site.cluster.delete("RLJob", old.namespace, "old")
    run = shutil.copytree(RELEASED, tmp_path / "volume" / claim)
    stored = json.loads((run / "spec.json").read_text())
    stored |= {"env": [{"name": "KEY", "value": "***"}], "code": {"configMap": "gone"}}
    (run / "spec.json").write_text(json.dumps(stored))

    # There is no kubelet, so `kubectl exec` runs its program here.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/kubectl").write_text(
        f'#!/bin/sh\n[ "$2" = exec ] || exec {shutil.which("kubectl", path=user["PATH"])} "$@"\n'
        f"for last; do program=$before; before=$last; done\n"
        f'exec {sys.executable} -c "$program" "{tmp_path}/volume${{last#/storage}}"\n'
    )
    (tmp_path / "bin/kubectl").chmod(0o755)

    def readers():
        return site.cluster.list("Pod", old.namespace, **test_plugin.READERS)

    def go_on(*flags, code):
        command = ("continue", f"pvc://{claim}/{claim}", "--steps=9", "--checkpoint=6", *flags)
        with Program(*command, **user | {"PATH": f"{tmp_path}/bin:{user['PATH']}"}) as program:
            until(lambda: readers() or program.process.poll() is not None)
            for pod in readers():
                site.kubelet.set(pod, pod_status(pod))
            return program.ends(code)

    assert "Give them again: --set 'env[KEY].value=...'" in go_on(code=2)
    said = go_on("--set=env[KEY].value=new", code=0)
    assert "records no pod templates" in said
    assert "): game.py, test.jsonl, train.jsonl\nLeft out: job.yaml\n" in said
    job = created("old-to-9")
    assert job.files.keys() == {"game.py", "train.jsonl", "test.jsonl"}
    spec = job.body["spec"]
    assert (spec["env"], spec["checkpoint"]["resumeStep"]) == ([{"name": "KEY", "value": "new"}], 6)
    assert spec["environment"] == stored["environment"]
