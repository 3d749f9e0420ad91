"""What the release stored and installed, on a real API server with today's chart."""

import json
import re

import pytest
import yaml

from tests.compatibility import jobs
from tests.compatibility.common import PROJECT, RELEASED, ROOT, lost, recorded
from tests.compatibility.internals import Unavailable, control_plane, until

pytestmark = pytest.mark.apiserver


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    try:
        with control_plane(tmp_path_factory.mktemp("control-plane"), controllers="") as cluster:
            cluster.install(recorded("chart")["values"]["values"])
            yield cluster
    except Unavailable as reason:
        pytest.skip(str(reason))


def test_stored_jobs_and_examples_apply_and_lose_nothing(cluster):
    for life in recorded("jobs").values():
        old, new = life["job"], jobs.store(cluster, life["job"])
        assert not lost(old["spec"], new["spec"]) + lost(old["status"], new["status"])
    for name, spec in recorded("examples").items():
        manifest = yaml.safe_load((RELEASED / f"examples/{name}.yaml").read_text())
        assert not lost(spec, jobs.store(cluster, manifest)["spec"]), name


def test_a_job_that_was_stored_with_a_flag_that_is_now_refused_can_still_be_edited(cluster):
    flags = ["--disable-lora", "--disable-prefix-caching"]
    job = yaml.safe_load((PROJECT / "job.yaml").read_text()) | {"metadata": {"name": "flags"}}
    job["spec"] |= {"inference": {"args": flags}, "routerReplay": {"enabled": True}}
    crd = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/rljobs.rljob.dev"

    def patch(path, body):
        headers = {"Content-Type": "application/merge-patch+json"}
        return cluster.http.patch(path, json=body, headers=headers)

    def edit(**spec):
        return patch(f"{jobs.JOBS}/flags", {"spec": spec})

    today = cluster.request("GET", crd)["spec"]
    before = json.loads(re.sub("|".join(f" {flag}" for flag in flags), "", json.dumps(today)))
    assert patch(crd, {"spec": before}).is_success
    until(lambda: cluster.http.post(jobs.JOBS, json=job).is_success)
    assert patch(crd, {"spec": today}).is_success
    until(lambda: cluster.http.post(jobs.JOBS, json=job).status_code == 422)

    assert edit(suspend=True, inference={"replicas": 2}).is_success
    assert patch(f"{jobs.JOBS}/flags/scale", {"spec": {"replicas": 3}}).is_success
    assert patch(f"{jobs.JOBS}/flags/status", {"status": {"step": 1}}).is_success
    assert edit(routerReplay={"enabled": False}).is_success
    assert "without prefix caching" in edit(routerReplay={"enabled": True}).text
    assert "must not set" in edit(inference={"args": [*flags, "--seed=1"]}).text
    assert edit(inference={"args": []}).is_success
    cluster.request("DELETE", f"{jobs.JOBS}/flags")


def test_chart_values_give_the_same_objects_alerts_and_settings(cluster):
    for name, case in recorded("chart").items():
        old = case["rendered"]
        if "images" not in case["values"]:  # each release has its own
            del old["config"]["images"]
        assert not lost(old, jobs.render(cluster, ROOT / "charts/rljob", case["values"])), name


def test_the_operator_keeps_its_routes_and_metrics(cluster, tmp_path):
    job = yaml.safe_load((PROJECT / "job.yaml").read_text())
    assert not lost(recorded("operator"), jobs.operator_server(cluster, tmp_path, job))
