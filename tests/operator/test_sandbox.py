"""The life of a job's sandbox pods, and what its status says of them."""

import pytest

from rljob.api.status import Status
from rljob_operator.changes import changes
from rljob_operator.plan import decide
from rljob_operator.view import PollResult
from tests.api.samples import AGENT, merged
from tests.operator.kubelet import pod_status, terminated, waiting
from tests.operator.room.quotas import set_quota
from tests.operator.test_diagnosis import blocked
from tests.operator.test_live_changes import uids
from tests.operator.views import UNPLACED, condition, make_job, make_view, report, status_of

NO_SANDBOXES = {"reason": "NoSandboxes", "message": "no sandbox has called in"}


def agent(**sandbox):
    return merged(AGENT, {"sandbox": sandbox})


def is_sandbox(pod):
    return pod["metadata"]["labels"]["rljob.dev/role"] == "sandbox"


def test_sandboxes_outlive_a_trainer_and_go_with_the_other_pods(apply, site):
    job = apply(agent=agent(replicas=2))
    trainer, coordinator = job.running()
    job.wait_for("SettingsApplied")
    episodes = {"running": 5, "waiting": 1, "sandboxes": 2}
    coordinator.fields["progress"] = {"step": 1, "agent": episodes}
    assert job.wait(agent=episodes)["inference"]["replicas"] == 1
    before = uids(job.live_pods("sandbox"))
    site.kubelet.exit(trainer, 1)
    _, coordinator = job.running(attempt=2)
    assert uids(job.live_pods("sandbox")) == before and len(before) == 2

    coordinator.fields["progress"] = {"step": 2, "agent": episodes}
    job.wait(step=2, agent=episodes)
    job.edit(suspend=True)
    assert "agent" not in job.wait(phase="Suspended")
    assert not job.live_pods() and not job.children("Deployment")

    job.edit(suspend=False)
    trainer, coordinator = job.running(attempt=3)
    last = coordinator.report(state="Succeeded", progress={"step": 10, "agent": episodes})
    site.kubelet.exit(trainer, 0, last)
    assert "agent" not in job.wait(phase="Succeeded")
    job.until(lambda: not job.live_pods() and not job.children("Deployment"))


def test_edits_scale_and_replace_the_sandboxes_alone(apply, site):
    job = apply(agent=AGENT)
    _, coordinator = job.running()
    first = uids(job.live_pods("sandbox"))
    others = uids(job.live_pods()) - first
    job.edit(agent={"sandbox": {"replicas": 2}})
    job.wait_for("SettingsApplied")
    assert first < uids(job.live_pods("sandbox"))
    assert coordinator.settings.spec.agent.sandbox.replicas == 2

    site.kubelet.starts = lambda pod: False
    job.edit(agent={"sandbox": {"image": "newer"}})
    assert "0 of 2 sandboxes" in job.wait_for("SettingsApplied", "False")["message"]
    site.kubelet.reset()
    job.wait_for("SettingsApplied")
    pods = job.until(lambda: len(pods := job.live_pods("sandbox")) == 2 and pods)
    assert {pod["spec"]["containers"][0]["image"] for pod in pods} == {"newer"}
    assert uids(job.live_pods()) - uids(pods) == others

    site.proxy.writes.clear()
    job.wait(observedGeneration=job.edit(backoffLimit=9))
    assert not [w for w in site.proxy.writes if "deployments" in w[1] or "networkpol" in w[1]]


def test_what_the_cluster_refuses_is_named_and_can_be_mended(apply, site, namespace):
    job = apply(agent=agent(podTemplate={"spec": {"nodeSelecter": {}}}))
    blocked(job, "ObjectRefused", "Deployment job-sandbox", "nodeSelecter")
    assert not job.children("Pod")

    def edit(spec, **more):
        job.edit(agent={"sandbox": {"podTemplate": {"spec": spec}, **more}})

    edit({"nodeSelecter": None, "securityContext": {"runAsUser": 0}})
    blocked(job, "PodRefused", "sandbox pods", "runAsUser=0", "agent.sandbox.podTemplate")
    edit({"securityContext": None, "nodeSelector": {"no": "such"}})
    blocked(job, "Unschedulable", "job-sandbox-", "podTemplate of agent.sandbox")
    edit({"nodeSelector": None})
    job.running()

    set_quota(site.cluster, namespace, "pods", {"pods": 3})
    job.edit(agent={"sandbox": {"replicas": 2}})
    assert "Raise the quota" in job.wait_for("Ready", "False", "PodRefused")["message"]
    assert job.condition("Progressing")["status"] == "True"  # one sandbox is enough to train


def test_why_no_sandbox_starts_is_said_in_place_of_the_trainers_wait(apply, site):
    site.kubelet.starts = lambda pod: not is_sandbox(pod)
    job = apply(agent=AGENT)
    _, coordinator = job.running()
    coordinator.fields["notice"] = NO_SANDBOXES
    blocked(job, "NoSandboxes", "called in")
    pod, looping = job.pod("sandbox"), waiting("CrashLoopBackOff")
    runc = 'exec: "python3": executable file not found in $PATH'
    crun = "executable file `python3` not found in $PATH"
    for state, last, reason, words in [
        (looping, terminated(128, runc, "StartError"), "SandboxCrashed", "agent has no python3"),
        (waiting("ErrImagePull", "denied"), None, "ImagePullFailed", "the image agent"),
        (waiting("CreateContainerError", crun), None, "SandboxCrashed", "agent has no python3"),
        (looping, terminated(1, "SyntaxError: :="), "SandboxCrashed", "SyntaxError: :=. agent"),
        (looping, terminated(137, reason="OOMKilled"), "OOMKilled", "lower agent.concurrency"),
        (looping, terminated(0, reason="Completed"), "NoSandboxes", "called in"),
    ]:
        status = pod_status(pod, restarts=9, last=last, sandbox=state)
        site.kubelet.set(pod, status)
        blocked(job, reason, words)
    site.kubelet.start(pod)
    coordinator.fields["notice"] = None
    job.wait(phase="Running", attempt=1, message="")


def test_evicted_sandboxes_are_replaced_and_do_not_pile_up(apply, site):
    job = apply(agent=AGENT)
    for _ in range(3):
        pod = job.until(lambda: [p for p in job.live_pods("sandbox") if "podIP" in p["status"]])[0]
        site.kubelet.set(pod, {"phase": "Failed", "reason": "Evicted"})

    def phases():
        return sorted(pod["status"]["phase"] for pod in job.children("Pod", "sandbox"))

    job.until(lambda: phases() == ["Failed", "Running"])


@pytest.mark.parametrize(
    ("pods", "released"),
    [
        ({"sandboxes": [UNPLACED]}, True),
        ({"sandboxes": [UNPLACED, {"status": {"phase": "Failed"}}]}, True),
        ({"sandboxes": [UNPLACED, {}]}, False),
        ({"trainer_pod": UNPLACED, "replicas": [UNPLACED]}, True),
    ],
    ids=["GPUs idle", "and one evicted", "one sandbox is enough", "only a sandbox has a node"],
)
def test_a_job_is_released_if_its_gpus_and_its_sandboxes_wait_for_each_other(pods, released):
    waits = {"observedGeneration": 1, "conditions": [condition("Scheduled", False, reason="A")]}
    job = make_job(status=Status.model_validate(waits), agent=AGENT)
    status = status_of(make_view(job, 1000, **pods))
    assert bool(status.retry_time) == released
    unplaced = "trainer" if "trainer_pod" in pods else "sandbox-0"
    assert not released or f"Pod {unplaced} fits no node" in status.message


def test_a_running_sandbox_is_no_sign_that_the_shared_gpus_claim_exists():
    job = make_job(agent=AGENT, sharedGPU={"mode": "DRA"})
    view = make_view(job, 0, UNPLACED, [UNPLACED])
    assert "'kind': 'ResourceClaim'" in str(changes(view, decide(view)))


def test_a_step_proves_an_edit_only_once_the_sandboxes_have_it():
    def after(status, step, image, **pods):
        job, poll = (
            make_job(status=status, agent=agent(image=image)),
            report(progress={"step": step}),
        )
        return status_of(make_view(job, 10, poll=PollResult(poll), **pods))

    old = {"metadata": {"annotations": {"rljob.dev/revision": "old"}}}
    rolling = after(after(None, 1, "first"), 2, "second", sandboxes=[{}, old])
    assert rolling.edits.untried
    assert not after(rolling, 3, "second").edits.untried
