"""Sweeps, `--replace`, `list`, `compare`, `fetch` and `prune`, with the built-in `edit` role."""

import json
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from rljob.cli.cluster import reader_pod
from rljob.cli.cluster.kubectl import ClusterJob
from tests.api import samples
from tests.cli.folders import stored_run
from tests.cli.helpers import Program
from tests.operator.cluster import until
from tests.operator.jobs import Handle
from tests.operator.kubelet import pod_status
from tests.operator.room.quotas import set_quota
from tests.operator.test_plugin import READERS, edit
from tests.operator.test_plugin import manifest as manifest
from tests.operator.test_plugin import plugin as plugin
from tests.operator.test_plugin import user as user

CLAIM = "PersistentVolumeClaim"
EXEC = """#!/bin/sh
[ "$2" = exec ] || exec {kubectl} "$@"
claim=$({kubectl} "$1" get pod "$4" -o 'jsonpath={{..claimName}}')
exec {python} -S "$8" "$9" "{volumes}/$claim${{10#/storage}}"
"""
"""There is no kubelet, so `kubectl exec` runs the reader here, on a folder for each claim."""


class Volumes:
    """Gives claims their contents, and starts reader pods once `together` of them wait."""

    def __init__(self, site, namespace, root):
        self.site, self.namespace, self.root, self.together = site, namespace, root, 1
        self.storage = {"url": None, "storageClassName": namespace}
        self.stop, self.readers = threading.Event(), []

    def add(self, count):
        shape = {"accessModes": ["ReadWriteOnce"], "storageClassName": self.namespace}
        spec = shape | {"capacity": {"storage": "1Ti"}, "hostPath": {"path": "/runs"}}
        for number in range(count):
            name = f"{self.namespace}-{number}"
            self.site.cluster.create("PersistentVolume", None, name, spec=spec)

    def fill(self, job, **changes):
        """Give the job's claim a run, and return the name of both."""
        name = f"{job.name}-{job.uid[:8]}"
        stored_run(self.root / name / name, **changes)
        return name

    def start_readers(self):
        while not self.stop.wait(0.1):
            pods = self.site.cluster.list("Pod", self.namespace, **READERS)
            waiting = [pod for pod in pods if pod["status"]["phase"] == "Pending"]
            if len(waiting) >= self.together:
                self.readers += waiting
                for pod in waiting:
                    self.site.kubelet.set(pod, pod_status(pod))


@pytest.fixture
def volumes(site, namespace, user, plugin, tmp_path):
    volumes = Volumes(site, namespace, tmp_path / "volumes")
    kubectl = shutil.which("kubectl", path=user["PATH"])
    (shim := tmp_path / "bin/kubectl").parent.mkdir()
    shim.write_text(EXEC.format(kubectl=kubectl, python=sys.executable, volumes=volumes.root))
    shim.chmod(0o755)
    plugin.keywords["PATH"] = f"{shim.parent}:{user['PATH']}"
    kubelet = threading.Thread(target=volumes.start_readers)
    kubelet.start()
    yield volumes
    volumes.stop.set()
    kubelet.join()


def named(site, namespace, kind="RLJob"):
    found = site.cluster.list(kind, namespace)
    return {o["metadata"]["name"]: o for o in found if "deletionTimestamp" not in o["metadata"]}


def handle(site, namespace, name):
    """A handle on a job that `submit` has made."""
    job = object.__new__(Handle)
    job.cluster, job.kubelet, job.namespace, job.name = site.cluster, site.kubelet, namespace, name
    job.uid = job.body["metadata"]["uid"]
    return job


def test_a_sweep_is_made_whole_or_not_at_all_and_pruned_by_its_name(
    site, namespace, plugin, manifest
):
    site.use()
    submit = ("submit", manifest, "--set=lora.rank=4", "--sweep")
    rates = "training.learningRate=1e-4,3e-4"
    assert "--sweep training.learningRate=-1: " in plugin(*submit, f"{rates},-1", code=2)
    assert "give the same job" in plugin(*submit, f"{rates},0.0001", code=2)
    site.cluster.create("RLJob", namespace, "digits-lr-1", spec=samples.SPEC | {"suspend": True})
    assert "as another job is" in plugin(*submit, f"{rates},1", "--replace", code=2)
    set_quota(site.cluster, namespace, "few", {"count/rljobs.rljob.dev": 2})
    assert "room for 1 more RLJobs, not 2" in plugin(*submit, rates, code=1)
    site.cluster.delete("ResourceQuota", namespace, "few")
    assert set(named(site, namespace)) == {"digits-lr-1"}
    assert not [name for name in named(site, namespace, "ConfigMap") if "-code-" in name]

    said = plugin(*submit, rates)
    assert said.count(" created") == 2 and said.count("Shipped") == 1
    assert plugin(*submit, rates).count(" unchanged") == 2
    job = named(site, namespace)["digits-lr-3e-4"]["spec"]
    assert (job["training"]["learningRate"], job["lora"]["rank"]) == (3e-4, 4)
    assert job["code"]["configMap"] in named(site, namespace, "ConfigMap")

    listed = json.loads(plugin("list", "--json", "--context=viewer"))
    sweeps = {"digits-lr-1": None, "digits-lr-1e-4": "digits", "digits-lr-3e-4": "digits"}
    assert {run["name"]: run["sweep"] for run in listed} == sweeps
    differences = json.loads(plugin("compare", "digits", "--json"))["differences"]
    assert differences == {"training.learningRate": [1e-4, 3e-4]}
    assert plugin("report", "digits") == "Wrote comparison.html\n"  # though neither has started
    assert "<code>0.0003</code>" in Path("comparison.html").read_text()
    assert "is a sweep. Name one of its runs: digits-lr-1e-4" in plugin("watch", "digits", code=2)
    for name, phase in ("digits-lr-1e-4", "Failed"), ("digits-lr-3e-4", "Succeeded"):
        plugin("wait", "digits", "--timeout=0.5", code=124)
        handle(site, namespace, name).wait(phase="Suspended")
        site.cluster.patch("RLJob", namespace, f"{name}/status", {"status": {"phase": phase}})
    assert "digits-lr-1e-4 failed" in plugin("wait", "digits", code=1)

    plugin("submit", manifest)
    for name in ("digits", "digits-lr-1"):
        handle(site, namespace, name).wait(phase="Suspended")
    assert "both a job and a sweep" in plugin("prune", "digits", "--yes", code=2)
    plugin("prune", "sweep/digits", "--yes")
    assert set(named(site, namespace)) == {"digits", "digits-lr-1"}


def test_a_replaced_run_saves_and_stays_within_reach(site, namespace, plugin, manifest, volumes):
    site.use()
    volumes.add(2)
    edit(manifest, "suspend: true", f"storage: {{storageClassName: {namespace}}}")
    plugin("submit", manifest)
    old = handle(site, namespace, "digits")
    old.running()[1].fields["progress"] = {"step": 7}
    resume = f"--set=checkpoint.resumeFrom={old.wait(step=7)['output']['location']}"
    name = volumes.fill(old, of="stopped")
    replace = ("submit", manifest, "--replace", resume)

    assert "must exceed 7" in plugin(*replace, "--set=training.steps=5", code=2)
    edit(manifest, "metadata:", "metadata:\n  finalizers: [only the server refuses this]")
    assert "finalizers" in plugin(*replace, code=2)
    edit(manifest, "\n  finalizers: [only the server refuses this]", "")
    assert old.body["metadata"]["generation"] == 1

    site.kubelet.stops = lambda pod: False
    with Program(*replace, **plugin.keywords) as interrupted:
        old.until(lambda: "deletionTimestamp" in old.pod("trainer")["metadata"])
    assert "digits was not replaced, and goes on" in interrupted.text
    site.kubelet.reset()
    old.running(attempt=2)[1].fields["progress"] = {"step": 9}

    site.kubelet.stops = lambda pod: False
    with Program(*replace, "--set=model.maxLength=65", **plugin.keywords) as program:
        old.until(lambda: "deletionTimestamp" in old.pod("trainer")["metadata"])
        assert old.body["metadata"]["uid"] == old.uid
        site.kubelet.reset()
        assert f"is now {name}. Its results stay, at step 9" in program.ends(0)
    new = handle(site, namespace, "digits")
    assert new.uid != old.uid and name in json.dumps(new.running()[0]["spec"]["volumes"])
    code = site.cluster.get("ConfigMap", namespace, new.body["spec"]["code"]["configMap"])
    assert [owner["uid"] for owner in code["metadata"]["ownerReferences"]] == [new.uid]

    listed = {run["name"]: run["phase"] for run in json.loads(plugin("list", "--json"))}
    assert listed == {name: "Replaced", "digits": "Running"} and not volumes.readers
    assert f"of {name} to runs/{name}" in plugin("fetch", name)
    assert volumes.readers[0]["spec"]["containers"][0]["image"] == new.status["images"]["sidecar"]
    assert json.loads(Path("runs", name, "status.json").read_text())["checkpoint"] == {"step": 9}
    said = plugin("prune", name, "digits", "--dry-run")
    assert "the job digits still needs its claim" in said and "it has not ended" in said


def test_a_replaced_run_in_a_bucket_is_listed_until_it_is_pruned(apply, site, plugin, tmp_path):
    old = apply()
    location = old.succeed()["output"]["location"]
    (tmp_path / "job.yaml").write_text(json.dumps(samples.manifest(suspend=True)))
    assert "job replaced" in plugin("submit", "job.yaml", "--replace")
    listed = {run["phase"]: run for run in json.loads(plugin("list", "--json"))}
    assert listed["Succeeded"]["location"] == location
    assert f"Its results stay at {location}" in plugin("prune", "--phase=Succeeded", "--yes")
    assert [run["name"] for run in json.loads(plugin("list", "--json"))] == ["job"]


def test_a_record_has_no_secret_and_no_mask_is_used(apply, site, namespace, plugin):
    key = {"name": "AWS_ACCESS_KEY_ID", "valueFrom": {"secretKeyRef": {"name": "s3", "key": "id"}}}
    endpoint = {"name": "AWS_ENDPOINT_URL", "value": "http://127.0.0.1:9"}
    volume = {"name": "keys", "secret": {"secretName": "keys"}}
    trainer = {"name": "trainer", "env": [{"name": "OWN", "value": "hush"}]}
    pod = {"volumes": [volume], "imagePullSecrets": [{"name": "pull"}], "containers": [trainer]}
    old = apply(
        env=[key, endpoint, {"name": "AWS_SECRET_ACCESS_KEY", "value": "hush"}],
        dataset={"source": "https://127.0.0.1:9/train.jsonl?signature=hush"},
        inference={"args": ["--hf-token", "hush"]},
        trainer={"podTemplate": {"spec": pod}},
    )
    old.succeed()
    saved = {"status": {"checkpoint": {"step": 1}}}
    site.cluster.patch("RLJob", namespace, "job/status", saved)
    Path("job.yaml").write_text(json.dumps(samples.manifest(suspend=True)))
    plugin("submit", "job.yaml", "--replace")
    name = f"job-{old.uid[:8]}"
    record = site.cluster.get("ConfigMap", namespace, f"{name}-record")
    assert "hush" not in json.dumps(record)

    said = plugin("continue", name, "--steps=+5", code=2)
    for path in ("env[AWS_SECRET_ACCESS_KEY].value", "dataset.source", "inference.args"):
        assert f"--set '{path}=...'" in said
    assert "trainer.podTemplate.spec.containers" in said and "ENDPOINT" not in said

    job = ClusterJob(json.loads(record["data"]["job.json"]), gone=True)
    cluster = SimpleNamespace(newest=lambda *_: None)  # once the old trainer has been collected
    with mock.patch.object(reader_pod, "running") as running:
        reader_pod.reader_pod(cluster, job.status.output.location, job, None, 1)
    reader = running.call_args.args[1]["spec"]
    (reference, plain) = reader["containers"][0]["env"]
    assert reference["valueFrom"]["secretKeyRef"]["name"] == "s3" and plain == endpoint
    assert reader["volumes"] == [volume] and reader["imagePullSecrets"] == [{"name": "pull"}]


def test_runs_on_claims_are_read_side_by_side_and_pruned_with_care(
    apply, site, namespace, plugin, volumes
):
    cluster = site.cluster
    volumes.add(3)
    jobs = [apply(name, storage=volumes.storage) for name in ("gone", "done", "shared")]
    request = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    labels = {"rljob.dev/job": "brought", "rljob.dev/uid": "copied-from-another"}
    cluster.create(CLAIM, namespace, "mine", {"labels": labels}, spec=request)
    apply("brought", storage={"url": None, "claimName": "mine"}).wait(attempt=1)
    for job in jobs:
        job.succeed()
    gone, done, shared = (volumes.fill(job, spec={"lora": {"rank": len(job.name)}}) for job in jobs)
    stored_run(volumes.root / shared / "other-0a1b2c3d")
    cluster.delete("RLJob", namespace, "gone")

    assert [gone, "Succeeded", "6/6", "0.828", "1.19"] in [
        line.split()[:5] for line in plugin("list").splitlines()
    ]
    unread = json.loads(plugin("list", "--json", "--context=viewer"))
    assert "forbidden" in next(run["problem"] for run in unread if run["name"] == gone)
    volumes.together = 3
    compared = json.loads(plugin("compare", gone, "done", "shared", "--json"))
    assert compared["differences"] == {"lora.rank": [4, 4, 6]}
    plugin("report", gone, "done", "shared")
    assert "<th>lora.rank</th>" in Path("comparison.html").read_text()
    volumes.together = 1

    assert "No run matches" in plugin("prune", "--older-than=1d", "--yes")
    assert "cannot be read" in plugin("prune", "done", "--dry-run", "--context=viewer")
    handle(site, namespace, "brought").edit(suspend=True)
    handle(site, namespace, "brought").wait(phase="Suspended")
    until(lambda: not jobs[0].children("Pod"))
    said = plugin("prune", "--phase=Succeeded", "--phase=Suspended", "--yes")
    assert "also holds other-0a1b2c3d" in said and "a claim that you brought" in said
    assert f"the RLJob and the claim {done}" in said
    assert not named(site, namespace) and set(named(site, namespace, CLAIM)) == {shared, "mine"}
    assert "not the place of a run" in plugin("prune", "pvc://mine/run", "--yes", code=2)
