"""`rljob doctor` against a real API server. One file, so that one worker starts that server."""

import json
import socket

import pytest
import yaml
from typer.testing import CliRunner

from rljob.cli import app
from rljob.cli.doctor.checks import CHECKS
from tests.cli.helpers import NO_CLUSTER, rljob
from tests.operator.cluster import ROOT, until
from tests.operator.doctor.clinic import (
    DISK,
    DRIVER,
    FRAMEWORK,
    GPU,
    KINDS,
    MANAGER,
    active,
    add_kueue,
    add_queues,
    guide_files,
)
from tests.operator.process import NAME, NAMESPACE

CRD = "rljobs.rljob.dev"
RATIOS = {"limitRatio": {"cpu": 2, "memory": 2}}
HOST_PATH = {"spec": {"volumes": [{"name": "models", "hostPath": {"path": "/models"}}]}}


def doctor(clinic, *flags, user=None, code=0):
    kubeconfig = user or clinic.cluster.folder / "admin.kubeconfig"
    arguments = ["doctor", f"--kubeconfig={kubeconfig}", "-n", clinic.namespace, *flags]
    result = CliRunner().invoke(app, arguments, env=NO_CLUSTER, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_the_guides_cluster_passes_unchanged_and_a_researcher_gets_no_false_pass(clinic):
    files, clinic.namespace = guide_files(), "team-a"
    names = ("team-a.yaml", "team-a-quota.yaml", "team-a-models.yaml", "efs.yaml")
    manifests = yaml.dump_all(each for name in names for each in files[name])
    clinic.cluster.run("kubectl", "apply", "-f-", stdin=manifests)
    clinic.undo.callback(clinic.cluster.http.delete, KINDS["StorageClass"].path(None, "efs"))
    values = yaml.safe_load((ROOT / "charts/rljob/examples/eks.yaml").read_text())
    clinic.configure(**values)
    clinic.add_node(
        "a", labels={DRIVER: "580"} | values["podDefaults"]["gpu"]["spec"]["nodeSelector"]
    )
    clinic.add_storage_class("gp3")
    clinic.add("CSIDriver", "ebs.csi.aws.com", spec={})
    clinic.add_kueue_crds()
    add_kueue(clinic, **files["kueue-config.yaml"][0])
    add_queues(clinic)

    def stored():
        return [clinic.cluster.list(kind, clinic.namespace) for kind in ("Pod", "ResourceQuota")]

    until(lambda: clinic.findings("crd")[0].verdict != "unknown")
    before = stored()
    *lines, _, summary = doctor(clinic).stdout.splitlines()
    assert [line.split()[:2] for line in lines] == [["ok", name] for name in CHECKS]
    assert summary == f"{len(CHECKS)} ok"
    assert stored() == before

    until(lambda: clinic.cluster.get("ServiceAccount", "team-a", "default"))
    found = json.loads(doctor(clinic, "--json", user=clinic.user("edit")).stdout)
    unknown = [each for each in found if each["verdict"] != "ok"]
    assert [each["check"] for each in unknown] == [
        *("operator", "gpus", "driver", "storage", "pod-security", "kueue", "queues")
    ]
    for each in unknown:
        assert each["verdict"] == "unknown" and each["remedy"]
        assert each["message"].startswith("could not check: ") and "you may not" in each["message"]


def test_an_empty_cluster_fails_with_remedies(clinic):
    crds = KINDS["CustomResourceDefinition"].path(None)
    crd = clinic.cluster.request("GET", f"{crds}/{CRD}")

    def serves():
        return clinic.cluster.http.get("/apis/rljob.dev/v1alpha1").is_success

    clinic.undo.callback(until, serves)
    versions = [crd["spec"]["versions"][0] | {"served": False}]
    clinic.change("CustomResourceDefinition", CRD, spec={"versions": versions})
    until(lambda: not serves())
    clinic.change(
        "Deployment", NAME, NAMESPACE, metadata={"labels": {"app.kubernetes.io/name": None}}
    )
    clinic.namespace = "missing"
    result = doctor(clinic, code=1)
    assert "missing: crd, operator, namespace, storage (Failed)" in result.stderr
    assert "Run `kubectl create namespace missing`" in result.stdout
    assert "only jobs with `gpus: 0`" in result.stdout and "not installed" in result.stdout


def test_a_cluster_that_cannot_be_asked_is_an_error(clinic, tmp_path):
    config = yaml.safe_load(clinic.user("view").read_text())
    config["users"][0]["user"]["token"] = "expired"
    (file := tmp_path / "kubeconfig").write_text(json.dumps(config))
    assert "(Unauthorized)" in rljob("doctor", "--kubeconfig", file, code=1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{closed.getsockname()[1]}"
        file.write_text(json.dumps(config))
        assert "does not answer" in rljob("doctor", "--kubeconfig", file, code=1)


def test_the_operator(clinic):
    clinic.configure(watchNamespaces=["other"])
    clinic.expect("operator", ("failed", f"serves other, but not {clinic.namespace}"))
    own = {"watchNamespaces": [clinic.namespace]}
    clinic.add_controller("rljob", "own", clinic.namespace, "config", "config.yaml", own)
    for user in (None, clinic.user("view")):
        clinic.expect("operator", ("ok", f"{clinic.namespace}/own is running"), user=user)
    clinic.configure(watchNamespaces=[])
    clinic.change("Deployment", NAME, NAMESPACE, status={"readyReplicas": 0})
    labels = {"app.kubernetes.io/version": "9.0.0"}
    clinic.change("Deployment", NAME, NAMESPACE, metadata={"labels": labels})
    clinic.expect(
        "operator",
        ("failed", "several serve"),
        ("failed", "no ready pod", f"describe pods -n {NAMESPACE}"),
        ("warning", "release 9.0.0"),
    )


def test_a_crd_of_another_release(clinic):
    until(lambda: clinic.findings("crd")[0].verdict == "ok")
    path = KINDS["CustomResourceDefinition"].path(None, CRD)
    (version,) = clinic.cluster.request("GET", path)["spec"]["versions"]
    status = version["schema"]["openAPIV3Schema"]["properties"]["status"]["properties"]
    status["mood"] = status["warnings"]["items"]["properties"].pop("reason")
    clinic.undo.callback(until, lambda: clinic.findings("crd")[0].verdict == "ok")
    clinic.change("CustomResourceDefinition", CRD, spec={"versions": [version]})
    until(lambda: clinic.findings("crd")[0].verdict == "warning")
    older = ("warning", "lacks status.warnings.reason", "helm upgrade")
    clinic.expect("crd", older, ("warning", "does not know status.mood"), user=clinic.user("view"))


def test_a_viewer_may_start_nothing(clinic):
    viewer = clinic.user("view")
    lacks = [("failed", "create rljobs"), ("warning", "configmaps"), ("warning", "pods/exec")]
    clinic.expect("access", *lacks, user=viewer)
    clinic.expect("pod-security", ("unknown", "may not create pods"), user=viewer)


def test_gpu_nodes(clinic):
    clinic.add_node("cpu", gpus=0, labels={"nvidia.com/gpu.present": "false"})
    clinic.add_node("bare", gpus=0, labels={"cloud.google.com/gke-accelerator": "nvidia-l4"})
    clinic.add_node("down", ready="False")
    clinic.add_node("cordoned")
    clinic.change("Node", "cordoned", spec={"unschedulable": True})
    clinic.add_node("up", gpus=4)
    clinic.expect(
        "gpus",
        ("warning", "on bare.", "device plugin"),
        ("warning", ": cordoned, down."),
        ("ok", "4 GPUs", "by up."),
    )


def test_gpu_nodes_that_pods_cannot_reach(clinic):
    clinic.add_node("a", labels={"pool": "a100"})
    taint = {"key": "team", "value": "ml", "effect": "NoSchedule"}
    clinic.change("Node", "a", spec={"taints": [taint]})
    clinic.expect("gpus", ("warning", "taint that bars them: team"))
    clinic.configure(podDefaults={"gpu": {"spec": {"tolerations": [taint]}}})
    clinic.expect("gpus", ("ok",))
    clinic.configure(podDefaults={"trainer": {"spec": {"nodeSelector": {"pool": "h100"}}}})
    clinic.expect("gpus", ("warning", "trainer pods select: pool=h100"))


def test_gpu_nodes_that_an_affinity_rules_out(clinic):
    clinic.add_node("a", labels={"pool": "a100", "memory": "40"})
    pool = {"key": "pool", "operator": "In", "values": ["a100"]}
    large = {"key": "memory", "operator": "Gt", "values": ["79"]}
    named = {"key": "metadata.name", "operator": "In", "values": ["a"]}
    for terms, expected in (
        ([{"matchExpressions": [pool, large]}, {}], ("warning", "nodeAffinity that inference")),
        ([{"matchExpressions": [large]}, {"matchFields": [named]}], ("ok",)),
        ([{"matchExpressions": [pool, large | {"operator": "Lt"}]}], ("ok",)),
    ):
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        clinic.configure(podDefaults={"gpu": {"spec": {"affinity": {"nodeAffinity": required}}}})
        clinic.expect("gpus", expected)


def test_gpu_nodes_that_are_too_small(clinic):
    clinic.add_node("a")
    enough = {"cpu": "3920m", "memory": "15Gi", DISK: "90Gi"}
    for resource, little in ("cpu", "1930m"), ("memory", "4Gi"), (DISK, "18242267924"):
        clinic.change("Node", "a", status={"allocatable": enough | {resource: little}})
        clinic.expect("gpus", ("warning", "too small", f"of {resource},"))
    clinic.add_node("b")
    clinic.change("Node", "b", status={"allocatable": enough})
    clinic.expect("gpus", ("ok",))


def test_drivers(clinic):
    clinic.expect("driver", ("unknown", "no GPU node"))
    clinic.add_node("a", labels={"nvidia.com/cuda.driver.major": "575"})
    clinic.add_node("b", annotations={"cloud.google.com/cuda.driver-version.major": "535"})
    clinic.expect("driver", ("failed", "R580", "a has R575, b has R535"))
    clinic.add_node("c", labels={"cloud.google.com/gke-gpu-driver-version": "default"})
    clinic.expect("driver", ("warning", "a has R575"), ("unknown", "on c.", "GKE's default"))


def test_storage_classes(clinic):
    clinic.add_storage_class("gp2", default="false")
    clinic.expect("storage", ("failed", "Mark one of gp2"))
    clinic.add_storage_class(
        "eager", provisioner="kubernetes.io/aws-ebs", volumeBindingMode="Immediate"
    )
    clinic.expect("storage", ("warning", "eager", "ebs.csi.aws.com, which is not installed"))
    clinic.add("CSIDriver", "ebs.csi.aws.com", spec={})
    clinic.expect("storage", ("warning", "eager", "WaitForFirstConsumer"))


def test_a_provisioner_that_needs_no_csi_driver(clinic):
    clinic.add_storage_class("local", provisioner="rancher.io/local-path")
    clinic.expect("storage", ("ok", "local"))


def test_the_guides_pod_for_the_model_cache_needs_the_level_that_it_sets(clinic):
    (pod,) = guide_files()["team-a-chown.yaml"]
    pod["metadata"]["namespace"], path = clinic.namespace, KINDS["Pod"].path(clinic.namespace)
    for level, code in ("restricted", 403), ("baseline", 201):
        labels = {"pod-security.kubernetes.io/enforce": level}
        clinic.change("Namespace", clinic.namespace, metadata={"labels": labels})
        until(
            lambda code=code: (
                clinic.cluster.http.post(path, json=pod, params={"dryRun": "All"}).status_code
                == code
            )
        )


def test_a_quota_without_room(clinic):
    hard = {"cpu": "500m", "count/jobs.batch": 0, "pods": 10, f"requests.{GPU}": 1, "secrets": 2}
    clinic.add_quota(hard, used={"pods": 9, "secrets": 1})
    clinic.expect(
        "quotas",
        ("failed", "0 of count/jobs.batch"),
        ("warning", "500m of cpu", "ask for less"),
        ("warning", "9 of its 10 pods"),
        ("failed", f"1 of requests.{GPU}", "needs 2"),
    )


def test_a_quota_counts_only_in_its_scope(clinic):
    term = {"scopeName": "PriorityClass", "operator": "In", "values": ["high"]}
    clinic.add_quota({"pods": 0}, scopeSelector={"matchExpressions": [term]})
    clinic.expect("quotas", ("ok",))
    clinic.configure(podDefaults={"all": {"spec": {"priorityClassName": "high"}}})
    clinic.expect("quotas", ("failed", "0 of pods"))


def test_a_quota_on_limits(clinic):
    clinic.add_quota({"limits.memory": "1Ti"})
    clinic.expect("quotas", ("failed", "not set for sidecar, trainer, vllm", "limitRatio"))
    clinic.expect("quotas", ("unknown", "limits.memory"), user=clinic.user("view"))
    clinic.expect("pod-security", ("ok",))
    clinic.configure(podResources=RATIOS)
    clinic.expect("quotas", ("ok",))


@pytest.mark.parametrize(
    ("item", "values", "expected"),
    [
        ({"default": {"memory": "512Mi"}}, {}, ("failed", "limit of 512Mi, below its request")),
        ({"default": {"memory": "512Mi"}}, RATIOS, ("ok",)),
        ({"default": {"memory": "64Gi"}}, {}, ("warning", "to memory 64Gi")),
        ({"max": {"cpu": 3}}, RATIOS, ("failed", "allows 3 of cpu")),
        ({"min": {"cpu": "250m"}}, {}, ("failed", "sidecar asks for 0.1")),
        ({"maxLimitRequestRatio": {"cpu": 4}}, RATIOS, ("failed", "within 4 times", "sidecar")),
        ({"type": "Pod", "max": {"cpu": 64}}, {}, ("failed", "inference pod does not set")),
    ],
)
def test_a_limit_range_is_judged_as_the_api_server_does(clinic, item, values, expected):
    limits = [{"type": "Container"} | item]
    clinic.add("LimitRange", "bounds", clinic.namespace, spec={"limits": limits})
    clinic.configure(podResources=values)
    clinic.expect("limit-ranges", expected)
    dry_run = ("unknown", "a limit refuses") if expected[0] == "failed" else ("ok",)
    clinic.expect("pod-security", dry_run)


def test_a_limit_range_on_claims(clinic):
    limits = [{"type": "PersistentVolumeClaim", "max": {"storage": "10Gi"}}]
    clinic.add("LimitRange", "bounds", clinic.namespace, spec={"limits": limits})
    clinic.expect("limit-ranges", ("failed", "asks for 20.0 GiB", "storage.size"))


def test_pods_that_the_namespace_refuses(clinic):
    clinic.configure(podDefaults={"trainer": HOST_PATH})
    clinic.expect("pod-security", ("failed", "trainer pod", "violates PodSecurity", "hostPath"))
    labels = {"pod-security.kubernetes.io/enforce": "privileged"}
    clinic.change("Namespace", clinic.namespace, metadata={"labels": labels})
    until(lambda: clinic.findings("pod-security")[0].verdict == "ok")
    clinic.configure(**yaml.safe_load((ROOT / "charts/rljob/examples/gke.yaml").read_text()))
    clinic.expect("pod-security", ("failed", "kubectl create serviceaccount rljob"))
    clinic.cluster.create("ServiceAccount", clinic.namespace, "rljob")
    clinic.configure(podDefaults={"all": {"spec": {"priorityClassName": "typo"}}})
    clinic.expect("pod-security", ("failed", "no PriorityClass", "Meet that rule"))
    clinic.configure(podDefaults={"all": {"spec": {"containers": 1}}})
    clinic.expect("pod-security", ("unknown", "podDefaults are malformed"))


def test_an_old_kueue(clinic):
    clinic.add_kueue_crds("v1beta1")
    clinic.expect("kueue", ("failed", "v1beta2"))
    clinic.expect("queues")


def test_a_kueue_that_is_not_set_up(clinic):
    clinic.add_kueue_crds()
    clinic.expect("kueue", ("unknown", "in no Deployment"))
    add_kueue(clinic, "renamed", integrations={})
    problems = [(FRAMEWORK, "deployment/renamed"), ("not read RLJobs", "serviceAccount: renamed")]
    clinic.expect("kueue", *(("warning", *each) for each in problems))
    clinic.expect("queues", ("warning", "no LocalQueue"))
    add_queues(clinic)
    clinic.change("Deployment", "renamed", "kueue-system", status={"readyReplicas": 0})
    stranger = {"template": {"spec": {"serviceAccountName": "other", "serviceAccount": "other"}}}
    clinic.change("Deployment", NAME, NAMESPACE, spec=stranger)
    problems = [("no ready pod",), *problems, ("may not create Workloads",)]
    clinic.expect("kueue", *(("failed", *each) for each in problems))


def test_a_queue_whose_jobs_would_get_no_pods(clinic):
    clinic.add_kueue_crds()
    add_kueue(clinic)
    add_queues(clinic)
    example = yaml.safe_load_all((ROOT / "charts/rljob/examples/kueue.yaml").read_text())
    _, flavor, queue, *_ = example
    clinic.change("ClusterQueue", "shared", spec=queue["spec"])
    clinic.add("ResourceFlavor", "h100", spec=flavor["spec"])
    clinic.expect("queues", ("ok",))  # with no GPU node at all, `gpus` warns
    clinic.add_node("eks", labels={"node.kubernetes.io/instance-type": "p5.48xlarge"})
    clinic.expect("queues", ("warning", "no GPU node has the labels", "h100"))
    clinic.add_node("gke", labels=flavor["spec"]["nodeLabels"])
    clinic.expect("queues", ("ok",))
    clinic.add_quota({"cpu": 300, "requests.memory": "3Ti", f"requests.{GPU}": 8, "pods": 9})
    clinic.expect("queues", ("warning", f"team allows less cpu, requests.{GPU} than shared"))


def test_queues_that_admit_nothing(clinic):
    clinic.add_kueue_crds()
    add_queues(clinic, covered=[GPU, "cpu"])
    clinic.expect("queues", ("unknown", f"whether Kueue excludes {DISK}, memory"))
    add_kueue(clinic)
    clinic.expect("queues", ("failed", f"does not cover {DISK}, memory,"))

    def configure(**resources):
        data = {"controller_manager_config.yaml": json.dumps({"resources": resources})}
        clinic.change("ConfigMap", MANAGER, "kueue-system", data=data)

    credits = {"input": "memory", "strategy": "Replace", "outputs": {"example.com/credits": 1}}
    configure(excludeResourcePrefixes=["ephemeral"], transformations=[credits])
    clinic.expect("queues", ("failed", "does not cover example.com/credits,"))
    configure(quotaCheckStrategy="IgnoreUndeclared")
    clinic.expect("queues", ("ok",))

    clinic.change("ClusterQueue", "shared", spec={"namespaceSelector": None})
    clinic.change("ClusterQueue", "shared", status=active("False", "no flavor h100"))
    clinic.change("LocalQueue", "default", clinic.namespace, status=active("False", "inactive"))
    clinic.expect("queues", ("failed", "no flavor h100"), ("failed", "takes no jobs from"))
    researcher = clinic.user("view")
    hidden = ("unknown", "may not get clusterqueues")
    clinic.expect("queues", ("failed", "LocalQueue default is not active"), hidden, user=researcher)
    clinic.change("LocalQueue", "default", clinic.namespace, spec={"clusterQueue": "typo"})
    clinic.add("LocalQueue", "spare", clinic.namespace, spec={"clusterQueue": "gone"})
    clinic.expect("queues", ("failed", "typo, which does not exist"), ("warning", "gone, which"))
