"""The reads of the cluster that the checks share, with whatever rights the user has."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import yaml

from rljob.cli.cluster.kubectl import Cluster, Object
from rljob.cli.doctor.findings import ASK, unknown
from rljob.core.errors import JobError, Reason

DENIED = re.compile(r'cannot (\w+) (?:resource|path) "([^"]+)"')
"""In the message of a refusal for want of rights: the verb and its object."""
CUT_OFF = (Reason.CLUSTER_UNREACHABLE, Reason.UNAUTHORIZED)
"""After an error of one of these reasons, no check can go on."""
REVIEWS = "authorization.k8s.io/v1"
KUEUE = "kueue.x-k8s.io"
KUEUE_API = f"/apis/{KUEUE}/v1beta2"


class CannotCheck(Exception):
    """Ends a check that cannot learn what it needs."""

    def __init__(self, why: str, remedy: str = ASK) -> None:
        super().__init__(why)
        self.finding = unknown(why, remedy)


@dataclass(frozen=True)
class Installation:
    """A controller's Deployment, and the settings in the ConfigMap that it mounts."""

    deployment: Object
    settings: Object

    @property
    def namespace(self) -> str:
        return str(self.deployment["metadata"]["namespace"])

    @property
    def name(self) -> str:
        return str(self.deployment["metadata"]["name"])

    @property
    def is_ready(self) -> bool:
        return bool(self.deployment["status"].get("readyReplicas"))

    @property
    def account(self) -> str:
        return str(self.deployment["spec"]["template"]["spec"].get("serviceAccountName", "default"))

    @property
    def subject(self) -> Object:
        """Its service account, as an access review names it."""
        groups = ["system:serviceaccounts", f"system:serviceaccounts:{self.namespace}"]
        user = f"system:serviceaccount:{self.namespace}:{self.account}"
        return {"user": user, "groups": [*groups, "system:authenticated"]}

    @property
    def describe_command(self) -> str:
        labels = self.deployment["spec"]["selector"]["matchLabels"]
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        return f"kubectl describe pods -n {self.namespace} -l {selector}"

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Survey:
    """A cluster and a namespace under examination."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.namespace = cluster, cluster.namespace
        self._answers: dict[str, Object | CannotCheck | None] = {}

    def get(self, path: str) -> Object | None:
        """Read a path, once. None means that there is no such object or API."""
        if path not in self._answers:
            self._answers[path] = self._ask(path)
        if isinstance(answer := self._answers[path], CannotCheck):
            raise answer
        return answer

    def _ask(self, path: str) -> Object | CannotCheck | None:
        try:
            return self.cluster.call("get", "--raw", path)
        except JobError as error:
            if error.reason in (Reason.NOT_FOUND, Reason.NOT_INSTALLED):
                return None
            if error.reason != Reason.FORBIDDEN:
                raise
            return _denied(error)

    def may(self, verb: str, group: str, resource: str, who: Installation | None = None) -> bool:
        """Whether the user, or a controller, has a right in the namespace. Nothing is stored."""
        resource, _, subresource = resource.partition("/")
        asked = {"namespace": self.namespace, "verb": verb, "group": group}
        asked |= {"resource": resource, "subresource": subresource}
        kind = "SubjectAccessReview" if who else "SelfSubjectAccessReview"
        spec = {"resourceAttributes": asked} | (who.subject if who else {})
        body = {"apiVersion": REVIEWS, "kind": kind, "spec": spec}
        path = f"/apis/{REVIEWS}/{kind.lower()}s"
        try:
            answer = self.cluster.call("create", "--raw", path, "-f-", body=body)
        except JobError as error:
            if error.reason != Reason.FORBIDDEN:
                raise
            raise _denied(error) from None
        return bool(answer["status"]["allowed"])

    def items(self, path: str) -> list[Object]:
        return list((self.get(path) or {}).get("items") or ())

    @property
    def namespace_object(self) -> Object | None:
        return self.get(f"/api/v1/namespaces/{self.namespace}")

    def installations(self, program: str, volume: str, key: str) -> list[Installation]:
        """Find a program's Deployments. Its settings are the `key` of the ConfigMap in `volume`.

        For a user who may not search the cluster, it tries the likely namespaces.
        """
        query = f"deployments?labelSelector=app.kubernetes.io/name={program}"
        try:
            deployments = self.items(f"/apis/apps/v1/{query}")
        except CannotCheck:
            deployments = []
            for namespace in dict.fromkeys((f"{program}-system", self.namespace)):
                with contextlib.suppress(CannotCheck):
                    deployments += self.items(f"/apis/apps/v1/namespaces/{namespace}/{query}")
            if not deployments:
                raise CannotCheck("you may not list deployments in all namespaces") from None
        return [
            Installation(deployment, self._settings(deployment, each["configMap"]["name"], key))
            for deployment in deployments
            for each in deployment["spec"]["template"]["spec"].get("volumes", ())
            if each["name"] == volume and "configMap" in each
        ]

    def _settings(self, deployment: Object, name: str, key: str) -> Object:
        namespace = deployment["metadata"]["namespace"]
        config_map = self.get(f"/api/v1/namespaces/{namespace}/configmaps/{name}") or {}
        with contextlib.suppress(KeyError, yaml.YAMLError):
            if isinstance(settings := yaml.safe_load(config_map["data"][key]), dict):
                return settings
        raise CannotCheck(f"the ConfigMap {namespace}/{name} has no valid {key}")

    @cached_property
    def operators(self) -> list[Installation]:
        return self.installations("rljob", "config", "config.yaml")

    @property
    def serving(self) -> list[Installation]:
        """The operators that run this namespace's jobs. There should be one."""
        return [
            operator
            for operator in self.operators
            if self.namespace in (operator.settings.get("watchNamespaces") or [self.namespace])
        ]

    @property
    def chart_values(self) -> Object | None:
        """The settings of the operator that serves, if any. None if the user cannot read them."""
        try:
            return next((operator.settings for operator in self.serving), {})
        except CannotCheck:
            return None


def _denied(error: JobError) -> CannotCheck:
    denied = DENIED.search(error.message)
    return CannotCheck(f"you may not {denied[1]} {denied[2]}" if denied else error.message)


def selects(selector: Object, labels: Mapping[str, str]) -> bool:
    """Whether a label selector matches."""

    def holds(term: Object) -> bool:
        if term["operator"] in ("In", "NotIn"):
            return (labels.get(term["key"]) in term["values"]) == bool(term["operator"] == "In")
        return (term["key"] in labels) == bool(term["operator"] == "Exists")

    has_labels = selector.get("matchLabels", {}).items() <= labels.items()
    return has_labels and all(map(holds, selector.get("matchExpressions", ())))


def condition(body: Object, kind: str) -> Object:
    """An object's condition of this type, or an empty one."""
    conditions = body.get("status", {}).get("conditions", ())
    return next((each for each in conditions if each["type"] == kind), {})
