"""A job learns from demonstrations with no replicas, and then from a teacher that it loses."""

import pytest

from e2e import jobs
from e2e.checks import check_history, name_of, steps_go_on
from e2e.kube import condition, read_lines, wait_for

SUPERVISED_STEPS = 6


@pytest.mark.soak
@pytest.mark.usefixtures("tiny_task")
def test_a_warm_start_and_then_a_teacher_whose_pod_is_deleted(namespace, plugin, tmp_path):
    manifest = jobs.tiny("taught")
    demonstrations = {"source": "demonstrations.jsonl"}
    manifest["spec"] |= {
        "warmStart": {"dataset": demonstrations, "steps": SUPERVISED_STEPS, "batchSize": 2},
        "teacher": {"model": "/model", "gpus": 0},
        "backoffLimit": 0,
    }
    job = jobs.submit(namespace, manifest)

    wait_until_replicas_are_wanted(job)
    assert steps_go_on(job, replicas=1)["teacher"]["ready"] == 1
    assert "vLLM is ready" in plugin("logs", job.name, "--role=teacher", "-c", "sidecar")

    (teacher,) = job.pods("teacher")
    namespace.kubectl("delete", "pod", name_of(teacher), "--wait=false")
    job.wait(
        "word of the wait",
        lambda status: condition(status, "Progressing").get("reason") == "TeacherUnavailable",
    )
    steps_go_on(job, replicas=1)
    assert job.pods("teacher")[0]["metadata"]["uid"] != teacher["metadata"]["uid"]

    job.patch(training={"steps": max(job.status["step"] + 5, 40)})
    status = job.wait_for_phase("Succeeded")
    wait_for("every pod to be released", lambda: not job.pods(), 120)
    assert (status["attempt"], status["restarts"]) == (1, 0)
    assert status["warmStart"]["step"] == SUPERVISED_STEPS and "kl" in status["teacher"]
    folder = job.download(tmp_path / "run")
    check_history(folder, status["step"])
    assert not any(line["skipped"] for line in read_lines(folder / "outcomes.jsonl"))
    assert all(step["teacherKL"] is not None for step in read_lines(folder / "metrics.jsonl"))
    assert len(read_lines(folder / "warmstart.jsonl")) == SUPERVISED_STEPS


def wait_until_replicas_are_wanted(job):
    """No pod of vLLM may come while the trainer starts and makes its first supervised step."""
    job.wait("a pod of vLLM", lambda _: job.pods("inference") or job.pods("teacher"))
    # The operator scales the replicas and then writes the status, in one pass.
    warm_start = wait_for(
        "the status to want it",
        lambda: (found := job.status.get("warmStart", {})).get("replicasWanted") and found,
        seconds=5,
    )
    assert warm_start["step"] >= 1
