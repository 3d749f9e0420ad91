"""ResourceQuotas that are in force by the time a test relies on them."""

import uuid

from tests.operator.cluster import until


def set_quota(cluster, namespace, name, hard, **spec):
    """Makes or changes a quota, and waits until the API server enforces it.

    Its controller must write the status: its first count can undo a charge on one made by hand.
    """
    until(lambda: _write(cluster, namespace, name, spec | {"hard": hard}))
    wait_for_admission(cluster, namespace)


def _write(cluster, namespace, name, spec):
    """Writes a quota, and says whether its controller could count all that it limits."""
    if cluster.get("ResourceQuota", namespace, name):
        hard = cluster.patch("ResourceQuota", namespace, name, {"spec": spec})["spec"]["hard"]
    else:
        hard = cluster.create("ResourceQuota", namespace, name, spec=spec)["spec"]["hard"]

    def seen():
        status = cluster.get("ResourceQuota", namespace, name)["status"]
        return status.get("hard") == hard and status

    if until(seen).get("used", {}).keys() == hard.keys():
        return True
    # It finds a new CRD within 30 seconds, but counts an existing quota again only after 5 minutes.
    cluster.delete("ResourceQuota", namespace, name)
    return False


def wait_for_admission(cluster, namespace):
    """Waits until admission's cache, which fills in order, has every change to quotas so far."""
    marker = f"marker-{uuid.uuid4().hex}"
    cluster.create("ResourceQuota", namespace, marker, spec={"hard": {"count/podtemplates": "0"}})
    path = f"/api/v1/namespaces/{namespace}/podtemplates?dryRun=All"
    pod = {"spec": {"containers": [{"name": "probe", "image": "probe"}]}}
    probe = {"metadata": {"name": "probe"}, "template": pod}
    until(lambda: f"exceeded quota: {marker}" in cluster.http.post(path, json=probe).text)
    cluster.delete("ResourceQuota", namespace, marker)
