"""The chart, as a real API server takes it."""

import json

import pytest
import yaml
from lupa.lua51 import LuaRuntime

from rljob_operator.builders import sandbox, trainer
from tests.api.samples import AGENT
from tests.operator.cluster import ROOT, until
from tests.operator.jobs import Handle
from tests.operator.process import NAME, NAMESPACE
from tests.operator.views import make_job

CHART = ROOT / "charts/rljob"
ACCOUNT = f"system:serviceaccount:{NAMESPACE}:{NAME}"


def may(cluster, user, verb, resource, namespace="default", group="", **more):
    attributes = {"verb": verb, "resource": resource, "namespace": namespace, "group": group}
    review = {"spec": {"user": user, "resourceAttributes": attributes | more}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return cluster.request("POST", path, review)["status"]["allowed"]


def token_with_role(cluster, namespace, role, *also):
    """A new account's token, once it may list RLJobs and `also`, each a resource and its group."""
    cluster.create("ServiceAccount", namespace, role)
    cluster.bind(namespace, role, {"kind": "ServiceAccount", "name": role})
    user, rights = f"system:serviceaccount:{namespace}:{role}", [("rljobs", "rljob.dev"), *also]
    until(lambda: all(may(cluster, user, "list", r, namespace, g) for r, g in rights))
    return cluster.token(namespace, role)


def render(cluster, *flags):
    text = cluster.run("helm", "template", "rljob", CHART, *flags).stdout
    return [document for document in yaml.load_all(text, yaml.CSafeLoader) if document]


def test_the_operator_can_read_no_secret_but_its_own_key(site):
    site.use()
    for namespace in ("default", NAMESPACE):
        for verb in ("get", "list", "watch", "update", "patch", "delete"):
            assert not may(site.cluster, ACCOUNT, verb, "secrets", namespace, name="other")
    assert may(site.cluster, ACCOUNT, "get", "secrets", NAMESPACE, name=f"{NAME}-key")
    assert not may(site.cluster, ACCOUNT, "create", "pods", subresource="exec")
    assert not may(site.cluster, ACCOUNT, "delete", "persistentvolumeclaims")


def test_viewers_and_editors_get_rljobs_but_not_their_status(control, namespace):
    for role in ("view", "edit"):
        control.bind(namespace, role, {"kind": "User", "name": role})

    def allowed(user, verb, **more):
        return may(control, user, verb, "rljobs", namespace, "rljob.dev", **more)

    until(lambda: allowed("view", "list") and allowed("edit", "create") and allowed("edit", "get"))
    assert allowed("edit", "patch", subresource="scale")
    assert not allowed("view", "create")
    assert not allowed("edit", "update", subresource="status")


def test_the_operators_pod_meets_the_restricted_profile(control, namespace):
    flags = ("--set=imagePullSecrets={mirror}", "--set=operator.nodeSelector.pool=system")
    (deployment,) = (each for each in render(control, *flags) if each["kind"] == "Deployment")
    spec = deployment["spec"]["template"]["spec"] | {"serviceAccountName": "default"}
    pod = control.create("Pod", namespace, "operator", spec=spec)["spec"]
    assert pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    assert (pod["imagePullSecrets"], pod["nodeSelector"]) == (
        [{"name": "mirror"}],
        {"pool": "system"},
    )


def test_a_namespaced_install_can_do_without_any_cluster_scoped_object(control):
    flags = "--set=watchNamespaces={a,b},crd.install=false,rbac.aggregate=false"
    assert all("namespace" in each["metadata"] for each in render(control, flags))


@pytest.mark.parametrize("value", ["image=x", "operator.replicas=-1", "imagePullPolicy=Maybe"])
def test_a_wrong_value_is_refused_by_name(control, value):
    result = control.run("helm", "template", CHART, f"--set={value}", check=False)
    assert result.returncode and value.split("=")[0].split(".")[-1] in result.stderr


@pytest.mark.parametrize("cloud", ["gke", "eks"])
def test_the_example_values_are_settings_that_the_operator_takes(control, cloud):
    documents = render(control, f"--values={CHART}/examples/{cloud}.yaml")
    (settings,) = (each["data"]["config.yaml"] for each in documents if each["kind"] == "ConfigMap")
    job = make_job(yaml.safe_load(settings), agent=AGENT)
    assert job.config.pod_defaults.all["spec"]["serviceAccountName"] == "rljob"
    pod = sandbox.deployment(job, job.sandbox)["spec"]["template"]["spec"]
    assert "serviceAccountName" not in pod
    assert not {"p5.48xlarge", "nvidia-h100-80gb"} & set(pod.get("nodeSelector", {}).values())
    for gpus in (0, 1):
        job = make_job(yaml.safe_load(settings), trainer={"gpus": gpus})
        pod = trainer.leader_job(job, trainer.Launch(1))["spec"]["template"]["spec"]
        pinned = {"p5.48xlarge", "nvidia-h100-80gb"} & set(pod.get("nodeSelector", {}).values())
        tolerated = [each["key"] for each in pod["tolerations"]]
        assert bool(pinned) == ("nvidia.com/gpu" in tolerated) == bool(gpus)


def test_argo_cd_health_follows_a_job(apply, site):
    (script,) = yaml.safe_load((CHART / "examples/argocd-health.yaml").read_text())["data"].values()

    def health(body):
        lua = LuaRuntime()
        lua.globals().obj = lua.table_from(json.loads(json.dumps(body)), recursive=True)
        return lua.execute(script)["status"]

    job = apply(suspend=True)
    assert health({"metadata": {"generation": 1}}) == "Progressing"
    job.wait_for("Suspended")
    assert health(job.body) == "Suspended"
    job.edit(suspend=False)
    pod, _ = job.running()
    job.wait_for("SettingsApplied")
    assert health(job.body) == "Healthy"
    site.kubelet.exit(pod, 78)
    job.wait_for("Failed")
    assert health(job.body) == "Degraded"


def test_uninstalling_keeps_jobs_and_a_namespace_with_one_can_still_be_deleted(site, namespace):
    site.use()
    job = Handle(site.cluster, site.kubelet, namespace)
    job.running()
    site.operator.stop()
    site.values = None
    site.cluster.run("helm", "uninstall", "rljob", f"--namespace={NAMESPACE}")
    assert job.body and len(job.live_pods()) == 2
    site.cluster.delete("Namespace", None, namespace)
    until(lambda: job.body is None and not job.children("Pod"))
    site.use()
