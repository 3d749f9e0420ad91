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
