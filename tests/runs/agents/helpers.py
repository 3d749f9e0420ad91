import json
import shutil
from pathlib import Path

from tests.rig import lines
from tests.runs.agents.policy import TEMPERATURE, THOUGHT

STEPS, SAMPLES = 2, 4


def job_settings(model):
    return {
        "model": {"name": str(model), "dtype": "float32", "maxLength": 1024},
        "lora": {"rank": 8},
        "dataset": {"source": "rows.jsonl", "format": "Chat"},
        "rewards": [],
        "rollout": {
            "promptsPerStep": 1,
            "samplesPerPrompt": SAMPLES,
            "maxTokens": 64,
            "temperature": TEMPERATURE,
        },
        "training": {"steps": STEPS, "learningRate": 0.0003},
        "sync": {"maxStaleness": 0},
        "output": {"saveRollouts": True},
        "inference": {"gpus": 0},
        "trainer": {"gpus": 0},
    }


def write_code(folder):
    shutil.copytree(Path(__file__).with_name("code"), folder, dirs_exist_ok=True)
    rows = (json.dumps({"prompt": f"Row {index}", "index": index}) for index in range(4))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    return folder


def assert_whole_exchange(sample):
    """vLLM has read the reasoning and the call, the tool has run, and the agent got the answer."""
    assert (sample["outcome"], sample["error"]) == ("finished", None), sample
    assert sample["prompt"][-1] == {"role": "user", "content": f"Row {sample['row']}"}
    asking, result, answer = sample["completion"]
    (call,) = asking["tool_calls"]
    assert (call["function"]["name"], asking["content"].strip()) == ("double", "")
    assert (result["role"], result["tool_call_id"]) == ("tool", call["id"])
    assert int(result["content"]) == 2 * call["function"]["arguments"]["n"]
    assert [turn["reasoning_content"].strip() for turn in (asking, answer)] == [THOUGHT] * 2
    assert sample["reward"] == int(answer["content"])
    counts = [sample["rewards"][f"agent/{name}"] for name in ("calls", "toolCalls", "samples")]
    assert counts == [2, 1, 1]


def assert_trained(output, steps=STEPS):
    metrics = lines(output / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [*range(1, steps + 1)]
    for line in metrics:
        samples = lines(output / f"rollouts/step-{line['step']:06}.jsonl")
        assert len(samples) == SAMPLES
        for sample in samples:
            assert_whole_exchange(sample)
        # The model is so sure of its lines that a wrong token in its context gives only 1e-9.
        assert line["mismatchKL"] < 1e-11
    assert max(line["gradNorm"] for line in metrics) > 1e-3
