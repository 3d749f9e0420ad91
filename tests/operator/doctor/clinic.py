"""A healthy cluster that a test may spoil, and `rljob doctor` as each of its users."""

import contextlib
import json
import re
from importlib.metadata import version

import yaml

from rljob.cli.cluster.kubectl import Cluster
from rljob.cli.doctor.checks import run_check
from rljob.cli.doctor.survey import Survey
from rljob_operator.kube.client import Kind
from tests.api.samples import merged
from tests.operator.cluster import ALL_KINDS, ROOT, until
from tests.operator.process import NAME, NAMESPACE
from tests.operator.test_chart import token_with_role

KUEUE = "kueue.x-k8s.io/v1beta2"
KINDS = ALL_KINDS | {
    "ClusterQueue": Kind(KUEUE, "clusterqueues"),
    "CustomResourceDefinition": Kind("apiextensions.k8s.io/v1", "customresourcedefinitions"),
    "CSIDriver": Kind("storage.k8s.io/v1", "csidrivers"),
    "LimitRange": Kind("v1", "limitranges"),
    "ResourceFlavor": Kind(KUEUE, "resourceflavors"),
    "StorageClass": Kind("storage.k8s.io/v1", "storageclasses"),
}
DRIVER = "nvidia.com/cuda.driver-version.major"
DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
GPU, DISK = "nvidia.com/gpu", "ephemeral-storage"
FRAMEWORK, MANAGER = "RLJob.v1alpha1.rljob.dev", "kueue-controller-manager"
READY = {"replicas": 1, "readyReplicas": 1}
MERGE = {"Content-Type": "application/merge-patch+json"}


def replaced(old, new):
    """The merge patch that makes `old` into `new`."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return dict.fromkeys(old) | {key: replaced(old.get(key), value) for key, value in new.items()}


class Clinic:
    """Changes the cluster for one test, whose namespace it has. `undo` takes all that back."""

    def __init__(self, cluster, namespace):
        self.cluster, self.namespace = cluster, namespace
        self.undo = contextlib.ExitStack()

    def add(self, kind, name, namespace=None, metadata=None, **content):
        head = {"apiVersion": KINDS[kind].api_version, "kind": kind}
        body = head | {"metadata": {"name": name} | (metadata or {})} | content
        self.cluster.request("POST", KINDS[kind].path(namespace), body)
        path = KINDS[kind].path(namespace, name)
        self.undo.callback(until, lambda: self.cluster.http.get(path).status_code == 404)
        self.undo.callback(self.cluster.http.delete, path)
        if "status" in content:
            status = {"status": content["status"]}
            self.cluster.request("PATCH", f"{path}/status", status, headers=MERGE)

    def change(self, kind, name, namespace=None, **patch):
        path = KINDS[kind].path(namespace, name) + "/status" * ("status" in patch)
        old = self.cluster.request("GET", path)
        new = self.cluster.request("PATCH", path, patch, headers=MERGE)
        back = {key: replaced(new[key], old[key]) for key in patch}
        back.get("metadata", {}).pop("resourceVersion", None)
        self.undo.callback(self.cluster.http.patch, path, json=back, headers=MERGE)

    def configure(self, **values):
        """As `helm upgrade` would, but sooner."""
        settings = yaml.safe_load(
            self.cluster.get("ConfigMap", NAMESPACE, NAME)["data"]["config.yaml"]
        )
        data = {"config.yaml": json.dumps(merged(settings, values))}
        self.change("ConfigMap", NAME, NAMESPACE, data=data)

    def add_node(self, name, gpus=8, labels=None, annotations=None, ready="True"):
        status = {
            "allocatable": {"nvidia.com/gpu": str(gpus)},
            "conditions": [{"type": "Ready", "status": ready}],
        }
        metadata = {"labels": labels or {}, "annotations": annotations or {}}
        self.add("Node", name, metadata=metadata, status=status)
        self.change(
            "Node", name, spec={"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]}
        )

    def add_storage_class(self, name, default="true", **content):
        usual = {"provisioner": "ebs.csi.aws.com", "volumeBindingMode": "WaitForFirstConsumer"}
        metadata = {"annotations": {DEFAULT_CLASS: default}}
        self.add("StorageClass", name, metadata=metadata, **usual | content)

    def add_quota(self, hard, used=None, **spec):
        """With the status that its controller would give it."""
        status = {"hard": hard, "used": dict.fromkeys(hard, 0) | (used or {})}
        self.add("ResourceQuota", "team", self.namespace, spec={"hard": hard} | spec, status=status)

    def add_controller(self, program, name, namespace, volume, key, settings):
        labels = {"app.kubernetes.io/name": program, "app.kubernetes.io/version": version("rljob")}
        pod = {
            "serviceAccountName": name,
            "containers": [{"name": "manager", "image": program}],
            "volumes": [{"name": volume, "configMap": {"name": name}}],
        }
        template = {"metadata": {"labels": labels}, "spec": pod}
        spec = {"selector": {"matchLabels": labels}, "template": template}
        self.add("ConfigMap", name, namespace, data={key: json.dumps(settings)})
        self.add("Deployment", name, namespace, {"labels": labels}, spec=spec, status=READY)

    def add_kueue_crds(self, api="v1beta2"):
        text = (ROOT / "tests/operator/kueue/crds.yaml").read_text().replace("v1beta2", api)
        served = f"/apis/kueue.x-k8s.io/{api}"
        self.undo.callback(until, lambda: not self._resources("/apis/kueue.x-k8s.io"))
        crds = list(yaml.safe_load_all(text))
        for crd in crds:
            self.add("CustomResourceDefinition", crd["metadata"]["name"], spec=crd["spec"])
        plurals = {crd["spec"]["names"]["plural"] for crd in crds}
        until(
            lambda: (
                plurals <= {each["name"] for each in self._resources(served).get("resources", ())}
            )
        )

    def _resources(self, path):
        response = self.cluster.http.get(path)
        return response.json() if response.is_success else {}

    def user(self, role):
        """A kubeconfig with one of the built-in roles, in this namespace alone."""
        queues = "localqueues", "kueue.x-k8s.io"
        token = token_with_role(self.cluster, self.namespace, role, queues)
        config = yaml.safe_load((self.cluster.folder / "admin.kubeconfig").read_text())
        config["users"][0]["user"] = {"token": token}
        path = self.cluster.folder / f"{self.namespace}-{role}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def findings(self, check, user=None):
        kubeconfig = user or self.cluster.folder / "admin.kubeconfig"
        cluster = Cluster(self.namespace, kubeconfig=kubeconfig)
        vars(cluster)["namespace"] = self.namespace  # which saves a call of kubectl
        return list(run_check(check, Survey(cluster)))

    def expect(self, check, *expected, user=None):
        """Assert that a check finds just these: each a verdict, and words that the finding has."""
        found = self.findings(check, user)
        assert [each.verdict for each in found] == [verdict for verdict, *_ in expected], found
        for finding, (verdict, *words) in zip(found, expected, strict=True):
            assert bool(finding.remedy) == (verdict != "ok")
            assert all(each in f"{finding.message}. {finding.remedy}" for each in words), finding


def active(status="True", message=""):
    return {"conditions": [{"type": "Active", "status": status, "message": message}]}


def add_kueue(clinic, name=MANAGER, **settings):
    settings = {"integrations": {"externalFrameworks": [FRAMEWORK]}} | settings
    place = ("kueue-system", "manager-config", "controller_manager_config.yaml")
    clinic.add_controller("kueue", name, *place, settings)


def add_queues(clinic, covered=("cpu", "memory", DISK, GPU)):
    spec = {"namespaceSelector": {}, "resourceGroups": [{"coveredResources": covered}]}
    clinic.add("ClusterQueue", "shared", spec=spec, status=active())
    local = {"clusterQueue": "shared"}
    clinic.add("LocalQueue", "default", clinic.namespace, spec=local, status=active())


def guide_files():
    """The objects of each file that the platform guide shows."""
    page = (ROOT / "docs/guides/platform.md").read_text()
    blocks = re.findall(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL)
    return {name: list(yaml.safe_load_all(text)) for name, text in blocks}
