"""A trainer of two pods, on two nodes, learns although it loses each kind of pod."""

import json
from statistics import fmean

import pytest

from e2e import jobs
from e2e.chat import check_chat
from e2e.checks import check_history, follow, name_of, steps_go_on
from e2e.kube import read_lines, wait_for

STEPS = 45
KILL_THE_RAYLET = """
import os, pathlib
for program in pathlib.Path("/proc").glob("[0-9]*/comm"):
    if program.read_text().strip() == "raylet":
        os.kill(int(program.parent.name), 9)
"""


@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("tiny_task")
@pytest.mark.parametrize(
    ("evicted", "weights"),
    [
        ("trainer", "LoRA"),
        pytest.param("worker", "LoRA", marks=pytest.mark.soak),
        pytest.param("worker", "Full", marks=pytest.mark.soak),
    ],
)
def test_two_trainer_pods_learn_through_the_loss_of_pods(
    namespace, plugin, tmp_path, evicted, weights
):
    manifest = jobs.tiny("pair")
    spec = manifest["spec"]
    spec["rewards"] = [
        {"name": "high", "function": "placed:high_bytes", "spread": True, "concurrency": 2}
    ]
    spec["rollout"] |= {"promptsPerStep": 4, "samplesPerPrompt": 8}
    spec["training"] |= {"weights": weights, "learningRate": 0.012 if weights == "LoRA" else 0.005}
    spec["trainer"] |= {"replicas": 2, "podTemplate": apart()}
    # More than its neighbours get, since Ray gives a node only 30 seconds to start.
    spec["trainer"]["resources"] = {"requests": {"cpu": "500m"}}
    job = jobs.submit(namespace, manifest)
    check_followed = follow(plugin, job)

    job.wait("a checkpoint", lambda status: status.get("checkpoint"))
    (leader,), (worker,) = job.pods("trainer"), job.pods("worker")
    assert leader["spec"]["nodeName"] != worker["spec"]["nodeName"]
    assert not any("persistentVolumeClaim" in volume for volume in worker["spec"]["volumes"])
    check_chat(job)

    (replica,) = job.pods("inference")
    namespace.kubectl("delete", "pod", name_of(replica))
    assert steps_go_on(job, replicas=1)["attempt"] == 1

    # From here on, only a trainer that stops in good order writes a checkpoint.
    job.patch(checkpoint={"everySteps": 1_000_000})
    namespace.kubectl("exec", name_of(worker), "--", "python", "-c", KILL_THE_RAYLET)
    status = job.wait("a new attempt", lambda status: status["attempt"] == 2)
    assert status["restarts"] == 1
    saved = status["checkpoint"]["step"]
    step = trains_past(job, 2, max(saved + 5, status["step"]))["step"]

    (victim,) = job.pods(evicted)
    evict(namespace, name_of(victim))
    status = job.wait("a new attempt", lambda status: status["attempt"] == 3)
    assert status["checkpoint"]["step"] >= step
    job.patch(training={"steps": max(STEPS, status["checkpoint"]["step"] + 5)})
    status = job.wait_for_phase("Succeeded")
    assert (status["attempt"], status["restarts"]) == (3, 1)
    wait_for("every pod to be released", lambda: not job.pods(), 120)

    folder = job.download(tmp_path / "run")
    check_history(folder, status["step"])
    check_followed(status["step"])
    lines = read_lines(folder / "metrics.jsonl")
    print("rewards:", [round(line["reward"], 2) for line in lines])
    assert fmean(line["reward"] for line in lines[:2]) < 0.65
    assert fmean(line["reward"] for line in lines[-5:]) > 0.8
    assert 0.1 < fmean(line["rewards"]["high/inWorker"] for line in lines) < 0.9
    assert not any(line["unscoredSamples"] for line in lines)


def apart():
    """Only the first attempt must be on two nodes: later, a claim may tie the leader to one."""
    trainers = {"key": "rljob.dev/role", "operator": "In", "values": ["trainer", "worker"]}
    any_attempt = {"matchExpressions": [trainers]}
    first, later = (
        {"topologyKey": "kubernetes.io/hostname", "labelSelector": selector}
        for selector in (any_attempt | {"matchLabels": {"rljob.dev/attempt": "1"}}, any_attempt)
    )
    rules = {
        "requiredDuringSchedulingIgnoredDuringExecution": [first],
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "podAffinityTerm": later}
        ],
    }
    return {"spec": {"affinity": {"podAntiAffinity": rules}}}


def trains_past(job, attempt, step):
    status = job.wait(f"step {step + 1}", lambda status: status["step"] > step)
    assert status["attempt"] == attempt
    return status


def evict(namespace, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{namespace.name}/pods/{pod}/eviction"
    namespace.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction).encode())
