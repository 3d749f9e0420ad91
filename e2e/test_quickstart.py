"""helm install, kubectl apply, and a real model learns."""

import re
import statistics
import time
from datetime import datetime

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from e2e import jobs
from e2e.kube import ROOT, read_lines, wait_for

LONGEST_NAME = "the-longest-name-that-a-job-may-have-is-42"
# Its variable VLLM_PORT=tcp://... would crash vLLM, were it injected.
VLLM_SERVICE = {
    "apiVersion": "v1",
    "kind": "Service",
    "metadata": {"name": "vllm"},
    "spec": {"ports": [{"port": 8000}]},
}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("device", "most_mismatch"), [("cpu", 1e-4), pytest.param("gpu", 1e-2, marks=pytest.mark.gpu)]
)
def test_the_quickstart_learns(namespace, tmp_path, device, most_mismatch):
    nodes = namespace.list("nodes")
    if device == "gpu" and not any("nvidia.com/gpu" in n["status"]["allocatable"] for n in nodes):
        pytest.skip("the cluster has no GPU: run `make e2e GPU=1` on a GPU host")
    namespace.apply(VLLM_SERVICE)
    manifest = jobs.quickstart(namespace, device)
    spec = manifest["spec"]
    spec["sync"]["maxStaleness"] = 0
    spec["inference"]["podTemplate"] = jobs.spread()

    manifest["metadata"]["name"] = LONGEST_NAME + "x"
    with pytest.raises(AssertionError, match=r"metadata\.name|at most 42"):
        jobs.submit(namespace, manifest)
    manifest["metadata"]["name"] = LONGEST_NAME
    job = jobs.submit(namespace, manifest)

    job.wait("two verified replicas", has_two_verified_replicas)
    replicas = job.pods("inference")
    shown_at = {}

    def succeeded(status):
        shown_at.setdefault(status["step"], time.time())
        return status["phase"] == "Succeeded"

    job.wait("success", succeeded)
    wait_for("every pod to be released", lambda: not job.pods(), 120)

    steps = spec["training"]["steps"]
    header, row = (line.split() for line in namespace.kubectl("get", "rljobs").splitlines())
    print(*header, "\n", *row)
    assert header[:5] == ["NAME", "PHASE", "STEP", "REWARD", "TOKENS/S"]
    assert row[:3] == [LONGEST_NAME, "Succeeded", f"{steps}/{steps}"]
    assert float(row[3]) == pytest.approx(job.status["reward"]) and int(row[4]) > 0

    lags = status_lags(job, shown_at)
    print(f"status lag: median {statistics.median(lags):.1f} s, worst {max(lags):.1f} s")
    assert statistics.median(lags) < 5

    if device == "cpu":  # the run's claim is ReadWriteOnce, and did not tie the pods to one node
        assert len({pod["spec"]["nodeName"] for pod in replicas}) == 2

    results = job.download(tmp_path)
    metrics = read_lines(results / "metrics.jsonl")
    rewards = [line["reward"] for line in metrics]
    mismatch = max(line["mismatchKL"] for line in metrics)
    solved = share_solved(spec["model"]["name"], results / "adapter")
    print(f"rewards {rewards}, worst mismatch KL {mismatch:.1e}, unseen prompts solved {solved}")
    assert [line["step"] for line in metrics] == list(range(1, steps + 1))
    assert {line["staleness"] for line in metrics} == {0}
    assert statistics.mean(rewards[:2]) < 0.3
    assert statistics.mean(rewards[-3:]) > 0.8
    assert mismatch < most_mismatch
    assert solved > 0.8


def has_two_verified_replicas(status):
    inference = status.get("inference", {})
    verified = [pod for pod in inference.get("pods", []) if pod.get("verified")]
    return inference.get("summary") == "2/2" and len(verified) == 2


def status_lags(job, shown_at):
    """From the trainer's log line for a step, until the RLJob showed that step or a later one."""
    log = job.namespace.kubectl("logs", f"job/{job.name}-trainer-1", "--timestamps")
    done_at = {
        int(step): datetime.fromisoformat(stamp).timestamp()
        for stamp, step in re.findall(r"^(\S+) .*step (\d+): reward", log, re.MULTILINE)
    }
    return [
        min(at for shown, at in shown_at.items() if shown >= step) - done
        for step, done in done_at.items()
        if step > min(shown_at)
    ]


def share_solved(model_name, adapter):
    """With plain peft, and none of our code."""
    folder = ROOT / "examples/quickstart"
    unseen = read_lines(folder / "test.jsonl")
    trained = {row["prompt"] for row in read_lines(folder / "train.jsonl")}
    assert trained.isdisjoint(row["prompt"] for row in unseen)

    tokenizer = AutoTokenizer.from_pretrained(model_name, local_files_only=True)
    base = AutoModelForCausalLM.from_pretrained(
        model_name, dtype=torch.float32, local_files_only=True
    )
    prompts = tokenizer([row["prompt"] for row in unseen], return_tensors="pt")
    tokens = PeftModel.from_pretrained(base, adapter).generate(
        **prompts, max_new_tokens=2, do_sample=False
    )
    answers = tokenizer.batch_decode(tokens[:, prompts.input_ids.shape[1] :])
    return statistics.mean(
        answer.strip() == row["answer"] for answer, row in zip(answers, unseen, strict=True)
    )
