"""What Prometheus gets from a sidecar."""

import math

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from rljob.sidecar import server
from tests.rig import CHAT_TOKEN, until


async def scrape(url):
    """Values by name, followed by the values of their labels."""
    async with aiohttp.request("GET", f"{url}/metrics", raise_for_status=True) as response:
        families = text_string_to_metric_families(await response.text())
    return {
        " ".join([name.removeprefix("rljob_sidecar_"), *labels.values()]): value
        for family in families
        for name, labels, value, *_ in family.samples
    }


async def test_the_figures_are_those_of_the_run(rig):
    replica = await rig.replica()
    replica.engine.errors = [(429, "busy")]
    trainer = rig.trainer()
    trainer.child.awake.clear()
    await until(lambda: len(replica.engine.rollouts) == 12)
    early = await scrape(replica.url)
    headers = {"Authorization": f"Bearer {CHAT_TOKEN}"}
    async with aiohttp.request("POST", f"{replica.chat_url}/v1/completions", headers=headers):
        pass
    trainer.child.awake.set()
    await trainer.succeeds()
    late = await scrape(replica.url)

    assert (early["policy_version"], early["loaded_adapters"]) == (0, 1)
    assert late["policy_version"] >= 5
    assert late["ready"] == late["verified"] == late["engine_up"] == 1
    assert late["requests_total rollout 200"] == len(replica.engine.rollouts) == 32
    assert late["requests_total rollout 429"] == late["requests_total chat 400"] == 1
    assert early["adapter_fetch_seconds_count"] == early["adapter_load_seconds_count"] == 3
    sent = trainer.attempt.metrics.get_sample_value("rljob_adapter_sent_bytes_total")
    assert 0 < early["adapter_received_bytes_total coordinator"] < sent
    assert late["adapter_received_bytes_total peer"] == 0
    assert late["vllm:generation_tokens_total 0"] == replica.engine.tokens
    assert not [key for key in late for name in replica.engine.loads if name in key]


async def test_our_own_are_served_while_vllm_is_frozen_or_down(rig, monkeypatch):
    monkeypatch.setattr(server, "SCRAPE_SECONDS", 0.1)
    rig.set(training={"steps": 1})
    replica = await rig.replica()
    await rig.trainer().succeeds()
    replica.engine.answering.clear()
    frozen = await scrape(replica.url)
    assert frozen["ready"] == 1
    assert not [key for key in frozen if key.startswith("vllm:")]

    await replica.engine.stop()
    while (down := await scrape(replica.url))["engine_up"]:
        pass
    assert (down["ready"], down["verified"], down["faults_total EngineDown"]) == (0, 0, 1)
    assert math.isnan(down["policy_version"])
