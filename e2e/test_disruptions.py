"""One real run lives through everything that a cluster does to it."""

import os
import shutil

import pytest

from e2e import jobs
from e2e.checks import check_history, follow, name_of, steps_go_on
from e2e.kube import CHART, call, idle_container, install_chart, wait_for

LOST_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


@pytest.mark.soak
@pytest.mark.alone
@pytest.mark.timeout(2400)
@pytest.mark.usefixtures("tiny_task")
def test_a_run_survives_every_disruption(system, namespace, plugin, tmp_path):
    manifest = jobs.tiny("survivor")
    spec = manifest["spec"]
    spec["backoffLimit"] = 0  # none of this may count as a crash
    spec["inference"] |= {"image": "localhost/no-such-image:1", "podTemplate": jobs.spread()}
    pod = spec["podTemplate"]["spec"]
    pod["containers"].append(idle_container("mesh-proxy"))  # it never exits by itself
    pod["terminationGracePeriodSeconds"] = 15
    pod["tolerations"] = [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0}
        for key in LOST_NODE_TAINTS
    ]
    job = jobs.submit(namespace, manifest)
    check_followed = follow(plugin, job)

    mend_the_image(job)
    job.scale(3)
    remove_and_upgrade_the_operator(job, system, tmp_path)
    steps_go_on(job, replicas=3)
    delete_a_replica_and_the_trainer(job)
    lose_a_node(job)
    job.scale(1)
    wait_for("one replica", lambda: len(job.pods("inference")) == 1)
    steps_go_on(job, replicas=1)
    suspend_and_resume(job)

    namespace.kubectl("wait", "nodes", "--all", "--for=condition=Ready", "--timeout=300s")
    job.patch(training={"steps": job.status["step"] + 20})
    status = job.wait_for_phase("Succeeded")
    wait_for("every pod to be released", lambda: not job.pods(), 120)
    assert status["restarts"] == 0
    check_history(job.download(tmp_path / "run"), status["step"])
    check_followed(status["step"])


def identities(pods):
    return {
        (pod["metadata"]["uid"], container["containerID"])
        for pod in pods
        for container in pod["status"].get("containerStatuses", [])
        if container["ready"]
    }


def mend_the_image(job):
    job.wait("word of the bad image", lambda status: "no-such-image" in status.get("message", ""))
    job.patch(inference={"image": None})
    steps_go_on(job, replicas=1)


def remove_and_upgrade_the_operator(job, system, tmp_path):
    before = identities(job.pods())
    (trainer,) = job.pods("trainer")
    history = f"/storage/{job.claim_and_folder[1]}/metrics.jsonl"

    def steps_on_disk():
        return job.namespace.kubectl("exec", name_of(trainer), "--", "cat", history).count("\n")

    system.kubectl("delete", "deployment", "--all", "--cascade=foreground")
    assert not system.list("pods")
    shown, done = job.status["step"], steps_on_disk()
    wait_for("steps with no operator", lambda: steps_on_disk() >= done + 5)
    assert job.status["step"] == shown

    # The next release has one more field, and other defaults for pods.
    chart = shutil.copytree(CHART, tmp_path / "chart")
    crd = chart / "templates/crd.yaml"
    head, field, tail = crd.read_text().partition(" " * 14 + "backoffLimit:\n")
    crd.write_text(head + " " * 14 + "newField: {type: string}\n" + field + tail)
    install_chart("--set=podDefaults.all.metadata.labels.release=next", chart=chart)
    job.wait("the status to catch up", lambda status: status["step"] >= done + 5)
    job.patch(newField="kept")
    assert job.namespace.get("rljob", job.name)["spec"]["newField"] == "kept"
    job.patch(newField=None)
    steps_go_on(job)
    assert before <= identities(job.pods())


def delete_a_replica_and_the_trainer(job):
    attempt = job.status["attempt"]
    job.namespace.kubectl("delete", "pod", f"{job.name}-inference-0")
    assert steps_go_on(job)["attempt"] == attempt

    (trainer,) = job.pods("trainer")
    job.namespace.kubectl("delete", "pod", name_of(trainer))
    job.wait("a new attempt", lambda status: status["attempt"] == attempt + 1)
    steps_go_on(job, replicas=3)


def lose_a_node(job):
    """The node is cut off but runs on. Where it can, its trainer goes on writing to the claim."""
    if not (command := os.environ.get("E2E_NODE_COMMAND")):
        pytest.skip("E2E_NODE_COMMAND is not set, so no node can be lost")
    (trainer,) = job.pods("trainer")
    node = trainer["spec"]["nodeName"]
    volume = job.namespace.get("pvc", job.claim_and_folder[0])["spec"]["volumeName"]
    if "nodeAffinity" in job.namespace.get("pv", volume)["spec"]:  # the trainer could not move
        node = min({pod["spec"]["nodeName"] for pod in job.pods("inference")} - {node})

    def pods_there():
        return [pod for pod in job.pods() if pod["spec"].get("nodeName") == node]

    assert pods_there()
    call(command, "cut", node)
    try:
        wait_for(f"the pods of {node} to be given up", lambda: not pods_there())
        steps_go_on(job, replicas=3)
    finally:
        call(command, "mend", node)

    def heartbeat():
        lease = ("lease", node, "--namespace=kube-node-lease")
        return job.namespace.kubectl("get", *lease, "--output=jsonpath={.spec.renewTime}")

    # It may be Ready before its heartbeat is back, and would then be given up once more.
    last = heartbeat()
    wait_for(f"the heartbeat of {node}", lambda: heartbeat() != last)

    def is_tainted():
        taints = job.namespace.get("node", node)["spec"].get("taints", [])
        return any(taint["key"] in LOST_NODE_TAINTS for taint in taints)

    # Its NoExecute taint goes last. Until then our pods may be placed there, and are evicted.
    wait_for(f"{node} to lose its taints", lambda: not is_tainted())


def suspend_and_resume(job):
    step = job.status["step"]
    job.patch(suspend=True)
    wait_for("every pod to be released", lambda: not job.pods())
    status = job.wait(
        "a checkpoint of the last step",
        lambda status: status["phase"] == "Suspended" and status["checkpoint"]["step"] >= step,
    )
    job.patch(suspend=False)
    assert steps_go_on(job, replicas=1)["attempt"] == status["attempt"] + 1
