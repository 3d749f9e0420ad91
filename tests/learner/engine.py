"""A real vLLM, started as a job starts it, that scores the learner's probes."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np

from rljob.api.engine import BASE_MODEL, ENGINE_CONFIG, engine_command, engine_environment


class Engine:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder
        transport = httpx.HTTPTransport(uds=str(folder / "socket"))
        self.client = httpx.Client(transport=transport, base_url="http://localhost", timeout=300)

    def wait(self):
        while self.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if self.client.get("/health").is_success:
                    return
            time.sleep(0.2)
        raise AssertionError(f"vLLM did not start:\n{(self.folder / 'log').read_text()[-5000:]}")

    def post(self, path, **body):
        response = self.client.post(path, json=body)
        assert response.is_success, response.text
        return response

    def load(self, export, **changes):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        (folder / "adapter_config.json").write_text(json.dumps(export.config | changes))
        (folder / "adapter_model.safetensors").write_bytes(export.weights)
        self.post(
            "/v1/load_lora_adapter",
            lora_name=folder.name,
            lora_path=str(folder),
            is_3d_lora_weight=bool(export.config["target_parameters"]),
        )
        return folder.name

    def gap(self, probe, model=BASE_MODEL):
        """The median difference from the probe, in tolerances: a replica passes up to 1."""
        reply = self.post(
            "/inference/v1/generate",
            model=model,
            token_ids=probe.tokens,
            sampling_params={"max_tokens": 1, "prompt_logprobs": 0},
        )
        rows = zip(probe.tokens[1:], reply.json()["prompt_logprobs"][1:], strict=True)
        logprobs = np.array([row[str(token)]["logprob"] for token, row in rows])
        return float(np.median(abs(logprobs - probe.logprobs))) / probe.tolerance


@contextlib.contextmanager
def engine_for(spec):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / ENGINE_CONFIG).write_text("seed: 0\n")
        command = engine_command(spec, vllm="vllm", folder=name, listen=[f"--uds={name}/socket"])
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                command,
                env=os.environ | engine_environment(spec),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield Engine(process, folder)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
