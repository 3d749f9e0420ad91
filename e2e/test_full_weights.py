"""The quickstart with full weights, while its replicas and its trainer come and go."""

import pytest

from e2e import jobs
from e2e.checks import name_of, share_solved, steps_go_on
from e2e.kube import ROOT, read_lines, wait_for


@pytest.mark.soak
@pytest.mark.alone
@pytest.mark.timeout(2400)
def test_full_weights_learn_through_the_loss_of_a_replica_and_the_trainer(
    namespace, plugin, tmp_path
):
    manifest = jobs.quickstart(namespace, "cpu")
    spec = manifest["spec"]
    del spec["lora"]
    spec["training"] = {"weights": "Full", "steps": 1_000_000, "learningRate": 5e-5}
    spec["checkpoint"] = {"keep": 1}
    spec["trainer"]["resources"] = {"requests": {"cpu": "100m"}}
    job = jobs.submit(namespace, manifest)

    steps_go_on(job, replicas=2)
    namespace.kubectl("delete", "pod", f"{job.name}-inference-0")
    job.scale(3)
    status = steps_go_on(job, replicas=3)
    assert status["attempt"] == 1 and all(pod["verified"] for pod in status["inference"]["pods"])

    (trainer,) = job.pods("trainer")
    namespace.kubectl("delete", "pod", name_of(trainer))
    saved = job.wait("a new attempt", lambda status: status["attempt"] == 2)["checkpoint"]["step"]
    assert saved >= status["step"]
    job.patch(training={"steps": (steps := max(saved + 3, 14))})
    assert job.wait_for_phase("Succeeded")["restarts"] == 0
    wait_for("every pod to be released", lambda: not job.pods(), 120)

    plugin("export", job.name, "-o", "model")
    history = read_lines(job.download(tmp_path / "run") / "metrics.jsonl")
    solved = share_solved(tmp_path / "model", ROOT / "examples/quickstart")
    print(f"rewards {[line['reward'] for line in history]}, unseen prompts solved {solved}")
    assert [line["step"] for line in history] == [*range(1, steps + 1)]
    assert max(line["maxStaleness"] for line in history) <= 1
    assert solved > 0.8
