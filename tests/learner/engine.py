"""A real vLLM that scores the learner's probes."""

import contextlib
import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch

from rljob.api.engine import BASE_MODEL
from tests.engines import real_engine


class Engine:
    def __init__(self, server):
        self.client, self.folder, self.wait = server.client, server.folder, server.wait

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

    def swap(self, tensors):
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            safetensors.torch.save_file(tensors, Path(folder, "model.safetensors"))
            self.post("/pause?mode=keep&clear_cache=true")
            self.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": folder})
            self.post("/resume")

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
    with real_engine(spec) as server:
        yield Engine(server)
