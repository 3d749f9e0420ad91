"""Jobs that cannot work say why and let go, and nothing is left to block a deletion."""

import pytest

from e2e import jobs
from e2e.kube import PATIENCE, RELEASE, SYSTEM, call, condition, light_image, wait_for

pytestmark = pytest.mark.usefixtures("tiny_task")


def test_pods_that_die_at_start_fail_the_job_with_their_last_words(namespace):
    engine, trainer, reward = map(jobs.tiny, ("no-vllm", "no-torch", "no-reward"))
    # None of the three has a vLLM, which would only slow the test down.
    for manifest in (engine, trainer, reward):
        manifest["spec"]["inference"]["image"] = light_image()
    for manifest in (trainer, reward):
        manifest["spec"]["inference"]["podTemplate"] = {"spec": {"nodeSelector": {"no": "node"}}}
    trainer["spec"]["trainer"]["image"] = light_image()
    trainer["spec"]["backoffLimit"] = 1
    reward["spec"]["rewards"][0]["function"] = "rewards:misspelt"
    cases = [
        (jobs.submit(namespace, engine), "InferenceCrashed", "vllm: not found", 1),
        (jobs.submit(namespace, trainer), "BackoffLimitExceeded", "No module named", 2),
        (jobs.submit(namespace, reward), "InvalidReward", "misspelt", 1),
    ]

    for job, reason, words, attempts in cases:
        status = job.wait_for_phase("Failed")
        assert condition(status, "Failed")["reason"] == reason, status
        assert words in status["message"]
        assert status["attempt"] == attempts
        wait_for("every pod to be released", lambda job=job: not job.pods(), 180)


@pytest.mark.alone
@pytest.mark.timeout(2400)  # it waits for the others
def test_a_live_job_outlives_the_chart_and_lets_its_namespace_go(namespace):
    manifest = jobs.tiny("orphan")
    # While vLLM starts, it ignores SIGTERM.
    manifest["spec"]["podTemplate"]["spec"]["terminationGracePeriodSeconds"] = 5
    job = jobs.submit(namespace, manifest)

    def running():
        return {p["metadata"]["uid"] for p in job.pods() if p["status"]["phase"] == "Running"}

    wait_for("both pods to run", lambda: len(running()) == 2)
    before = running()

    call("helm", "uninstall", RELEASE, "--namespace", SYSTEM, "--wait")

    assert job.status["attempt"] == 1
    assert running() == before
    namespace.kubectl("delete", "namespace", namespace.name, f"--timeout={PATIENCE}s")
