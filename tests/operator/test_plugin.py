"""`kubectl rljob` against a real API server, with the built-in `edit` role. No pod really runs."""

import functools
import json
import random
import shlex
import shutil
import socket

import pytest
import yaml

from rljob.api.manifest import ARCHIVE
from rljob_operator.builders.pod import USER
from tests.api import samples
from tests.cli.helpers import Program, entering, rljob, write_peft_adapter
from tests.operator.cluster import until
from tests.operator.kubelet import pod_status, waiting
from tests.operator.test_chart import token_with_role

READERS = {"labelSelector": "rljob.dev/role=reader"}
UPLOADS = {"labelSelector": "rljob.dev/role=upload"}


@pytest.fixture
def user(site, namespace, tmp_path):
    """Its environment. The context `viewer` has the `view` role, and `dead` has no server."""
    cluster, users = site.cluster, []
    for role in ("edit", "view"):
        token = token_with_role(cluster, namespace, role)
        users.append({"name": role, "user": {"token": token}})
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        servers = {"real": cluster.server, "dead": f"https://127.0.0.1:{closed.getsockname()[1]}"}
        contexts = {
            "editor": ("real", "edit"),
            "viewer": ("real", "view"),
            "dead": ("dead", "edit"),
        }
        config = {
            "current-context": "editor",
            "users": users,
            "clusters": [
                {"name": name, "cluster": {"server": url, "certificate-authority": str(cluster.ca)}}
                for name, url in servers.items()
            ],
            "contexts": [
                {"name": name, "context": {"cluster": at, "user": who, "namespace": namespace}}
                for name, (at, who) in contexts.items()
            ],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        tools = {name: cluster.environment[name] for name in ("PATH", "KUBECACHEDIR")}
        yield tools | {"KUBECONFIG": str(tmp_path / "kubeconfig")}


@pytest.fixture
def plugin(user, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return functools.partial(rljob, **user)


@pytest.fixture
def manifest(tmp_path):
    """Suspended, as these tests need no pods of it."""
    rljob("init", tmp_path / "digits")
    with (tmp_path / "digits/job.yaml").open("a") as file:
        file.write("  suspend: true\n")
    return tmp_path / "digits/job.yaml"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_submitting_again_and_deleting(site, namespace, plugin, manifest):
    cluster = site.cluster
    site.use()

    def archives():
        return cluster.list("ConfigMap", namespace, labelSelector="rljob.dev/job")

    (manifest.parent / "nearly-too-big").write_bytes(random.randbytes(1_030_000))
    (manifest.parent / "prod.env").touch()
    said = plugin("submit", manifest)
    assert "secrets: prod.env" in said and "rljob.rljob.dev/digits created" in said
    (archive,) = archives()
    assert archive["immutable"] and list(archive["binaryData"]) == [ARCHIVE]
    code = cluster.get("RLJob", namespace, "digits")["spec"]["code"]
    assert code["configMap"] == archive["metadata"]["name"]

    assert "unchanged" in plugin("submit", manifest)
    edit(manifest, "steps: 12", "steps: 20")
    assert "configured" in plugin("submit", manifest)
    edit(manifest, "steps: 20", "steps: 30")
    edit(manifest, "maxLength: 64", "maxLength: 65")
    assert "model cannot change once digits exists. Start a" in plugin("submit", manifest, code=2)
    edit(manifest.parent / "rewards.py", "1.0 if", "2.0 if")
    assert "files differ" in plugin("submit", manifest, code=2)
    assert cluster.get("RLJob", namespace, "digits")["spec"]["training"]["steps"] == 20
    assert archives() == [archive]

    assert "second created" in plugin("submit", manifest, "--name=second")
    cluster.delete("RLJob", namespace, "digits")
    until(lambda: len(archives()) == 1)
    assert archives()[0]["metadata"]["name"].startswith("second-code-")


def test_objects_beside_the_job_are_applied_only_with_it(site, namespace, plugin, manifest):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}}
    manifest.write_text(f"{yaml.dump(secret)}---\n{manifest.read_text()}")
    edit(manifest, '  name: "digits"', '  name: digits\n  labels: {team: "not a label"}')
    assert "metadata.labels" in plugin("submit", manifest, code=2)
    assert not site.cluster.get("Secret", namespace, "keys")
    assert not site.cluster.list("ConfigMap", namespace, labelSelector="rljob.dev/job")
    edit(manifest, 'labels: {team: "not a label"}', f"namespace: {namespace}")
    assert "--namespace is other" in plugin("submit", manifest, "-n", "other", code=2)
    plugin("submit", manifest)
    assert site.cluster.get("Secret", namespace, "keys")


def test_each_failure_is_one_line(apply, namespace, plugin, user, manifest, tmp_path):
    apply("there", suspend=True)
    nobody = yaml.safe_load((tmp_path / "kubeconfig").read_text())
    nobody["users"][0]["user"]["token"] = "expired"
    (tmp_path / "nobody").write_text(json.dumps(nobody))
    for arguments, code, said in [
        (("watch", "absent"), 2, f"no RLJob absent in the namespace {namespace}, which has there"),
        (("watch", "No?"), 2, "cannot be the name"),
        (("wait", "there", "-n", "default"), 1, 'in the namespace "default" (Forbidden)'),
        (("-n", "default", "logs", "there"), 1, "(Forbidden)"),
        (("submit", manifest, "--context=viewer"), 1, "(Forbidden)"),
        (("samples", "there", "--context=dead"), 1, "the cluster does not answer"),
        (("samples", "there", "--context=absent"), 2, "context"),
        (("samples", "there", "--kubeconfig=absent"), 2, "no file absent"),
        (("samples", "there", "--kubeconfig=nobody"), 1, "(Unauthorized)"),
        (("samples", "rljob/there"), 1, "has not started"),
        (("logs", "there"), 1, "there has no trainer pod"),
        (("export", "there"), 1, "no final adapter"),
        (("export", "pvc://absent/run"), 2, "no claim absent"),
    ]:
        assert said in plugin(*arguments, code=code)
    assert "no kubeconfig" in rljob("submit", manifest, code=2, PATH=user["PATH"])
    assert "need kubectl" in plugin("watch", "there", code=1, PATH=str(tmp_path))


def test_logs_numbers_the_sandboxes_that_are_alive(apply, site, plugin):
    job = apply(agent=samples.AGENT)
    job.running()
    site.kubelet.set(job.pod("sandbox"), {"phase": "Failed", "reason": "Evicted"})
    name = job.pod("sandbox")["metadata"]["name"]
    said = plugin("logs", "job", "--role=sandbox", "-c", "other", code=2)
    assert f"the pod {name} has no container other, but sandbox" in said
    assert "has no sandbox pod 1" in plugin("logs", "job", "--role=sandbox", "--index=1", code=1)


def test_logs_numbers_the_teachers_replicas(apply, plugin):
    apply(teacher=samples.TEACHER | {"replicas": 2}).running()
    said = plugin("logs", "job", "--role=teacher", "--index=1", "-c", "other", code=2)
    assert "the pod job-teacher-1 has no container other, but vllm, sidecar" in said


def test_a_cluster_that_lacks_the_crd(site, plugin, manifest, monkeypatch):
    """Other tests need ours, so the commands ask for a version that it does not serve."""
    monkeypatch.setattr("rljob.cli.cluster.kubectl.VERSION", "v0")
    assert "install the rljob chart" in plugin("watch", "job", code=1)
    assert "install the rljob chart" in plugin("submit", manifest, code=1)


def test_wait_and_watch_outlast_an_outage_and_end_as_the_job_does(apply, site, user, tmp_path):
    good, bad, doomed = (apply(name, backoffLimit=0) for name in ("good", "bad", "doomed"))
    with (
        Program("wait", "good", **user) as succeeds,
        Program("wait", "bad", **user) as fails,
        Program("watch", "good", "--context=viewer", **user) as viewer,
        Program("watch", "doomed", **user) as deleted,
        Program("wait", "good", "--timeout=1.5s", **user) as impatient,
    ):
        assert "within 1.5 s" in impatient.ends(124)
        viewer.shows("Running"), deleted.shows("Running")
        kubeconfig, other = tmp_path / "kubeconfig", tmp_path / "other"
        other.write_text(kubeconfig.read_text().replace('"cluster": "real"', '"cluster": "dead"'))
        kubeconfig.with_name("good").hardlink_to(kubeconfig)
        other.replace(kubeconfig)
        viewer.shows("Trying again: the cluster does not answer")
        kubeconfig.with_name("good").replace(kubeconfig)

        good.succeed()
        site.kubelet.exit(bad.running()[0], 1, "ValueError: \x1b[2J")
        site.cluster.delete("RLJob", doomed.namespace, "doomed")
        assert succeeds.ends(0) == "good succeeded\n"
        assert r"ValueError: \x1b[2J" in fails.ends(1) and "BackoffLimitExceeded" in fails.text
        assert "cannot be shown" in viewer.ends(0) and "forbidden" in viewer.text
        assert "has been deleted" in deleted.ends(1)


def test_a_finished_job_is_not_changed_in_vain(apply, plugin, tmp_path):
    job = apply()
    job.succeed()
    body = {key: job.body[key] for key in ("apiVersion", "kind", "spec")}
    (tmp_path / "job.yaml").write_text(json.dumps(body | {"metadata": {"name": "job"}}))
    assert "already succeeded" in plugin("submit", "job.yaml")
    edit(tmp_path / "job.yaml", '"steps": 10', '"steps": 20')
    assert "has succeeded, so a change would do nothing" in plugin("submit", "job.yaml", code=2)


def test_a_job_that_could_not_start_from_its_origin_is_not_submitted(apply, plugin, tmp_path):
    parent = apply()
    parent.running()[1].fields["progress"] = {"step": 7, "checkpoint": {"step": 7}}
    resume = {"resumeFrom": parent.wait(checkpoint__step=7)["output"]["location"]}
    write_peft_adapter(tmp_path / "sft", 100)
    for changes, words in [
        ({"lora": {"initFrom": "sft"}}, "beside the manifest. To start from it, write ./sft"),
        ({"lora": {"initFrom": "./sft"}}, "at ./sft has rank 8, but lora.rank is 32"),
        ({"checkpoint": {"resumeFrom": "out"}}, "no relative path"),
        ({"checkpoint": resume, "training": {"steps": 7}}, "training.steps must exceed 7"),
        ({"checkpoint": resume, "lora": {"rank": 4}}, "lora.rank is 4"),
        ({"checkpoint": resume, "lora": {"initFrom": "./gone"}, "suspend": True}, "next created"),
    ]:
        (tmp_path / "job.yaml").write_text(json.dumps(samples.manifest("next", **changes)))
        assert words in plugin("submit", "job.yaml", code=0 if "suspend" in changes else 2)


def test_an_adapter_is_shipped_unless_the_job_brings_its_own_files(plugin, tmp_path):
    write_peft_adapter(tmp_path / "sft", 100)
    lora = {"initFrom": "./sft", "rank": 8, "alpha": 16}
    for name, fields, words in [
        ("here", {}, "sft/adapter_model.safetensors"),
        ("there", {"code": {"url": "http://127.0.0.1:1/code.tar"}}, "skipped: lora.initFrom"),
    ]:
        job = samples.manifest(name, lora=lora, suspend=True, **fields)
        (tmp_path / "job.yaml").write_text(json.dumps(job))
        assert words in plugin("submit", "job.yaml")


def test_an_upload_makes_its_claim_and_leaves_no_pod(site, namespace, user, plugin, tmp_path):
    cluster, sft = site.cluster, write_peft_adapter(tmp_path / "sft")
    upload = ("upload", sft, "pvc://mine/first/sft")
    assert "Add --create" in plugin(*upload, code=2)
    assert "(Forbidden)" in plugin(*upload, "--create", "--context=viewer", code=1)

    # There is no kubelet, so `kubectl exec` runs its program here.
    real = shutil.which("kubectl", path=user["PATH"])
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/kubectl").write_text(
        f'#!/bin/sh\n[ "$2" = exec ] || exec {real} "$@"\n'
        f'shift 6; exec {shlex.join(entering(tmp_path / "volume"))} "$@"\n'
    )
    (tmp_path / "bin/kubectl").chmod(0o755)
    environment = user | {"PATH": f"{tmp_path}/bin:{user['PATH']}"}
    flags = ("--create", "--storage-class=fast", "--node-selector=pool=gpu")
    with Program(*upload, *flags, **environment) as program:
        (pod,) = until(lambda: cluster.list("Pod", namespace, **UPLOADS))
        site.kubelet.set(pod, pod_status(pod))
        said = program.ends(0)

    lora = {"initFrom": "pvc://mine/first/sft", "rank": 8, "alpha": 16}
    lora["targetModules"] = ["q_proj", "v_proj"]
    assert yaml.safe_load(said.splitlines()[-1]) == {"lora": lora}
    for file in sft.iterdir():
        assert (tmp_path / "volume/first/sft" / file.name).read_bytes() == file.read_bytes()
    assert not cluster.list("Pod", namespace, **UPLOADS)
    claim = cluster.get("PersistentVolumeClaim", namespace, "mine")["spec"]
    assert (claim["storageClassName"], claim["resources"]["requests"]) == (
        "fast",
        {"storage": "1Gi"},
    )
    assert pod["spec"]["nodeSelector"] == {"pool": "gpu"}
    assert pod["spec"]["volumes"][0]["persistentVolumeClaim"] == {"claimName": "mine"}
    assert pod["spec"]["securityContext"]["fsGroup"] == USER
    assert "its class is not slow" in plugin(*upload, "--create", "--storage-class=slow", code=2)


@pytest.mark.parametrize("state", ["ended", "suspended", "suspended, with the chart's account"])
def test_a_reader_of_a_bucket_has_the_trainers_credentials(apply, site, user, tmp_path, state):
    key = {
        "name": "AWS_SECRET_ACCESS_KEY",
        "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}},
    }
    mount = {"name": "ca", "mountPath": "/ca"}
    template = {
        "serviceAccountName": "view",
        "volumes": [{"name": "ca", "configMap": {"name": "ca", "optional": True}}],
        "containers": [{"name": "trainer", "volumeMounts": [mount]}],
    }
    if "chart" in state:
        account = {"serviceAccountName": template.pop("serviceAccountName")}
        site.use(podDefaults={"all": {"spec": account}})
    # The trainer's own template adds to the job's, and replaces none of its lists or maps.
    identity = {"azure.workload.identity/use": "true"}
    scratch = {"name": "scratch", "mountPath": "/scratch"}
    own = {
        "volumes": [{"name": "scratch", "emptyDir": {}}],
        "containers": [{"name": "trainer", "volumeMounts": [scratch]}],
    }
    job = apply(
        env=[key],
        podTemplate={"metadata": {"labels": identity}, "spec": template},
        trainer={"podTemplate": {"metadata": {"labels": {"team": "a"}}, "spec": own}},
    )
    if state == "ended":
        job.succeed()
    else:
        job.running()
        job.edit(suspend=True)
        job.until(lambda: not job.children("Job") and not job.children("Pod"))
    with Program("export", "job", "--checkpoint=newest", "-o", tmp_path / "out", **user) as export:
        (pod,) = until(lambda: site.cluster.list("Pod", job.namespace, **READERS))
        stuck = waiting("ImagePullBackOff", "no such image")
        site.kubelet.set(pod, pod_status(pod, "Pending", reader=stuck))
        assert "did not start: no such image" in export.ends(1)

    (container,) = pod["spec"]["containers"]
    assert container["image"] == job.status["images"]["trainer"]
    assert pod["spec"]["serviceAccountName"] == "view" and mount in container["volumeMounts"]
    assert identity.items() <= pod["metadata"]["labels"].items()
    assert key["name"] in str(container["env"]) and "RLJOB_TOKEN" not in str(container["env"])
    assert "nvidia.com/gpu" not in container["resources"]["limits"]
    assert not site.cluster.list("Pod", job.namespace, **READERS)
    assert not list(tmp_path.glob(".rljob*")) and not (tmp_path / "out").exists()


def test_a_reader_joins_its_claims_user_and_goes_even_if_we_are_killed(apply, site, user, plugin):
    cluster, job = site.cluster, apply(storage={"url": None, "storageClassName": "manual"})
    location = job.wait(attempt=1)["output"]["location"]
    assert "has no volume" in plugin("samples", "job", code=1)
    volume = {"capacity": {"storage": "1Ti"}, "hostPath": {"path": "/runs"}}
    shape = {"accessModes": ["ReadWriteOnce"], "storageClassName": "manual"}
    claim = {"claimRef": {"namespace": job.namespace, "name": location.split("/")[2]}}
    cluster.create("PersistentVolume", None, job.namespace, spec=volume | shape | claim)
    node = job.running()[0]["spec"]["nodeName"]

    with Program("samples", location, **user) as samples:
        (pod,) = until(lambda: cluster.list("Pod", job.namespace, **READERS))
        samples.process.kill()
        until(lambda: not cluster.list("Pod", job.namespace, **READERS))
    assert f"'values': ['{node}']" in str(pod["spec"]["affinity"])
    cluster.delete("RLJob", job.namespace, "job")
    assert f"left its results at {location} " in plugin("export", "job", code=2)
