"""The recorded files, and how today's behaviour is compared with them."""

import json
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("released")
PROJECT = Path(__file__).with_name("project")


def recorded(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def lost(old, new, path=""):
    """Lists what `old` has and `new` lacks or changes. A mapping may gain keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{path}/{key} is gone" for key in old if key not in new]
        kept = (key for key in old if key in new)
        return gone + [loss for key in kept for loss in lost(old[key], new[key], f"{path}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return lost(dict(enumerate(old)), dict(enumerate(new)), path)
    return [] if old == new else [f"{path} was {old!r}, and is {new!r}"]


def members(names):
    """A set, in the form in which `lost` lets it grow."""
    return dict.fromkeys(sorted(names), True)


def until(condition, process):
    """Waits for a true value, which `process` must live to bring about."""
    deadline = time.monotonic() + 600
    while not (value := condition()):
        assert process.poll() is None, f"{process.args} ended with {process.returncode}"
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


def request(method, url, token=None, **options):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.request(method, url, headers=headers, timeout=120, trust_env=False, **options)


def metrics(url):
    """The type of each of our metrics, with the labels of those that have a sample."""
    found = {}
    for family in text_string_to_metric_families(request("GET", f"{url}/metrics").text):
        if family.name.startswith("rljob_") and "_process_" not in family.name:
            series = {sample.name: sorted(sample.labels) for sample in family.samples}
            found[family.name] = {"type": family.type, "labels": series}
    return found


def routes(url, paths, token=None):
    """The methods of each path, and whether it needs the token."""
    found = {}
    for path in paths:
        answer = request("OPTIONS", url + path, token)
        if answer.status_code == 405:
            guarded = request("OPTIONS", url + path).status_code == 401
            methods = members(answer.headers["Allow"].split(","))
            found[path] = {"methods": methods, "needsToken": guarded}
    return found
