"""`inference.autoscale` against a real API server."""

from rljob_operator.policies import autoscale
from tests.api.samples import merged
from tests.operator.autoscale.loads import SCALED, crowded, idle
from tests.operator.room.quotas import set_quota


def decisions(job):
    return [
        (event["type"], event["reason"], event["message"])
        for event in job.events()
        if event["reason"].startswith("Scaled")
    ]


def images(job):
    return [pod["spec"]["containers"][0]["image"] for pod in job.live_pods("inference")]


def steps(job, coordinator, step):
    """Waits until the operator has seen the report as it is now."""
    coordinator.fields["progress"] = {"step": step}
    return job.wait(step=step)


def test_replicas_follow_the_load_and_the_choice_outlasts_operator_and_trainer(apply, site):
    job = apply(**SCALED)
    pod, coordinator = job.running()
    spec = job.body["spec"]
    coordinator.fields["load"] = crowded(1)
    job.wait(inference__summary="4/4", autoscale__reason="ScaledUp")

    site.operator.stop()
    site.kubelet.exit(pod, 1, "it crashed")
    site.use()
    _, coordinator = job.running(attempt=2)
    coordinator.fields["load"] = crowded(4)
    job.wait(inference__summary="4/4", autoscale__note=autoscale.AT_MOST)

    coordinator.fields["load"] = idle(4)
    job.wait(inference__summary="1/1", inference__replicas=1)
    assert (job.body["spec"], job.body["metadata"]["generation"]) == (spec, 1)
    job.until(lambda: len(decisions(job)) > 1)
    grew, shrank = decisions(job)
    assert grew[:2] == ("Normal", "ScaledUp") and shrank[:2] == ("Normal", "ScaledDown")
    assert "from 1 to 4 replicas, as the learner waits for inference for 97% of a step" in grew[2]
    assert "from 4 to 1 replicas, as the replicas have time to spare" in shrank[2]


def test_edits_take_effect_at_once_and_a_job_without_pods_starts_over(apply, site):
    job = apply(inference={"replicas": 3}, training={"steps": 1000})
    trainer, coordinator = job.running()
    job.edit(inference={"autoscale": {"maxReplicas": 2}})
    job.wait(inference__summary="2/2", autoscale__reason="ScaledDown")
    job.edit(inference={"autoscale": {"maxReplicas": 4}})
    job.wait_for("SettingsApplied")
    assert job.status["inference"]["summary"] == "2/2"
    site.cluster.run(*f"kubectl scale -n {job.namespace} rljob/job --replicas=1".split())
    job.wait(inference__summary="1/1")
    coordinator.fields["load"] = crowded(1)
    job.wait(inference__summary="4/4")
    assert job.pod("trainer")["metadata"]["uid"] == trainer["metadata"]["uid"]

    job.edit(suspend=True)
    job.wait(phase="Suspended", autoscale={"replicas": 1, "specReplicas": 1, "regrowths": 0})
    job.edit(suspend=False)
    _, coordinator = job.running(attempt=2)
    assert job.status["inference"]["summary"] == "1/1"
    coordinator.fields["load"] = crowded(1)
    job.wait(inference__summary="4/4")
    job.edit(inference={"autoscale": None})
    job.wait(inference__summary="1/1", autoscale=None)


def test_replicas_that_get_no_node_are_no_trouble_and_hold_no_update_up(apply, site, namespace):
    site.cluster.add_node(namespace, gpus=3, taints=[{"key": namespace, "effect": "NoSchedule"}])
    pod = {
        "nodeSelector": {"kubernetes.io/hostname": namespace},
        "tolerations": [{"key": namespace, "operator": "Exists"}],
    }
    wide = {"inference": {"replicas": 2, "autoscale": {"maxReplicas": 64}}}
    job = apply(**merged(SCALED, wide), podTemplate={"spec": pod})
    _, coordinator = job.running()
    job.wait(inference__summary="2/2")
    coordinator.fields["load"] = crowded(2)
    job.wait(inference__summary="2/8")
    job.until(lambda: sum("conditions" in pod["status"] for pod in job.live_pods("inference")) == 8)
    status = steps(job, coordinator, 5)
    assert (status["autoscale"]["replicas"], status["message"]) == (8, "")
    assert status["autoscale"]["note"].startswith("Waiting for 6 of the replicas")
    assert job.condition("Ready")["status"] == "True"
    assert not [event for event in job.events() if event["type"] == "Warning"]

    del coordinator.fields["load"]
    job.edit(inference={"image": "other"})
    job.wait_for("SettingsApplied")
    job.wait(inference__summary="2/2")
    job.until(lambda: images(job) == ["other", "other"])
    assert "hold an update up" in job.status["autoscale"]["message"]


def test_replicas_that_a_quota_refuses_are_no_trouble_and_hold_no_update_up(apply, site, namespace):
    set_quota(site.cluster, namespace, "gpus", {"requests.nvidia.com/gpu": 3})
    job = apply(**SCALED)
    _, coordinator = job.running()
    coordinator.fields["load"] = crowded(1)
    job.wait(inference__summary="2/4")  # which of the three new pods gets the GPU is chance
    assert steps(job, coordinator, 5)["message"] == ""

    del coordinator.fields["load"]
    job.edit(inference={"image": "other"})
    job.wait(autoscale__replicas=2)
    job.until(lambda: images(job) == ["other", "other"])
