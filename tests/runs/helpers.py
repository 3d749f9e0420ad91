"""`rljob run` as a user calls it."""

import contextlib
import json
import subprocess
import sys
import time

import psutil
import yaml

from tests.rig import merge
from tests.vision import picture

REWARD = """
def high(completion_ids, **_):
    return [sum(token >= 128 for token in ids) / len(ids) for ids in completion_ids]
"""
LATENT_ON_A_CPU = {
    # With its own kernels for latent attention, vLLM has no prefix cache, which routing needs.
    "env": [{"name": "VLLM_MLA_DISABLE", "value": "1"}],
    # The rotary kernel gives wrong logprobs here, and the replica would fail verification.
    "inference": {"args": ['-cc={"mode":0,"custom_ops":["all","-rotary_embedding"]}']},
}


def write_job(folder, model, /, **changes):
    """A task that a tiny random model can learn: say high bytes."""
    folder.mkdir(exist_ok=True)
    spec = {
        "model": {"name": str(model), "dtype": "float32", "maxLength": 64},
        "lora": {"rank": 8},
        "dataset": {"source": "rows.jsonl", "format": "Raw"},
        "rewards": [{"name": "high", "function": "rewards:high"}],
        "rollout": {"promptsPerStep": 2, "samplesPerPrompt": 4, "maxTokens": 4},
        "training": {"steps": 3, "learningRate": 0.003},
        "sync": {"maxStaleness": 0},
        "inference": {"gpus": 0},
        "trainer": {"gpus": 0},
    }
    job = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": "test"}}
    (folder / "job.yaml").write_text(yaml.safe_dump(job | {"spec": merge(spec, changes)}))
    (folder / "rewards.py").write_text(REWARD)
    rows = (json.dumps({"prompt": f"Row {number}:"}) + "\n" for number in range(11))
    (folder / "rows.jsonl").write_text("".join(rows))
    return folder / "job.yaml"


class Run:
    def __init__(self, manifest, output, environment=None):
        self.output, self._log = output, output.with_suffix(".out")
        command = [sys.executable, "-m", "rljob.cli", "run", str(manifest), f"--output={output}"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def text(self):
        return self._log.read_text()

    @property
    def step(self):
        metrics = self.output / "metrics.jsonl"
        return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

    def children(self, naming=""):
        with contextlib.suppress(psutil.NoSuchProcess):
            found = psutil.Process(self.process.pid).children(recursive=True)
            return [child for child in found if naming in " ".join(child.cmdline())]
        return []

    def reaches(self, step):
        while self.step < step:
            assert self.process.poll() is None, self.text
            time.sleep(0.01)

    def says(self, words, log=None):
        """Wait for them in its output, or in that one of its logs."""
        file = self.output / "logs" / log if log else self._log
        while not (file.exists() and words in file.read_text()):
            assert self.process.poll() is None, self.text
            time.sleep(0.05)

    def ends(self, code):
        assert self.process.wait() == code, self.text
        return self.text

    def kill(self):
        """As a power cut would."""
        if self.process.poll() is None:
            children = self.children()
            for process in (*reversed(children), self.process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()


def add_pictures(job):
    """Give the job's rows pictures of several sizes: none, one or two each."""
    rows = []
    for number in range(11):
        names = [f"{number}-{place}.png" for place in range((number + 1) % 3)]
        for place, name in enumerate(names):
            picture(2 * number + place, (64 + 32 * (number % 2), 64)).save(job.parent / name)
        rows.append({"prompt": f"Row {number}:\n" + "<image>" * len(names), "images": names})
    (job.parent / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return job
