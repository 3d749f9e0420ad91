"""A job from apply to its end, against a real API server with real controllers."""

from base64 import b64decode

from rljob.api.errors import EXIT_PERMANENT
from rljob.api.manifest import MAX_NAME
from rljob_operator.objects import KINDS
from tests.operator.kubelet import pod_status, terminated, waiting


def test_a_job_runs_shows_its_progress_and_frees_its_pods(apply, site):
    job = apply("n" * MAX_NAME, inference={"replicas": 2})
    pod, coordinator = job.running()
    pace = {"tokensPerSecond": 18400, "stepSeconds": 4.1, "secondsRemaining": 24}
    coordinator.fields["progress"] = {"step": 4, "reward": 0.61, "throughput": pace}
    status = job.wait(step=4)

    kubectl = ("kubectl", f"--namespace={job.namespace}")
    header, row = site.cluster.run(*kubectl, "get", "rljobs").stdout.splitlines()
    assert header.split() == ["NAME", "PHASE", "STEP", "REWARD", "TOKENS/S", "INFERENCE", "AGE"]
    assert row.split()[1:6] == ["Running", "4/10", "0.61", "18400", "2/2"]
    assert status["output"]["location"] == f"s3://bucket/runs/{job.name}-{job.uid[:8]}"
    assert not job.children("PersistentVolumeClaim")
    tokens = site.cluster.get("Secret", job.namespace, status["chat"]["secretName"])["data"]
    assert b64decode(tokens["chat"]).decode() != coordinator.token

    last = coordinator.report(state="Succeeded", progress={"step": 10, "reward": 0.9})
    site.kubelet.exit(pod, 0, last)
    site.cluster.run(*kubectl, "wait", "--for=condition=Complete", f"rljob/{job.name}")
    job.wait(phase="Succeeded", progress="10/10", reward=0.9, inference__summary="0/0")
    job.until(lambda: not job.live_pods() and not job.children("StatefulSet"))
    assert len(job.children("Pod", "trainer")) == 1, "its logs stay"
    assert [event["reason"] for event in job.events()] == ["Started", "Running", "Succeeded"]
    assert "finalizers" not in job.body["metadata"]


def test_a_container_that_never_exits_does_not_keep_the_job_running(apply, site):
    hardened = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    proxy = {"name": "mesh", "image": "mesh", "securityContext": hardened}
    job = apply(podTemplate={"spec": {"containers": [proxy]}})
    pod, coordinator = job.running()
    site.kubelet.exit(pod, 0, coordinator.report(state="Succeeded"), phase="Running")
    job.wait(phase="Succeeded")
    job.until(lambda: not job.live_pods())


def test_suspending_frees_every_pod_and_resuming_starts_a_new_attempt(apply):
    job = apply(backoffLimit=0)
    _, coordinator = job.running()
    coordinator.fields["progress"] = {"step": 7}
    job.edit(suspend=True)
    job.wait_for("Suspended")
    status = job.wait(phase="Suspended", step=7, checkpoint__step=7)
    assert not job.live_pods() and "startTime" not in status
    job.edit(suspend=False)
    job.running(attempt=2)
    assert job.status["restarts"] == 0


def test_a_job_that_is_created_suspended_has_no_children(apply):
    job = apply(suspend=True, storage={"url": None})
    job.wait(phase="Suspended", attempt=0)
    assert not any(job.children(kind) for kind in ("Job", "StatefulSet", "PersistentVolumeClaim"))


def test_evictions_and_deletions_do_not_use_up_the_retries(apply, site):
    job = apply(backoffLimit=0)
    for attempt in (1, 2, 3):
        name = job.running(attempt)[0]["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        site.cluster.request("POST", KINDS["Pod"].path(job.namespace, name) + "/eviction", eviction)
    site.cluster.delete("Pod", job.namespace, job.running(4)[0]["metadata"]["name"])
    job.running(5)
    site.cluster.delete("Job", job.namespace, "job-trainer-5")
    assert job.succeed(6)["restarts"] == 0


def test_crashes_are_retried_up_to_the_limit_and_the_last_words_are_kept(apply, site):
    job = apply(backoffLimit=1)
    site.kubelet.exit(job.running(1)[0], 137, reason="OOMKilled")
    site.kubelet.exit(job.running(2)[0], 1, "Traceback\nZeroDivisionError: division by zero\n")
    failed = job.wait_for("Failed", reason="BackoffLimitExceeded")
    assert failed["message"].endswith("ZeroDivisionError: division by zero")
    job.wait(phase="Failed", attempt=2, restarts=1)
    assert any("OOMKilled" in e["message"] and e["type"] == "Warning" for e in job.events())
    job.until(lambda: not job.live_pods())

    job.wait(observedGeneration=job.edit(backoffLimit=5), phase="Failed", attempt=2)


def test_an_error_that_no_retry_mends_fails_the_job_at_once(apply, site):
    job = apply()
    pod, coordinator = job.running()
    notice = {"reason": "InvalidModel", "message": "org/model is not on the hub"}
    site.kubelet.exit(pod, EXIT_PERMANENT, coordinator.report(state="Failed", notice=notice))
    job.wait_for("Failed", reason="InvalidModel")
    job.wait(message=notice["message"], attempt=1, restarts=0)


def test_a_replica_that_dies_at_every_start_fails_the_job(apply, site):
    site.kubelet.starts = lambda pod: "trainer" in pod["metadata"]["name"]
    job = apply()
    death = terminated(2, "vllm: error: unrecognized arguments: --fast")
    for restarts, reason in (1, "ReplicaCrashed"), (3, "InferenceCrashed"):
        pod = job.pod("inference")
        status = pod_status(pod, restarts=restarts, last=death, vllm=waiting("CrashLoopBackOff"))
        site.kubelet.set(pod, status)
        assert "unrecognized arguments" in job.wait_for("Ready", "False", reason)["message"]
        death = terminated(2, "vllm: error: unrecognized arguments: --fast")
    job.wait(phase="Failed")
    job.until(lambda: not job.live_pods())


def test_the_deadline_fails_a_job_and_its_time_to_live_deletes_it_but_not_its_claim(apply, site):
    job = apply(activeDeadlineSeconds=1, storage={"url": None, "size": "1Gi"})
    job.wait_for("Failed", reason="DeadlineExceeded")
    run = f"job-{job.uid[:8]}"
    assert job.status["output"]["location"] == f"pvc://{run}/{run}"
    job.edit(ttlSecondsAfterFinished=1)
    job.until(lambda: job.body is None)

    again = apply(storage={"url": None})
    assert run not in again.wait(attempt=1)["output"]["location"]
    claims = {claim["metadata"]["name"]: claim for claim in again.children("PersistentVolumeClaim")}
    assert set(claims) == {run, f"job-{again.uid[:8]}"}
    assert "ownerReferences" not in claims[run]["metadata"]


def test_pods_on_a_lost_node_are_replaced_and_two_trainers_never_overlap(apply, site):
    job = apply(backoffLimit=0)
    job.running()
    lost = {pod["metadata"]["uid"]: pod for pod in job.live_pods()}
    site.kubelet.stops = lambda pod: pod["metadata"]["uid"] not in lost
    for pod in lost.values():
        site.kubelet.set(pod, pod_status(pod, ready=True, conditions={"Ready": False}))
    job.wait_for("Progressing", "False", "NodeLost")
    for pod in lost.values():
        site.cluster.delete("Pod", job.namespace, pod["metadata"]["name"], gracePeriodSeconds=1)

    def replaced():
        pods = [p for p in job.live_pods() if p["metadata"].get("deletionGracePeriodSeconds") != 0]
        assert sum("trainer" in pod["metadata"]["name"] for pod in pods) <= 1
        return len(pods) == 2 and not any(pod["metadata"]["uid"] in lost for pod in pods)

    job.until(replaced)
    assert job.succeed(2)["restarts"] == 0


def test_deleted_and_edited_children_come_back(apply, site):
    job = apply()
    job.running()
    site.cluster.delete("StatefulSet", job.namespace, "job-inference")
    site.cluster.delete("ConfigMap", job.namespace, "job-settings")
    site.cluster.patch("Service", job.namespace, "job-chat", {"spec": {"selector": {"x": "y"}}})
    site.cluster.patch("NetworkPolicy", job.namespace, "job-rljob", {"spec": {"ingress": [{}]}})
    job.until(lambda: job.children("StatefulSet") and job.children("ConfigMap"))
    job.until(lambda: "x" not in job.children("Service", "inference")[0]["spec"]["selector"])
    job.until(lambda: len(job.children("NetworkPolicy")[0]["spec"]["ingress"]) == 4)
    job.succeed(1)
