"""The chart's PodMonitors, alerts and dashboard, under a real Prometheus."""

import asyncio
import functools
import json
import re
import shutil
import subprocess
import time
from string import Template

import httpx
import pytest
import yaml
from prometheus_client import start_http_server
from pydantic.alias_generators import to_snake

from rljob.api.spec import Spec
from rljob.learner.learner import TorchLearner
from rljob.task.task import Task
from rljob_operator.config import OperatorConfig
from tests.engines import real_engine
from tests.models import tiny_model
from tests.operator.cluster import ROOT
from tests.operator.process import NAMESPACE
from tests.prometheus import (
    WARNED,
    documented,
    exported,
    ours,
    prometheus,
    promtool,
    require,
    whole_recipe,
)
from tests.rig import merge
from tests.runs.helpers import write_job

ON = [f"monitoring.{part}.enabled=true" for part in ("podMonitor", "rules", "dashboard")]
RECIPE = "Warm start, teacher and mix"
pytestmark = pytest.mark.slow


@functools.cache
def render(*values):
    """The chart's objects, by kind and name."""
    command = [require("helm"), "template", "rljob", ROOT / "charts/rljob", f"-n={NAMESPACE}"]
    command += [f"--set={value}" for value in ("crd.install=false", *values)]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(text) if one}


def write_rules(folder, *values):
    rules = render(*ON, *values)["PrometheusRule", "rljob-alerts"]["spec"]
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    return folder / "rules.yaml"


def dashboard():
    return json.loads(render(*ON)["ConfigMap", "rljob-dashboard"]["data"]["rljob.json"])


def queries_by_row(variables):
    rows = {}
    for panel in dashboard()["panels"]:
        if panel["type"] == "row":
            row = rows[panel["title"]] = []
        row += [Template(one["expr"]).substitute(variables) for one in panel.get("targets", [])]
    return rows


async def assert_all_have_data(server, queries):
    deadline = time.monotonic() + 120
    while queries := [query for query in queries if not await server.query(query)]:
        assert time.monotonic() < deadline, "\n".join(queries)
        await asyncio.sleep(0.5)


def test_monitoring_is_off_by_default_and_lets_prometheus_in_when_on():
    def peers(*values):
        settings = render(*values)["ConfigMap", "rljob-operator"]["data"]["config.yaml"]
        return OperatorConfig.model_validate(yaml.safe_load(settings)).metrics_from

    names = {name for _, name in render(*ON).keys() - render().keys()}
    assert names == {"rljob-jobs", "rljob-operator", "rljob-alerts", "rljob-dashboard"}
    assert not peers() and "prometheus" in str(peers(*ON))
    given = "monitoring.from[0].ipBlock.cidr=10.0.0.0/8"
    assert peers(given) == peers(*ON, given) == [{"ipBlock": {"cidr": "10.0.0.0/8"}}]


def test_a_namespaced_install_watches_only_its_namespaces(tmp_path):
    values = "watchNamespaces={a,b}", "monitoring.podMonitor.labels.release=prom"
    monitor = render(*ON, *values)["PodMonitor", "rljob-jobs"]
    assert monitor["spec"]["namespaceSelector"] == {"matchNames": ["a", "b"]}
    assert monitor["metadata"]["labels"]["release"] == "prom"
    write_rules(tmp_path, *values)
    shutil.copy(ROOT / "tests/operator/alerts.yaml", tmp_path)
    with pytest.raises(AssertionError, match=r"got:\s*\[\]"):  # its jobs are in another namespace
        promtool("test", "rules", tmp_path / "alerts.yaml")


def test_each_alert_fires_for_its_fault_and_only_then(tmp_path):
    rules = write_rules(tmp_path)
    promtool("check", "rules", rules)
    promtool("test", "rules", shutil.copy(ROOT / "tests/operator/alerts.yaml", tmp_path))
    (group,) = yaml.safe_load(rules.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == documented("Alerts")


def test_the_dashboards_panels_do_not_overlap():
    cells = [
        (x, y)
        for at in (panel["gridPos"] for panel in dashboard()["panels"])
        for x in range(at["x"], at["x"] + at["w"])
        for y in range(at["y"], at["y"] + at["h"])
    ]
    assert len(cells) == len(set(cells)) == 24 * (max(y for _, y in cells) + 1)


async def test_the_queries_about_a_warm_start_a_teacher_and_a_mix_have_data(tmp_path):
    labels = {"namespace": "ml", "rljob": "recipe"}
    queries = queries_by_row(labels | {"__rate_interval": "5m"})[RECIPE]
    source, _ = start_http_server(0, "127.0.0.1", whole_recipe())
    target = {"targets": [f"127.0.0.1:{source.server_port}"], "labels": labels}
    scrape = {"job_name": "coordinator", "scrape_interval": "1s", "static_configs": [target]}
    try:
        async with prometheus(tmp_path, {"scrape_configs": [scrape]}) as server:
            await assert_all_have_data(server, queries)
    finally:
        source.shutdown()
        source.server_close()


def scrape_configs(monitor, pods, addresses):
    """What the Prometheus operator makes of a PodMonitor. `addresses` is by the port's name."""
    selector, namespaces = monitor["spec"]["selector"], monitor["spec"]["namespaceSelector"]
    wanted = {key: [value] for key, value in selector.get("matchLabels", {}).items()}
    wanted |= {one["key"]: one["values"] for one in selector.get("matchExpressions", [])}
    for endpoint in monitor["spec"]["podMetricsEndpoints"]:
        (pod,) = (
            pod["metadata"]
            for pod in pods
            for container in (*pod["spec"]["containers"], *pod["spec"].get("initContainers", []))
            if endpoint["port"] in [port["name"] for port in container.get("ports", [])]
            and all(pod["metadata"]["labels"].get(key) in ok for key, ok in wanted.items())
        )
        assert namespaces.get("any") or pod["namespace"] in namespaces["matchNames"]
        labels = {"namespace": pod["namespace"], "pod": pod["name"]} | {
            "__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", key): value
            for key, value in pod["labels"].items()
        }
        yield {
            "job_name": endpoint["port"],
            "honor_labels": endpoint.get("honorLabels", False),
            "static_configs": [{"targets": [addresses[endpoint["port"]]], "labels": labels}],
            "relabel_configs": [
                {to_snake(key): value for key, value in one.items()}
                for one in endpoint.get("relabelings", [])
            ],
        }


@pytest.fixture
def experts(tmp_path):
    """A job for all of the dashboard but RECIPE, and its vLLM, which starts in the background."""
    model = tiny_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=2, num_experts=4)
    held_out = {"name": "test", "maxPrompts": 1}
    manifest = write_job(
        tmp_path / "job",
        model,
        routerReplay={"enabled": True},
        evaluation={"everySteps": 1000, "datasets": [held_out]},
        rollout={"promptsPerStep": 1, "maxTokens": 2},
        checkpoint={"everySteps": 1},
        sync={"verify": False},
        training={"steps": 100_000},
    )
    settings = yaml.safe_load(manifest.read_text())["spec"]
    with real_engine(Spec.model_validate(settings)) as engine:
        yield settings, engine


@pytest.mark.vllm
async def test_prometheus_scrapes_a_run_and_every_query_has_data(
    experts, apply, site, rig, tmp_path
):
    """The pods are the real operator's. With no kubelet, their processes run here."""
    require("prometheus")
    settings, engine = experts
    job = apply("sums")
    job.running()
    template = render(*ON)["Deployment", "rljob-operator"]["spec"]["template"]
    operator = merge(template, {"metadata": {"name": "operator", "namespace": NAMESPACE}})
    pods = [*job.live_pods(), operator]

    rig.set(**settings)
    replica = await rig.replica(engine.wait(), routing=True)
    trainer = rig.trainer(learner=TorchLearner(), start_task=Task.start, code=tmp_path / "job")
    trainer.attempt.learning.resume([WARNED])
    urls = {
        "coordinator": rig.url,
        "sidecar": replica.url,
        "health": f"http://127.0.0.1:{site.operator.port}",
    }
    addresses = {port: url.removeprefix("http://") for port, url in urls.items()}
    monitors = [one for (kind, _), one in render(*ON).items() if kind == "PodMonitor"]
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "rule_files": [str(write_rules(tmp_path))],
        "scrape_configs": [
            one for monitor in monitors for one in scrape_configs(monitor, pods, addresses)
        ],
    }
    variables = {"namespace": job.namespace, "rljob": "sums", "__rate_interval": "5m"}
    queries = [
        one for title, row in queries_by_row(variables).items() if title != RECIPE for one in row
    ]
    assert len(queries) > 30
    queries.append(f'rljob_operator_job_stalled{{namespace="{job.namespace}", rljob="sums"}}')
    async with prometheus(tmp_path, config) as server:
        await trainer.reaches(2)
        await assert_all_have_data(server, queries)
        for variable in dashboard()["templating"]["list"][1:]:
            query = Template(variable["query"]).substitute(variables)
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
            assert [one["metric"][label] for one in await server.query(series)] == [
                variables[label]
            ]
        (group,) = (await server.get("rules"))["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}
        assert not await server.query('ALERTS{alertname!="RLJobMismatch"}')
        assert not await server.query('{__name__="vllm:lora_requests_info"}')

    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        texts = {port: (await client.get(f"{url}/metrics")).text for port, url in urls.items()}
    await trainer.kill()
    for text in texts.values():
        promtool("check", "metrics", stdin=ours(text))
    assert exported(texts["health"]) == documented("The operator")
    assert rig.metrics()[-1].keys() <= documented("Columns of metrics.jsonl")
