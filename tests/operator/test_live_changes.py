"""Edits of a running job."""

from rljob.api.live import LIVE, Effect
from rljob_operator.objects import dig
from tests.api.samples import AGENT, EDITS, FULL, merged, nested
from tests.operator.kubelet import pod_status, waiting
from tests.operator.process import NAME, NAMESPACE

REPLAY_FLAG = "--enable-return-routed-experts"


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


def replays(pod):
    vllm, sidecar = pod["spec"]["containers"]
    assert (REPLAY_FLAG in vllm["command"]) == ("--routing" in sidecar["command"])
    return REPLAY_FLAG in vllm["command"]


def test_settings_reach_the_trainer_and_restart_nothing(apply):
    job = apply(evaluation=FULL["evaluation"], agent=AGENT)
    _, coordinator = job.running()
    before, edit = uids(job.live_pods()), {}
    paths = [path for path, effect in LIVE.items() if effect in (Effect.SETTINGS, Effect.SLOTS)]
    for path in paths:
        edit = merged(edit, nested(path, EDITS[path]))
    coordinator.fields["applying"] = {"reason": "Propagating", "message": "0 of 1 replicas"}
    job.edit(**edit)
    job.wait_for("SettingsApplied", "False", "Propagating")
    received = coordinator.settings.spec.to_dict()
    assert {p: dig(received, *p.split(".")) for p in paths} == {p: EDITS[p] for p in paths}
    del coordinator.fields["applying"]
    job.wait_for("SettingsApplied")
    assert uids(job.live_pods()) == before


def test_scaling_adds_and_removes_replicas_and_serves_an_autoscaler(apply, site):
    job = apply()
    _, coordinator = job.running()
    before = uids(job.live_pods())
    for replicas in (3, 1):
        command = f"kubectl scale -n {job.namespace} rljob/job --replicas={replicas}"
        site.cluster.run(*command.split())
        job.wait_for("SettingsApplied")
        assert job.status["inference"]["summary"] == f"{replicas}/{replicas}"
        assert coordinator.settings.spec.inference.replicas == replicas
        path = f"/apis/rljob.dev/v1alpha1/namespaces/{job.namespace}/rljobs/job/scale"
        scale = site.cluster.request("GET", path)["status"]
        selected = site.cluster.list("Pod", job.namespace, labelSelector=scale["selector"])
        assert len(selected) == scale["replicas"] == replicas
    assert uids(job.live_pods()) == before


def test_turning_replay_on_rolls_one_replica_at_a_time_and_says_so(apply, site):
    job = apply(inference={"replicas": 3})
    trainer, _ = job.running()
    site.kubelet.starts = lambda pod: False
    job.edit(routerReplay={"enabled": True})
    for done in range(3):

        def replacement():
            pods = job.live_pods("inference")
            new = [p for p in pods if "nodeName" in p["spec"] and "podIP" not in p["status"]]
            return new and (new, pods)

        new, pods = job.until(replacement)
        assert len(new) == 1 and len(pods) == 3 and sum(map(replays, pods)) == done + 1
        job.until(lambda n=done: f"{n} of 3" in job.condition("SettingsApplied").get("message", ""))
        assert job.condition("SettingsApplied")["status"] == "False"
        assert job.status["phase"] == "Running"
        site.kubelet.start(new[0])
    job.wait_for("SettingsApplied")
    assert uids(job.live_pods("trainer")) == uids([trainer])

    site.kubelet.reset()
    job.edit(routerReplay={"enabled": False})
    job.wait_for("SettingsApplied")
    assert not any(map(replays, job.live_pods("inference")))


def test_an_edit_that_the_trainer_refuses_reaches_no_pod(apply, site):
    job = apply()
    _, coordinator = job.running()
    dense = {"reason": "InvalidModel", "message": "the model has no experts"}
    refuses = coordinator.refuses = lambda spec: spec.router_replay.enabled and dense
    before = uids(job.live_pods("inference"))
    job.edit(routerReplay={"enabled": True})
    job.wait_for("SettingsApplied", "False", "SettingsRefused")
    assert "no experts" in job.status["message"]
    assert job.condition("Progressing")["status"] == "True"

    site.kubelet.starts = lambda pod: False
    site.cluster.delete("Job", job.namespace, "job-trainer-1")
    job.wait(attempt=2)
    successor = job.pod("trainer")
    site.kubelet.start(successor, state="Starting", progress={"step": 5})
    job.wait(step=5)
    coordinator = site.kubelet.coordinators[successor["metadata"]["uid"]]
    assert not coordinator.settings.spec.router_replay.enabled
    assert job.condition("SettingsApplied")["reason"] == "SettingsRefused"

    coordinator.refuses, coordinator.fields["state"] = refuses, "Running"
    job.edit(routerReplay={"enabled": False})
    job.wait_for("SettingsApplied")
    assert uids(job.live_pods("inference")) == before
    job.wait(message="")


def test_a_refused_edit_stays_refused_through_a_suspension(apply, site):
    job = apply()
    _, coordinator = job.running()
    coordinator.refuses = lambda spec: {"reason": "InvalidModel", "message": "no experts"}
    job.edit(routerReplay={"enabled": True})
    job.wait_for("SettingsApplied", "False", "SettingsRefused")
    job.edit(suspend=True)
    job.wait_for("Suspended")
    site.kubelet.starts = lambda pod: False
    job.edit(suspend=False)
    assert not replays(job.pod("inference"))
    assert "routerReplay" not in job.children("ConfigMap")[0]["data"]["settings.json"]
    job.wait_for("SettingsApplied", "False", "SettingsRefused")


def test_mending_bad_images_replaces_the_broken_pods(apply, site):
    site.kubelet.starts = lambda pod: pod["spec"]["containers"][0]["image"] != "typo"
    job = apply(
        inference={"image": "typo", "replicas": 2}, trainer={"image": "typo"}, backoffLimit=0
    )
    for index in (0, 1):
        pod = job.pod("inference", index)
        site.kubelet.set(pod, pod_status(pod, "Pending", vllm=waiting("ErrImagePull", "not found")))
    assert "typo" in job.wait_for("Progressing", "False", "ImagePullFailed")["message"]
    job.edit(inference={"image": "good"}, trainer={"image": "good"})
    job.running(attempt=2)
    job.wait_for("SettingsApplied")
    job.wait(message="", restarts=0)


def test_a_pod_template_that_the_api_server_refuses_leaves_the_run_alone(apply):
    job = apply()
    job.running()
    before = uids(job.live_pods())
    job.edit(podTemplate={"spec": {"nodeSelektor": {"a": "b"}}})
    assert "nodeSelektor" in job.wait_for("SettingsApplied", "False", "ObjectRefused")["message"]
    job.edit(podTemplate={"spec": {"nodeSelektor": None, "containers": "vllm"}})
    refused = job.wait_for("SettingsApplied", "False", "InvalidPodTemplate")
    assert "podTemplate.spec.containers must be a list" in refused["message"]
    job.edit(podTemplate=None)
    job.wait_for("SettingsApplied")
    assert uids(job.live_pods()) == before


def test_losing_the_operators_key_gives_a_running_job_new_tokens(apply, site):
    job = apply(backoffLimit=0)
    _, before = job.running()
    site.operator.stop()
    site.cluster.delete("Secret", NAMESPACE, f"{NAME}-key")
    site.operator.start()
    _, after = job.running(attempt=2)
    assert after.token != before.token

    def rolled():
        secret = job.status["chat"]["secretName"]
        return [secret in str(pod["spec"]) for pod in job.live_pods("inference")] == [True]

    job.until(rolled)
