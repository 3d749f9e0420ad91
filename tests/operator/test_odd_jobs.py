"""Jobs that are too large or too deep, or whose trainer says odd things, are still explained."""

import json

import pytest

from rljob_operator.objects import KINDS
from tests.api.samples import manifest
from tests.operator.cluster import until


def events(site, namespace):
    return [event["reason"] for event in site.cluster.list("Event", namespace)]


@pytest.mark.parametrize("depth", [260, 9000])
def test_a_deep_job_is_told_so_and_harms_no_other(apply, site, namespace, depth):
    text = json.dumps(manifest("deep", model={"chatTemplateArgs": {"a": "HERE"}}))
    text = text.replace('"HERE"', "[" * depth + "]" * depth)
    path, headers = KINDS["RLJob"].path(namespace), {"Content-Type": "application/json"}
    assert site.cluster.http.post(path, content=text, headers=headers).is_success
    until(lambda: "nested more than 100 deep" in site.cluster.http.get(f"{path}/deep").text)
    assert "JobTooLarge" in events(site, namespace)
    apply().running()
    assert site.operator.alive


def test_a_job_with_no_room_for_a_status_gets_an_event(apply, site, namespace):
    def fits(size):
        body = manifest("large", model={"chatTemplateArgs": {"a": "x" * size}})
        return site.cluster.http.post(KINDS["RLJob"].path(namespace), json=body).is_success

    assert any(map(fits, range(3 * 2**19, 3 * 2**19 - 5000, -100)))
    until(lambda: "JobTooLarge" in events(site, namespace))


def test_what_a_trainer_says_cannot_steer_the_operators_log(apply, site):
    job = apply()
    _, coordinator = job.running()
    coordinator.fields["warnings"] = [{"reason": "Unscored", "message": "\x1b[2Jred\nforged"}]
    log = until(lambda: "forged" in (text := site.operator.log.read_text()) and text)
    assert r"\x1b[2Jred" in log and "\x1b" not in log and "\nforged" not in log


@pytest.mark.parametrize("reason", ["SourceUnavailable", "StorageFailing"])
def test_an_outage_at_the_start_is_shown_at_once(apply, site, reason):
    site.kubelet.starts = lambda pod: "trainer" not in pod["metadata"]["name"]
    job = apply()
    notice = {"reason": reason, "message": "it answers 503"}
    site.kubelet.start(job.pod("trainer"), state="Starting", notice=notice)
    assert job.wait_for("Progressing", "False", reason)["message"] == "it answers 503"
