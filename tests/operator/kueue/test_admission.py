"""A job in a Kueue queue, against a real API server. A job of the defaults needs two GPUs."""

import base64
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest

from rljob.api.errors import EXIT_PERMANENT
from rljob_operator.objects import KUEUE
from rljob_operator.workloads import PRIORITY_LABEL, QUEUE_LABEL
from tests.api.samples import AGENT
from tests.operator.cluster import until
from tests.operator.kueue.helpers import label, reasons, waits, workload
from tests.operator.kueue.player import condition, counts, holds
from tests.operator.room.quotas import set_quota


def test_a_job_has_no_pod_until_it_is_admitted_whole_and_then_follows_its_flavor(queue):
    queue.open(reserved=4)
    group = {  # as the first release's manual advised
        "labels": {f"{KUEUE}/pod-group-name": "mine"},
        "annotations": {f"{KUEUE}/pod-group-total-count": "5"},
    }
    job = queue.apply(
        agent=AGENT,
        teacher={"model": "big"},
        trainer={"replicas": 2},
        inference={"replicas": 2},
        podTemplate={"metadata": group},
        activeDeadlineSeconds=3600,
    )
    waits(job, "Inadmissible", "maximum capacity")
    sandboxes = AGENT["sandbox"].get("replicas", 1)
    assert counts(workload(job)) == {
        "trainer": 2,
        "inference": 2,
        "teacher": 1,
        "sandbox": sandboxes,
    }
    assert not any(job.children(kind) for kind in ("Pod", "Job", "StatefulSet", "Deployment"))
    assert job.status["phase"] == "Pending" and "startTime" not in job.status

    queue.resize(reserved=0, spot=5)
    job.running()
    assert job.status["admission"] == {
        "queue": "gpus",
        "workload": workload(job)["metadata"]["name"],
        "admitted": True,
        "clusterQueue": job.namespace,
        "flavors": job.status["admission"]["flavors"],
    }
    assert "spot" in job.status["admission"]["flavors"]
    on_gpus = [
        pod for role in ("trainer", "worker", "inference", "teacher") for pod in job.live_pods(role)
    ]
    assert [pod["spec"]["nodeName"] for pod in on_gpus] == ["spot"] * 5
    for pod in job.live_pods():
        keys = {*pod["metadata"]["labels"], *pod["metadata"]["annotations"]}
        assert keys.isdisjoint({QUEUE_LABEL, *group["labels"], *group["annotations"]})
    job.until(lambda: holds(workload(job), "PodsReady"))
    assert "Admitted" in reasons(job)
    queue.audit.check()


def test_a_preempted_job_saves_steps_aside_and_returns_with_no_restart_counted(queue, site):
    queue.open(reserved=2)
    job = queue.apply(backoffLimit=0)
    job.running()[1].fields["progress"] = {"step": 7}
    site.kubelet.stops = lambda pod: False
    urgent = queue.apply("urgent", priority="urgent")
    waits(job, "Preempted", "saves a checkpoint")
    job.until(lambda: all("deletionTimestamp" in pod["metadata"] for pod in job.live_pods()))
    site.operator.stop()  # it must go on from what the cluster shows
    assert holds(workload(job), "QuotaReserved") and not urgent.live_pods()
    site.use()

    site.kubelet.reset()
    urgent.running()
    waits(job, words="insufficient unused quota")
    assert workload(urgent)["spec"]["priority"] == 100
    assert job.condition("Progressing")["status"] == "True", "an ordinary wait sets off no alert"
    job.wait(phase="Pending", checkpoint__step=7, admission__admitted=False)
    urgent.succeed()
    job.running(attempt=2)
    assert job.status["restarts"] == 0 and "Preempted" in reasons(job)
    queue.audit.check()


def test_the_quota_goes_back_however_a_job_stops(queue, site):
    queue.open(reserved=2)
    job = queue.apply("suspended")
    job.running()
    job.edit(suspend=True)
    failed = queue.apply("failed")
    site.kubelet.exit(failed.running()[0], EXIT_PERMANENT)
    succeeded = queue.apply("succeeded")
    succeeded.succeed()
    job.edit(suspend=False)
    job.running(attempt=2)
    assert not failed.children("Workload") and not succeeded.children("Workload")
    assert "admission" not in failed.status
    queue.audit.check()
    last = queue.apply("last")
    waits(last, words="insufficient unused quota")
    site.cluster.delete("RLJob", job.namespace, job.name)
    last.running()


def test_six_jobs_with_room_for_two_all_finish(queue):
    queue.open(reserved=5)
    jobs = [queue.apply(f"job-{n}") for n in range(6)]

    def running():
        return [job for job in jobs if job.status.get("phase") == "Running"]

    while jobs:
        jobs[0].until(lambda: len(running()) >= min(2, len(jobs)))
        assert [job for job in jobs if job.live_pods()] == running()
        job = running()[0]
        job.succeed()
        jobs.remove(job)
    queue.audit.check()


def test_a_waiting_job_says_what_is_wrong_and_keeps_its_place_when_it_is_mended(queue):
    queue.open(reserved=2)
    job = queue.apply(priority="misspelt", podTemplate={"spec": {"nodeSelectr": {}}})
    waits(job, "Inadmissible", "There is no WorkloadPriorityClass misspelt")
    label(job, {PRIORITY_LABEL: None, QUEUE_LABEL: "absent"})
    waits(job, "ObjectRefused", "nodeSelectr")
    job.edit(podTemplate=None, inference={"replicas": 2})
    waits(job, "Inadmissible", "LocalQueue absent doesn't exist")
    assert job.condition("Progressing")["status"] == "False"
    first = workload(job)["metadata"]["uid"]
    job.edit(inference={"replicas": 1})
    label(job, {QUEUE_LABEL: "gpus", PRIORITY_LABEL: "urgent"})
    job.running()
    assert (workload(job)["metadata"]["uid"], workload(job)["spec"]["priority"]) == (first, 100)


def test_a_job_stops_when_its_workload_is_deactivated_or_deleted(queue, site):
    queue.open(reserved=2)
    job = queue.apply(backoffLimit=0)
    job.running()
    name = workload(job)["metadata"]["name"]
    site.cluster.patch("Workload", job.namespace, name, {"spec": {"active": False}})
    waits(job, "Inadmissible", "deactivated. Set spec.active on Workload")
    assert condition(workload(job), "Requeued")["status"] == "False" and not job.live_pods()
    site.cluster.patch("Workload", job.namespace, name, {"spec": {"active": True}})
    job.running(attempt=2)
    queue.audit.check()
    site.cluster.delete("Workload", job.namespace, name)
    job.running(attempt=3)
    assert holds(workload(job), "Admitted") and job.status["restarts"] == 0


def test_a_job_with_no_label_goes_to_the_default_queue_if_there_is_one(queue, apply):
    free = apply("free")
    free.running()
    queue.open("default", reserved=2)
    job = apply()
    job.running()
    assert job.body["metadata"]["labels"] == {QUEUE_LABEL: "default"}
    assert job.status["admission"]["queue"] == "default"
    assert "admission" not in free.status and not free.children("Workload")
    named = apply("named", podTemplate={"metadata": {"labels": {QUEUE_LABEL: "other"}}})
    named.wait(admission__queue="other")

    label(free, {QUEUE_LABEL: "default"})
    # Kueue suspends its trainer when it next looks at that Job.
    touch = {"metadata": {"annotations": {"seen": "again"}}}
    free.cluster.patch("Job", free.namespace, "free-trainer-1", touch)
    waits(free, words="insufficient unused quota")
    assert not free.live_pods() and free.status["restarts"] == 0


@pytest.fixture
def webhook_that_knows_no_rljob(control, namespace):
    """Kueue's webhook for Jobs, where there is a default queue and RLJob is not a known owner."""

    class Defaulter(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            labels = review["request"]["object"]["metadata"].get("labels", {})
            changes = {"/metadata/labels": labels | {QUEUE_LABEL: "default"}, "/spec/suspend": True}
            patch = [{"op": "add", "path": path, "value": v} for path, v in changes.items()]
            review["response"] = {
                "uid": review.pop("request")["uid"],
                "allowed": True,
                "patchType": "JSONPatch",
                "patch": base64.b64encode(json.dumps(patch).encode()).decode(),
            }
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(review).encode())

    host, tls = urlsplit(control.server).hostname, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(control.folder / "pki/apiserver.crt", control.folder / "pki/apiserver.key")
    with HTTPServer((host, 0), Defaulter) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rule = {"apiGroups": ["batch"], "apiVersions": ["v1"], "resources": ["jobs"]}
        hook = {
            "name": "mjob.kb.io",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "rules": [rule | {"operations": ["CREATE"]}],
            "clientConfig": {
                "url": f"https://{host}:{server.server_port}",
                "caBundle": base64.b64encode(control.ca.read_bytes()).decode(),
            },
        }
        path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
        control.request("POST", path, {"metadata": {"name": namespace}, "webhooks": [hook]})
        probe = ("kubectl", "-n", namespace, "create", "job", "probe", "--image=x", "-oyaml")
        until(lambda: "suspend: true" in control.run(*probe, "--dry-run=server").stdout)
        yield
        control.request("DELETE", f"{path}/{namespace}")
        server.shutdown()


def test_a_kueue_that_does_not_know_rljobs_is_named(queue, apply, webhook_that_knows_no_rljob):
    queue.open("default", reserved=2)
    job, unlabelled = queue.apply(), apply("unlabelled")
    waits(job, "Inadmissible", "add RLJob.v1alpha1.rljob.dev to Kueue's integrations.external")
    assert not job.children("Workload") and not job.children("StatefulSet")
    unlabelled.wait(attempt=1)  # Kueue queues its parts, as it did under the first release
    assert "labels" not in unlabelled.body["metadata"]


def test_an_admitted_job_keeps_its_turn_while_a_resource_quota_is_full(queue, apply, site):
    cluster, namespace = site.cluster, queue.namespace
    set_quota(cluster, namespace, "team", {"pods": 1})
    queue.open(reserved=2)
    job = queue.apply()
    waits(job, "PodRefused", "change the job's resources")
    assert not job.children("Workload"), "it could never use Kueue's quota"
    job.edit(suspend=True)
    set_quota(cluster, namespace, "team", {"pods": 2})
    other = apply("other")
    other.running()
    job.edit(suspend=False)
    waits(job, "PodRefused", "Other pods have the rest")
    first = workload(job)["metadata"]["uid"]
    other.succeed()
    job.running()
    assert workload(job)["metadata"]["uid"] == first
