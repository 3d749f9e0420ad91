"""The job's OpenAI API, reached as the manual says: by port-forward, with the key in its Secret."""

import base64
import contextlib
import re
import subprocess

import openai


@contextlib.contextmanager
def chat_client(job):
    namespace = job.namespace
    secret = namespace.get("secret", job.status["chat"]["secretName"])
    command = ["kubectl", "-n", namespace.name, "port-forward", f"service/{job.name}-chat", ":8090"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
        try:
            address = re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline())[0]
            key = base64.b64decode(secret["data"]["chat"]).decode()
            with openai.OpenAI(base_url=f"http://{address}/v1", api_key=key) as client:
                yield client
        finally:
            forward.kill()


def check_chat(job):
    """It answers with weights that are as new as the job's staleness allows."""
    step = job.status["step"]
    spec = job.namespace.get("rljob", job.name)["spec"]
    staleness = spec["sync"]["maxStaleness"]
    with chat_client(job) as client:
        reply = client.completions.create(model="policy", prompt="Hello", max_tokens=2)
    if spec["training"]["weights"] == "Full":  # vLLM has one model, whose name is fixed
        assert reply.model == "policy" and reply.usage.completion_tokens
    else:
        assert int(reply.model.split("-")[0].removeprefix("v")) >= step - 1 - staleness
