"""What the release stored and installed, on a real API server with today's chart."""

import pytest
import yaml

from tests.compatibility import jobs
from tests.compatibility.common import PROJECT, RELEASED, ROOT, lost, recorded
from tests.compatibility.internals import Unavailable, control_plane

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


def test_chart_values_give_the_same_objects_alerts_and_settings(cluster):
    for name, case in recorded("chart").items():
        old = case["rendered"]
        if "images" not in case["values"]:  # each release has its own
            del old["config"]["images"]
        assert not lost(old, jobs.render(cluster, ROOT / "charts/rljob", case["values"])), name


def test_the_operator_keeps_its_routes_and_metrics(cluster, tmp_path):
    job = yaml.safe_load((PROJECT / "job.yaml").read_text())
    assert not lost(recorded("operator"), jobs.operator_server(cluster, tmp_path, job))
