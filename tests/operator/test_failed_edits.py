"""An edit that shows its fault only in the new pods costs a job nothing that it has learnt."""

import random
from itertools import product

from rljob.api.live import LIVE, Effect
from rljob_operator.view import PollResult
from tests.api.samples import AGENT, EDITS, FULL, TEACHER, merged, nested
from tests.operator.views import at, condition, exited, make_job, make_view, report, status_of

BASE = {"evaluation": FULL["evaluation"], "agent": AGENT, "teacher": TEACHER}
REFUSAL = {"reason": "OutOfMemory", "message": "it does not fit"}
LOOPING = {
    "name": "vllm",
    "restartCount": 9,
    "state": {"waiting": {"reason": "CrashLoopBackOff"}},
    "lastState": {"terminated": {"exitCode": 1, "startedAt": at(50)}},
}
FAILURES = [
    {"trainer_pod": exited(78, report(state="Failed", notice=REFUSAL).model_dump_json())},
    {"trainer_pod": exited(1), "restarts": 3},
    {
        "replicas": [
            {"status": {"conditions": [condition("Ready", False)], "containerStatuses": [LOOPING]}}
        ]
    },
]


def trained():
    return status_of(make_view(make_job(**BASE), 10, poll=PollResult(report(progress={"step": 1}))))


def test_no_failure_ends_a_job_before_a_step_has_proved_its_edit():
    rng, status = random.Random(15), trained()
    paths = [path for path, effect in LIVE.items() if effect is not Effect.OPERATOR]
    for path, failure in product(paths, FAILURES):
        edit = BASE
        for one in path, *rng.sample(paths, rng.randrange(3)):
            edit = merged(edit, nested(one, EDITS[one]))
        after = status_of(make_view(make_job(status=status, **edit), 1000, **failure))
        assert (after.phase, after.restarts) == ("Pending", 0), path
        assert "Undo or mend the edit" in after.message


def test_without_an_edit_the_same_failures_end_it():
    for failure, scale in product(FAILURES, ({}, {"inference": {"replicas": 3}})):
        job = make_job(status=trained(), **BASE, **scale)
        assert status_of(make_view(job, 1000, **failure)).phase == "Failed"


def edited(status, seconds=100, step=1, failure=None, **edit):
    """The next status of a job whose pods have the edit."""
    job = make_job(status=status, **BASE, **edit)
    poll = PollResult(report(progress={"step": step}))
    return status_of(make_view(job, seconds, poll=poll, **failure or {}))


def test_an_edit_that_is_undone_too_late_costs_only_an_attempt():
    status = edited(trained(), inference={"args": ["--kv-cache-dtype=fp8"]})
    status = edited(status, failure=FAILURES[0])
    assert (status.phase, status.edits.failed_generation) == ("Pending", 0)
    assert not status.edits.untried


def test_a_step_proves_an_edit_though_a_replica_is_missing():
    edit = {"inference": {"replicas": 3}, "checkpoint": {"keep": 7}}
    status = edited(edited(trained(), **edit), step=2, **edit)
    assert edited(status, failure=FAILURES[0], **edit).phase == "Failed"


def test_a_job_that_trained_under_an_older_operator_is_spared_too():
    status = edited(trained().model_copy(update={"edits": None}))
    assert edited(status, failure=FAILURES[0], trainer={"image": "bad"}).phase == "Pending"


def test_the_refusal_of_another_edit_leaves_replay_on(apply):
    job = apply(routerReplay={"enabled": True})
    job.running()[1].refuses = lambda spec: spec.trainer.shard_model and REFUSAL
    job.edit(trainer={"shardModel": True})
    job.wait_for("SettingsApplied", "False", "SettingsRefused")
    job.edit(suspend=True)
    job.wait_for("Suspended")
    job.edit(suspend=False)
    assert "--routing" in str(job.pod("inference")["spec"])


def step(job, coordinator, number):
    job.wait_for("SettingsApplied")
    coordinator.fields["progress"] = {"step": number}
    job.wait(step=number)


def test_a_job_waits_without_pods_for_its_edit_to_be_undone(apply, site):
    job = apply(backoffLimit=0)
    step(job, job.running()[1], 1)
    site.kubelet.starts = lambda pod: pod["spec"]["containers"][0]["image"] != "bad"
    for attempt, code in (2, 78), (4, 1):
        job.edit(trainer={"image": "bad"})
        job.wait(attempt=attempt)
        last = report(attempt=attempt, state="Failed", notice=REFUSAL)
        site.kubelet.exit(job.pod("trainer"), code, last.model_dump_json())
        assert "it does not fit" in job.wait_for("Progressing", "False", "EditFailed")["message"]
        job.until(lambda: not job.children("Pod"))
        assert (job.status["phase"], job.status["attempt"]) == ("Pending", attempt)

        job.edit(trainer={"image": None})
        step(job, job.running(attempt + 1)[1], attempt)
    assert job.status["restarts"] == 0
    assert "EditFailed" in [event["reason"] for event in job.events()]

    job.edit(trainer={"image": "good"})
    pod, coordinator = job.running(6)
    step(job, coordinator, 9)
    site.kubelet.exit(pod, 78, coordinator.report(state="Failed", notice=REFUSAL))
    job.wait(phase="Failed")


def test_a_trainer_is_not_stopped_for_an_edit_that_it_refuses(apply):
    job = apply()
    pod, coordinator = job.running()
    coordinator.refuses = lambda spec: spec.trainer.shard_model and REFUSAL
    job.edit(trainer={"shardModel": True})
    job.wait_for("SettingsApplied", "False", "SettingsRefused")
    job.edit(trainer={"shardModel": False})
    job.wait_for("SettingsApplied")
    assert job.pod("trainer")["metadata"]["uid"] == pod["metadata"]["uid"]
