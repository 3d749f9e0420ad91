"""Stages a job's life for the operator, and reads what an API server makes of chart and jobs."""

import copy
import json
from datetime import datetime, timedelta

import yaml

from tests.compatibility.common import members, metrics, routes, until
from tests.compatibility.internals import Operator, reconcile

KEY = b"key"
START = "2026-01-01T00:00:00Z"
JOBS = "/apis/rljob.dev/v1alpha1/namespaces/default/rljobs"


def one_pass(job, children, config, report=None):
    now = datetime.fromisoformat(START) + timedelta(seconds=60)
    return reconcile(job, children, config, KEY, now, report)


def running(created):
    """The objects as the operator would next see them, with the ready pods that they lead to."""
    children = []
    for body in created:
        if body["kind"] in ("StatefulSet", "Job", "Service", "ConfigMap", "NetworkPolicy"):
            children.append(_stored(body, body["metadata"]["name"]))
        if body["kind"] in ("StatefulSet", "Job"):
            count = body["spec"].get("replicas", body["spec"].get("completions", 1))
            children += [_pod(body, index) for index in range(count)]
    return children


def _stored(body, name):
    stamp = {"name": name, "uid": name, "creationTimestamp": START, "generation": 1}
    return body | {"metadata": body["metadata"] | stamp}


def _pod(owner, index):
    template = copy.deepcopy(owner["spec"]["template"])
    template["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"] = str(index)
    state = {"ready": True, "restartCount": 0, "state": {"running": {}}}
    status = {
        "phase": "Running",
        "conditions": [
            {"type": kind, "status": "True", "lastTransitionTime": START}
            for kind in ("PodScheduled", "Ready", "ContainersReady")
        ],
        "containerStatuses": [state | {"name": c["name"]} for c in template["spec"]["containers"]],
    }
    metadata = template["metadata"] | {"ownerReferences": [{"kind": owner["kind"]}]}
    spec = template["spec"] | {"nodeName": "node"}
    pod = {"kind": "Pod", "metadata": metadata, "spec": spec, "status": status}
    return _stored(pod, f"{owner['metadata']['name']}-{index}")


def after(ending, job, created, config):
    """What the job's status says once its trainer has ended so."""
    children = running(created)
    for child in children:
        if child["kind"] == "Pod" and child["metadata"]["labels"]["rljob.dev/role"] == "trainer":
            end = {"terminated": ending | {"finishedAt": START}}
            child["status"] = {
                "phase": "Failed" if ending["exitCode"] else "Succeeded",
                "containerStatuses": [{"name": "trainer", "restartCount": 0, "state": end}],
            }
    new, _, status = one_pass(job, children, config)
    jobs = [body["metadata"]["name"] for body in new if body["kind"] == "Job"]
    return meaning(status) | {"starts": jobs}


def meaning(status):
    """A status without its wording, which is free to change."""
    conditions = {one["type"]: [one["status"], one["reason"]] for one in status["conditions"]}
    return {key: status[key] for key in status if key != "message"} | {"conditions": conditions}


def store(cluster, job):
    """The job as the API server gives it back, with its defaults, and with its status if any."""
    name, strict = job["metadata"]["name"], {"fieldValidation": "Strict"}
    body = job | {"metadata": {"name": name}}
    stored = cluster.request("POST", JOBS, body, params=strict)
    if "status" in job:
        stored["status"] = job["status"]
        stored = cluster.request("PUT", f"{JOBS}/{name}/status", stored, params=strict)
    cluster.request("DELETE", f"{JOBS}/{name}")
    return stored


def render(cluster, chart, values):
    """The names of the chart's objects, its alerts, and the operator's settings."""
    command = ["helm", "template", "rljob", chart, "--namespace=rljob-system", "--values=-"]
    text = cluster.run(*command, stdin=json.dumps(values)).stdout
    objects = {
        f"{one['kind']}/{one['metadata']['name']}": one
        for one in yaml.load_all(text, yaml.CSafeLoader)
        if one
    }
    groups = [group for one in objects.values() for group in one.get("spec", {}).get("groups", [])]
    return {
        "objects": members(objects),
        "alerts": members(rule["alert"] for group in groups for rule in group["rules"]),
        "config": yaml.safe_load(objects["ConfigMap/rljob-operator"]["data"]["config.yaml"]),
    }


def operator_server(cluster, folder, job):
    """The routes and metrics of a real operator, once it has started `job`."""
    operator = Operator(cluster, folder).start()
    try:
        url = f"{JOBS}/{cluster.request('POST', JOBS, job)['metadata']['name']}"
        until(
            lambda: cluster.request("GET", url).get("status", {}).get("attempt"), operator.process
        )
        own = f"http://127.0.0.1:{operator.port}"
        until(lambda: metrics(own)["rljob_operator_reconciles"]["labels"], operator.process)
        return {"routes": routes(own, ["/healthz", "/readyz", "/metrics"]), "metrics": metrics(own)}
    finally:
        operator.stop()
        cluster.http.delete(JOBS)
