"""An agent trains from pods of its own, which can reach little and may be lost."""

import json
from base64 import b64decode

import pytest

from e2e import jobs
from e2e.checks import check_history, name_of, steps_go_on
from e2e.kube import ROOT, python_image, read_lines, wait_for
from rljob.api.agent import GATEWAY_PORT, PROGRAM_ROUTE
from rljob.api.wire import CHAT_PORT, COORDINATOR_PORT, SIDECAR_PORT

PASSWORD = "for-the-trainer-alone"
ADAPTER = f"/v1/adapters/{'0' * 64}"
COORDINATOR_ROUTES = [
    ("GET", "/v1/report"),
    ("PUT", "/v1/settings"),
    ("POST", "/v1/replicas"),
    ("GET", ADAPTER),
]


@pytest.mark.usefixtures("tiny_task")
def test_a_job_loses_a_sandbox_which_could_reach_only_its_episodes(namespace, plugin, tmp_path):
    namespace.kubectl("create", "secret", "generic", "hub", f"--from-literal=key={PASSWORD}")
    manifest = jobs.tiny("agent")
    spec = manifest["spec"]
    del spec["rewards"]
    spec["rollout"] |= {"promptsPerStep": 6, "samplesPerPrompt": 3}
    spec["env"] = [{"name": "HUB", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "key"}}}]
    no_python = {"name": "sandbox", "env": [{"name": "PATH", "value": "/nowhere"}]}
    sandbox = {"image": python_image(), "replicas": 2}
    spec["agent"] = {
        "function": "agent:solve",
        "sandbox": sandbox | {"podTemplate": {"spec": {"containers": [no_python]}}},
    }
    job = jobs.submit(namespace, manifest)

    job.wait("word of the lack", lambda status: "has no python3" in status.get("message", ""))
    job.patch(agent={"sandbox": {"podTemplate": None}})
    wait_for_sandboxes(job)
    steps_go_on(job, replicas=1)
    victim, other = job.pods("sandbox")
    assert victim["spec"]["nodeName"] != other["spec"]["nodeName"]
    plugin("logs", job.name, "--role=sandbox", "--index=1")

    # From here on no episode in that pod ends, so the run goes on only if they are played again.
    hold = ": >/tmp/hold; until [ -s /tmp/key ]; do sleep 0.2; done; sleep 1; cat /tmp/key"
    key = namespace.kubectl("exec", name_of(victim), "--", "sh", "-c", hold).split()[0]
    check_reach(job, victim, key)
    namespace.kubectl("delete", "pod", name_of(victim))
    steps_go_on(job)
    wait_for_sandboxes(job)

    job.patch(training={"steps": max(job.status["step"] + 5, 16)})
    status = job.wait_for_phase("Succeeded")
    wait_for("every pod to be released", lambda: not job.pods(), 120)
    assert (status["attempt"], status["restarts"]) == (1, 0) and "agent" not in status
    folder = job.download(tmp_path / "run")
    check_history(folder, status["step"])
    assert not any(line["skipped"] for line in read_lines(folder / "outcomes.jsonl"))
    steps = read_lines(folder / "metrics.jsonl")
    assert {step["rewards"]["agent/finished"] for step in steps} == {1}


def wait_for_sandboxes(job):
    job.wait("two sandboxes", lambda status: status.get("agent", {}).get("sandboxes") == 2)


def check_reach(job, pod, key):
    """Tries the job's routes from inside `pod`, with its token and with an episode's `key`."""
    namespace = job.namespace
    secret = namespace.get("secret", job.status["chat"]["secretName"])["data"]
    tokens = {purpose: b64decode(value).decode() for purpose, value in secret.items()}
    token = tokens.pop("sandbox")
    leader, replica = (job.pods(role)[0]["status"]["podIP"] for role in ("trainer", "inference"))
    gateway = f"http://{leader}:{GATEWAY_PORT}"
    expected = {
        ("GET", f"{gateway}/v1/models", key): [200],
        ("GET", f"{gateway}/v1/models", token): [401],
        ("GET", gateway + PROGRAM_ROUTE, token): [200],
        ("GET", gateway + PROGRAM_ROUTE, key): [401],
    }
    for bearer in (token, key):
        for method, path in [*COORDINATOR_ROUTES, ("GET", "/metrics")]:
            expected[method, gateway + path, bearer] = [404]
        for method, url in [
            *((m, f"http://{leader}:{COORDINATOR_PORT}{path}") for m, path in COORDINATOR_ROUTES),
            ("GET", f"http://{replica}:{SIDECAR_PORT}{ADAPTER}"),
            ("GET", f"http://{replica}:{CHAT_PORT}/v1/models"),
        ]:
            expected[method, url, bearer] = [401, None]

    command = ("exec", "-i", name_of(pod), "--", "python3", "-", json.dumps([*expected]))
    script = (ROOT / "e2e/inside_sandbox.py").read_bytes()
    found = json.loads(namespace.kubectl(*command, stdin=script))
    answers = dict(zip(expected, found["statuses"], strict=True))
    assert not {ask: status for ask, status in answers.items() if status not in expected[ask]}
    assert not found["hasRLJob"]
    assert token in found["text"] and "def solve" in found["text"]  # so the search works
    assert not [one for one in (*tokens.values(), PASSWORD) if one in found["text"]]
    assert "prompts.jsonl:" not in found["text"]
    private = ("/storage", "/code", "/model", "/etc/rljob", "/run/secrets", "/var/run/secrets")
    assert "/tmp" in found["mounts"]
    assert not [at for at in found["mounts"] if at.startswith(private)]
