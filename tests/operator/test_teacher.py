"""The teacher's pods: how they are built and kept, and what the status says of them."""

import json

import pytest

from rljob.api.live import LIVE, Effect
from rljob.api.status import Status
from rljob.api.wire import TEACHER_PORT
from rljob_operator.builders import inference, network, settings, teacher, trainer
from rljob_operator.changes import changes
from rljob_operator.objects import REVISION
from rljob_operator.plan import decide
from rljob_operator.view import PollResult
from tests.api.samples import AGENT, EDITS, FULL, TEACHER, merged, nested
from tests.operator.kubelet import pod_status, terminated, waiting
from tests.operator.test_diagnosis import blocked
from tests.operator.test_failed_edits import FAILURES
from tests.operator.test_live_changes import uids
from tests.operator.test_sandbox_isolation import secret_keys, selects
from tests.operator.views import UNPLACED, condition, make_job, make_view, report, status_of

AWAY = {"reason": "TeacherUnavailable", "message": "waiting for the teacher"}
LOOPING = FAILURES[-1]["replicas"]


def template(job):
    return teacher.stateful_set(job, job.spec.own_teacher)["spec"]["template"]


def leader(job):
    return trainer.leader_job(job, trainer.Launch(1))["spec"]["template"]


def teacher_flags(job):
    command = leader(job)["spec"]["containers"][0]["command"]
    return [word for word in command if word.startswith("--teacher")]


def test_vllm_is_on_loopback_with_the_teachers_model_and_only_its_sidecar_has_the_token():
    given = TEACHER | {"revision": "abc", "gpus": 2, "args": ["--kv-cache-dtype=$(A)"]}
    model = FULL["model"] | {"trustRemoteCode": True, "maxLength": 99}
    job = make_job({"podDefaults": {"teacher": EDITS["podTemplate"]}}, teacher=given, model=model)
    pod = template(job)
    vllm, sidecar = pod["spec"]["containers"]
    command = vllm["command"]
    assert command[:3] == ["vllm", "serve", "org/teacher"] and command[-1].endswith("=$$(A)")
    wanted = ["--host=127.0.0.1", "--revision=abc", "--max-model-len=99", "--dtype=bfloat16"]
    assert {*wanted, "--tensor-parallel-size=2"} <= set(command)
    assert "lora" not in json.dumps(vllm).lower() and "--trust-remote-code" not in command
    assert vllm["resources"]["limits"] == {"nvidia.com/gpu": 2} and "ports" not in vllm
    assert {"name": "HF_HUB_CACHE", "value": "/cache"} in vllm["env"]
    assert secret_keys(pod) == ["job"] and "RLJOB_TOKEN" in str(sidecar["env"])
    assert pod["metadata"]["labels"]["team"] == "rl"


@pytest.mark.parametrize(("gpus", "images"), [(0, ["gpu", "cpu"]), (1, ["cpu", "gpu"])])
def test_the_teacher_has_its_own_kind_of_image_and_keeps_it(gpus, images):
    spec = {"teacher": TEACHER | {"gpus": gpus}, "inference": {"gpus": 1 - gpus}}
    status = status_of(make_view(make_job(**spec), 0))
    newer = dict.fromkeys(["operator", "trainer", "vllm", "vllmCPU"], "newer")
    job = make_job({"images": newer}, status, **spec)
    pods = inference.stateful_set(job)["spec"]["template"], template(job)
    assert [pod["spec"]["containers"][0]["image"] for pod in pods] == images
    assert ("VLLM_TARGET_DEVICE" in str(pods[1])) == ("nvidia.com" not in str(pods[1])) != gpus


def test_the_trainer_is_told_of_a_teacher_only_if_the_job_runs_it():
    own = make_job(teacher=TEACHER | {"podTemplate": EDITS["podTemplate"]})
    assert teacher_flags(own) == [f"--teacher=http://job-teacher.team.svc:{TEACHER_PORT}/v1"]
    assert settings.settings(own)["spec"]["teacher"] == TEACHER
    outside = make_job(teacher={"baseURL": "http://other/v1"})
    view = make_view(outside, 0)
    view.children.clear()
    assert not teacher_flags(outside) and "job-teacher" not in str(changes(view, decide(view)))


def test_only_the_trainers_pods_may_reach_the_teacher():
    scraper = {"podSelector": {"matchLabels": {"app": "prometheus"}}}
    job = make_job({"metricsFrom": [scraper]}, teacher=TEACHER, agent=AGENT)
    policy = network.network_policy(job)["spec"]
    assert selects(policy["podSelector"], template(job)["metadata"]["labels"])
    port = {"port": TEACHER_PORT}
    rules = [rule for rule in policy["ingress"] if port in rule.get("ports", [port])]
    peers = [peer["podSelector"]["matchLabels"] for rule in rules for peer in rule["from"]]
    assert peers == [job.labels("trainer"), job.labels("worker")]


@pytest.mark.parametrize("mode", ["TimeSlicing", "DRA"])
def test_a_teacher_on_the_cpu_has_no_part_in_a_shared_gpu(mode):
    job = make_job(teacher=TEACHER | {"gpus": 0}, sharedGPU={"mode": mode})
    pod = template(job)
    assert not {"affinity", "resourceClaims"} & pod["spec"].keys() and "claims" not in str(pod)
    if mode == "DRA":
        view = make_view(job, 0, UNPLACED, [UNPLACED])
        assert "'kind': 'ResourceClaim'" in str(changes(view, decide(view)))
    else:
        affinity = leader(job)["spec"]["affinity"]["podAffinity"]
        (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]
        assert selects(term["labelSelector"], job.labels("inference"))
        assert not selects(term["labelSelector"], pod["metadata"]["labels"])


@pytest.mark.parametrize("path", EDITS)
def test_an_edit_replaces_the_teachers_pods_just_if_it_changes_them(path):
    spec = {"teacher": TEACHER, "agent": AGENT, "evaluation": FULL["evaluation"]}
    pods = [template(make_job(**one)) for one in (spec, merged(spec, nested(path, EDITS[path])))]
    old, new = (pod["metadata"]["annotations"].pop(REVISION) for pod in pods)
    rolls = LIVE[path] in (Effect.ROLL_TEACHER, Effect.ROLL_AND_RESTART)
    assert (old != new) == (pods[0] != pods[1]) == rolls


def test_teachers_outlive_a_trainer_follow_edits_and_go_with_the_other_pods(apply, site):
    job = apply(teacher=TEACHER)
    pod, coordinator = job.running()
    coordinator.fields["progress"] = {"step": 1, "teacher": {"kl": 0.5}}
    job.wait(teacher={"kl": 0.5, "ready": 1}, inference__replicas=1)
    (service,) = job.children("Service", "teacher")
    assert service["spec"]["selector"].items() <= job.pod("teacher")["metadata"]["labels"].items()
    first = uids(job.live_pods("teacher"))
    site.kubelet.exit(pod, 1)
    job.running(attempt=2)

    others = uids(job.live_pods()) - first
    job.edit(teacher={"replicas": 2})
    job.wait_for("SettingsApplied")
    assert first < uids(job.live_pods("teacher"))
    site.kubelet.starts = lambda pod: False
    job.edit(teacher={"image": "newer"})
    message = job.wait_for("SettingsApplied", "False")["message"]
    assert "0 of 2 replicas of the teacher" in message
    site.kubelet.reset()
    job.wait_for("SettingsApplied")
    pods = job.live_pods("teacher")
    assert [pod["spec"]["containers"][0]["image"] for pod in pods] == ["newer"] * 2
    assert uids(job.live_pods()) - uids(pods) == others

    job.edit(suspend=True)
    assert job.wait(phase="Suspended")["teacher"]["ready"] == 0
    assert not job.live_pods()
    job.edit(suspend=False)
    job.succeed(attempt=3)
    job.until(
        lambda: not any(map(job.children, ("StatefulSet", "Service"))) and not job.live_pods()
    )


def test_why_no_teacher_starts_is_said_and_a_crash_loop_fails_the_job(apply, site):
    site.kubelet.starts = lambda pod: "teacher" not in pod["metadata"]["name"]
    job = apply(teacher=TEACHER | {"podTemplate": {"spec": {"nodeSelector": {"no": "such"}}}})
    blocked(job, "Unschedulable", "job-teacher-0")
    assert job.condition("Scheduled")["status"] == "False"
    job.edit(teacher={"podTemplate": None})
    job.wait_for("Ready", "False", "ReplicasStarting")
    pod = job.pod("teacher")
    site.kubelet.coordinators[job.pod("trainer")["metadata"]["uid"]].fields["notice"] = AWAY
    blocked(job, "TeacherUnavailable", "waiting for the teacher")

    site.kubelet.set(pod, pod_status(pod, vllm=waiting("ErrImagePull", "denied")))
    blocked(job, "ImagePullFailed", "job-teacher-0", "denied")
    looping = {"last": terminated(1, "no such model"), "vllm": waiting("CrashLoopBackOff")}
    site.kubelet.set(pod, pod_status(pod, restarts=1, **looping))
    blocked(job, "ReplicaCrashed", "job-teacher-0", "no such model")
    looping["last"] = terminated(1, "no such model")
    site.kubelet.set(pod, pod_status(pod, restarts=3, **looping))
    message = job.wait(phase="Failed")["message"]
    assert message.startswith("No teacher can start") and message.endswith("no such model")


@pytest.mark.parametrize(("teachers", "released"), [([UNPLACED], True), ([UNPLACED, {}], False)])
def test_a_job_is_released_if_its_gpus_wait_for_a_teacher(teachers, released):
    waits = {"observedGeneration": 1, "conditions": [condition("Scheduled", False, reason="A")]}
    job = make_job(status=Status.model_validate(waits), teacher=TEACHER)
    status = status_of(make_view(job, 1000, teachers=teachers))
    assert bool(status.retry_time) == released and "lower teacher.replicas" in status.message


@pytest.mark.parametrize(("edit", "phase"), [({}, "Failed"), ({"args": ["--wrong"]}, "Pending")])
def test_an_edit_that_breaks_the_teacher_does_not_fail_the_job(edit, phase):
    stepped = PollResult(report(progress={"step": 1}))
    trained = status_of(make_view(make_job(teacher=TEACHER), 10, poll=stepped))
    job = make_job(status=trained, teacher=TEACHER | edit)
    status = status_of(make_view(job, 1000, teachers=LOOPING))
    assert status.phase == phase and "No teacher can start" in status.message
