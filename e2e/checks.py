"""What a disturbed run must still do."""

import re
import statistics
from collections import Counter

from e2e.kube import ROOT, condition, read_lines


def name_of(pod):
    return pod["metadata"]["name"]


def steps_go_on(job, replicas=None):
    """Wait until that many replicas serve, and then for steps that no attempt has made before."""
    if replicas:
        job.wait(
            f"{replicas} of {replicas} replicas",
            lambda status: (
                condition(status, "Ready").get("status") == "True"
                and status["inference"]["summary"] == f"{replicas}/{replicas}"
            ),
        )
    step = job.status.get("step", 0)
    return job.wait("more steps", lambda status: status.get("step", 0) >= step + 3)


def check_history(folder, steps):
    assert [line["step"] for line in read_lines(folder / "metrics.jsonl")] == [*range(1, steps + 1)]
    assert len([*folder.glob("adapter/*.safetensors"), *folder.glob("model/*.safetensors")]) == 1

    outcomes = read_lines(folder / "outcomes.jsonl")
    draws = Counter(
        tuple(draw[:2]) for line in outcomes for draw in line["trained"] + line["skipped"]
    )
    assert set(draws.values()) == {1}, "a prompt was used twice in one epoch"
    rows = len(read_lines(ROOT / "e2e/task/prompts.jsonl"))
    whole_epochs = range(min(draws)[0], max(draws)[0] - 1)  # the last two may still be open
    assert whole_epochs
    assert {(epoch, row) for epoch in whole_epochs for row in range(rows)} <= set(draws)


def follow(plugin, job):
    """Starts `watch` and `logs`. Returns a check that they followed the job to its last step."""
    watched, logged = plugin.start("watch", job.name), plugin.start("logs", job.name, "--follow")

    def check(steps):
        shown = re.findall(r"^step +(\d+)/", watched(), re.MULTILINE)
        assert set(map(int, shown)) == set(range(1, steps + 1))
        assert "step 1: reward" in logged() and f"step {steps}: reward" in logged()

    return check


def share_solved(model_name, folder, adapter=None):
    """With plain transformers and peft, and none of our code."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    unseen = read_lines(folder / "test.jsonl")
    trained = {row["prompt"] for row in read_lines(folder / "train.jsonl")}
    assert trained.isdisjoint(row["prompt"] for row in unseen)

    tokenizer = AutoTokenizer.from_pretrained(model_name, local_files_only=True)
    base = AutoModelForCausalLM.from_pretrained(
        model_name, dtype=torch.float32, local_files_only=True
    )
    model = PeftModel.from_pretrained(base, adapter) if adapter else base
    prompts = tokenizer([row["prompt"] for row in unseen], return_tensors="pt")
    tokens = model.generate(**prompts, max_new_tokens=2, do_sample=False)
    answers = tokenizer.batch_decode(tokens[:, prompts.input_ids.shape[1] :])
    return statistics.mean(
        answer.strip() == row["answer"] for answer, row in zip(answers, unseen, strict=True)
    )
