"""Derived requests and limits, against the API server's own quotas and LimitRanges."""

import pytest

from rljob_operator.builders import inference
from tests.operator.cluster import until
from tests.operator.room.quotas import set_quota
from tests.operator.views import make_job

ON_REQUESTS = {"requests.cpu": "8", "requests.memory": "32Gi"}
ON_LIMITS = {"limits.cpu": "16", "limits.memory": "64Gi"}


def add_limit_range(cluster, namespace):
    limits = [{"type": "Container", "default": {"cpu": "500m", "memory": "16Gi"}}]
    body = {"metadata": {"name": "defaults"}, "spec": {"limits": limits}}
    cluster.request("POST", f"/api/v1/namespaces/{namespace}/limitranges", body)


def try_replica(cluster, namespace, **policy):
    """The API server's answer to a replica's pod, with these `podResources`."""
    spec = inference.stateful_set(make_job({"podResources": policy}))["spec"]["template"]["spec"]
    body = {"metadata": {"name": "replica"}, "spec": spec}
    return cluster.http.post(f"/api/v1/namespaces/{namespace}/pods?dryRun=All", json=body)


def test_a_job_runs_under_a_quota_on_requests(apply, site, namespace):
    set_quota(site.cluster, namespace, "compute", ON_REQUESTS)
    assert "must specify" in try_replica(site.cluster, namespace, derive=[]).text
    apply().running()


@pytest.mark.parametrize(
    "restrict",
    [lambda *where: set_quota(*where, "compute", ON_REQUESTS | ON_LIMITS), add_limit_range],
    ids=["quota", "LimitRange"],
)
def test_where_limits_are_needed_the_job_names_the_value_that_gives_them(
    apply, site, namespace, restrict
):
    restrict(site.cluster, namespace)
    until(lambda: not try_replica(site.cluster, namespace).is_success)
    refusal = apply().wait_for("Ready", "False", "PodRefused")
    assert "podResources.limitRatio" in refusal["message"]
    assert try_replica(site.cluster, namespace, limitRatio={"cpu": 2, "memory": 3}).is_success
