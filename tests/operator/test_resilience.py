"""The operator is killed, cut off, doubled and upgraded. It runs with Roles only."""

import asyncio
import json
import os
import re
import shutil
import signal

import pytest

from rljob_operator.kube.client import PAGE, KubeClient
from rljob_operator.objects import KINDS
from tests.operator.cluster import ROOT, until
from tests.operator.jobs import Handle
from tests.operator.process import NAME, NAMESPACE, QuickOperator

VALUES = {
    "watchNamespaces": ["team"],
    "operator": {"resyncSeconds": 1},
}
CHILDREN = ("StatefulSet", "Job", "Service", "ConfigMap", "NetworkPolicy", "Secret")


@pytest.fixture(scope="module")
def team(control):
    control.add_namespace("team")


@pytest.fixture
def namespace(control, team):
    yield "team"
    control.http.delete(KINDS["RLJob"].path("team"))


def free_the_lease(site):
    """As its expiry would, but sooner."""
    site.cluster.http.delete(KINDS["Lease"].path(NAMESPACE, NAME))


def objects(job):
    """What a job has, but for what differs from one job to the next."""
    found = {
        f"{kind}/{child['metadata']['name']}": [
            {key: child["metadata"].get(key) for key in ("labels", "annotations", "generation")},
            child.get("spec") or child.get("immutable") or child["data"],
        ]
        for kind in (*CHILDREN, "PersistentVolumeClaim")
        for child in job.children(kind)
    }
    text = json.dumps(found | {"status": job.status}, indent=1, sort_keys=True)
    varying = r"[0-9a-f-]{36}|\b[0-9a-f]{8,16}\b|\d{4}-\d\d-\d\dT[\d:]+Z|10\.96\.\d+\.\d+"
    text = re.sub(r'("gpu(Hours|Seconds)": )[\d.]+', r"\1...", text)
    return re.sub(varying, "...", text).replace(job.name, "NAME")


def test_killing_the_operator_after_each_write_leads_to_the_same_objects(apply, site):
    deaths = []

    def story(name):
        job = apply(name, backoffLimit=1)
        wait = job.until

        def revive_and_check(condition):
            if not site.operator.alive:
                free_the_lease(site)
                site.operator.start()
            return condition()

        job.until = lambda condition: wait(lambda: revive_and_check(condition))
        site.kubelet.exit(job.running(1)[0], 1, "crash")
        job.running(2)
        job.edit(inference={"replicas": 2}, training={"steps": 20})
        job.wait_for("SettingsApplied")
        job.wait(usage__gpus=3)
        running = objects(job)
        job.succeed(2)
        job.wait(inference__replicas=0, usage__gpus=0)
        job.until(lambda: len(job.children("Job")) == 1 and not job.children("Service"))
        return running, objects(job)

    def kill():
        site.operator.process.kill()
        deaths.append(site.proxy.writes[-1])

    undisturbed = story("calm")
    site.proxy.after_write = kill
    assert story("harried") == undisturbed
    assert {method for method, _, _ in deaths} == {"POST", "PUT", "PATCH", "DELETE"}
    site.proxy.after_write = lambda: None
    site.operator.process.kill()
    site.operator.process.wait()
    free_the_lease(site)


def test_with_frozen_watches_it_converges_never_repeats_an_attempt_and_reports_ill(apply, site):
    job = apply("frozen")
    job.running()
    until(lambda: site.operator.health() == 200)
    site.proxy.frozen |= {"rljobs", "jobs", "pods"}
    site.cluster.delete("Job", job.namespace, "frozen-trainer-1")
    job.running(attempt=2)
    until(lambda: site.operator.health() == 503)
    assert [each["metadata"]["name"] for each in job.children("Job")] == ["frozen-trainer-2"]
    site.proxy.frozen.clear()
    until(lambda: site.operator.health() == 200)
    assert job.succeed(2)["restarts"] == 0


def test_it_converges_after_the_api_server_restarts_with_a_deletion_in_the_gap(apply, site):
    job = apply("restart")
    job.running()
    site.proxy.frozen |= {"services"}
    site.cluster.delete("Service", job.namespace, "restart-chat")
    os.kill(int((site.cluster.folder / "kube-apiserver.pid").read_text()), signal.SIGKILL)
    site.proxy.frozen.clear()
    until(lambda: site.cluster.run("kubectl", "get", "rljobs", check=False).returncode == 0)
    until(lambda: site.cluster.run("kubectl", "get", "--raw=/readyz", check=False).returncode == 0)
    site.use(**VALUES)  # as a kubelet would, if the outage has ended the operator
    job.until(lambda: len(job.children("Service")) == 2)
    job.succeed(1)


def test_an_upgrade_delivers_a_new_field_and_leaves_running_pods_alone(apply, site, tmp_path):
    job = apply("upgraded")
    job.running()
    before = {pod["metadata"]["uid"] for pod in job.live_pods()}
    chart = shutil.copytree(ROOT / "charts/rljob", tmp_path / "rljob")
    crd = chart / "templates/crd.yaml"
    field = r"\1novelty: {type: integer, default: 7}\n\1backoffLimit:"
    crd.write_text(re.sub(r"(?m)^( +)backoffLimit:$", field, crd.read_text(), count=1))
    images = {"operator": "new", "trainer": "new", "vllm": "new"}
    defaults = {"all": {"metadata": {"labels": {"new": "yes"}}}}
    site.operator.stop()
    site.cluster.install(site.values | {"images": images, "podDefaults": defaults}, chart)
    site.values = None
    site.operator = QuickOperator(site.cluster, tmp_path / "operator", site.proxy.url).start()

    job.until(lambda: job.body["spec"].get("novelty") == 7)
    job.edit(inference={"replicas": 2})
    job.wait_for("SettingsApplied")
    pods = job.live_pods()
    assert before < {pod["metadata"]["uid"] for pod in pods}
    site.cluster.delete("Job", job.namespace, "upgraded-trainer-1")
    assert job.running(2)[0]["spec"]["containers"][0]["image"] == job.status["images"]["trainer"]
    assert "new" not in job.status["images"].values()
    fresh = Handle(site.cluster, site.kubelet, job.namespace, "fresh")
    assert set(fresh.wait(attempt=1)["images"].values()) == {"new"}


def test_of_two_jobs_that_block_each_other_one_runs_and_the_other_holds_nothing(site, namespace):
    site.use(**VALUES, placementTimeoutSeconds=2)
    site.cluster.add_node("small", gpus=2)
    placing = {
        "podTemplate": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "small"}}},
        "trainer": {"podTemplate": {"spec": {"nodeSelector": {"trainers": "yes"}}}},
    }
    jobs = [
        Handle(site.cluster, site.kubelet, namespace, name, backoffLimit=0, **placing)
        for name in ("first", "second")
    ]
    until(lambda: all(job.status.get("inference", {}).get("ready") for job in jobs))
    site.cluster.patch("Node", None, "small", {"metadata": {"labels": {"trainers": "yes"}}})

    def trains(job):
        """The stand-in trainer says that it runs even if the job's replica has no node."""
        return job.status["phase"] == "Running" and job.condition("Scheduled")["status"] == "True"

    winner = until(lambda: next(filter(trains, jobs), None))
    (loser,) = (job for job in jobs if job is not winner)
    until(lambda: not any("nodeName" in pod["spec"] for pod in loser.live_pods()))
    released = until(lambda: [e for e in loser.events() if e["reason"] == "PodsReleased"])
    assert (
        "released them all" in released[0]["message"] and "fits no node" in released[0]["message"]
    )
    assert loser.status["phase"] == "Pending" and loser.status["message"]

    winner.succeed(winner.status["attempt"])
    loser.wait(phase="Running", restarts=0)
    site.cluster.patch("Node", None, "small", {"spec": {"unschedulable": True}})


def test_a_standby_waits_and_takes_over_when_the_leader_falls_silent(site, namespace, tmp_path):
    site.use(**VALUES | {"operator": {"leaseSeconds": 6}})
    leader, standby = site.operator, QuickOperator(site.cluster, tmp_path / "standby").start()
    try:
        until(lambda: standby.health("readyz") == 200)
        job = Handle(site.cluster, site.kubelet, namespace, "relay")
        _, coordinator = job.running()
        assert "Leading" not in standby.log.read_text()
        assert "rljob_operator_leader 0" in standby.metrics()
        assert "rljob_operator_jobs" not in standby.metrics()
        os.kill(leader.process.pid, signal.SIGSTOP)
        coordinator.fields["progress"] = {"step": 3}
        job.wait(step=3, attempt=1)
        assert "Leading" in standby.log.read_text()
        os.kill(leader.process.pid, signal.SIGCONT)
        assert leader.process.wait(60) == 1
    finally:
        leader.process.kill()
        standby.stop()
    assert not site.cluster.get("Lease", NAMESPACE, NAME)["spec"], "a clean stop frees the lease"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_and_frees_the_lease(apply, site, number):
    job = apply(f"signal-{number:d}")
    job.running()
    job.wait(phase="Running")  # so it is polling a trainer
    before = site.operator.log.read_text()
    os.kill(site.operator.process.pid, number)
    assert site.operator.process.wait(20) == 0  # a pod has 30 s
    last_words = site.operator.log.read_text().removeprefix(before)
    assert not re.search("Traceback|ERROR|Unclosed|never awaited", last_words), last_words
    assert not site.cluster.get("Lease", NAMESPACE, NAME)["spec"]


def test_a_listing_has_every_page(control, namespace, monkeypatch):
    names = {f"map-{number}" for number in range(2 * PAGE + 1)}
    for name in names:
        control.create("ConfigMap", namespace, name, {"labels": {"listed": ""}})
    monkeypatch.setenv("KUBECONFIG", control.environment["KUBECONFIG"])

    async def listed():
        kube = await KubeClient.connect(KINDS)
        try:
            return (await kube.list("ConfigMap", namespace, brief=True, labelSelector="listed"))[0]
        finally:
            await kube.close()

    assert sorted(each["metadata"]["name"] for each in asyncio.run(listed())) == sorted(names)
