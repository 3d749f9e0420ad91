"""Code and data that were written for other systems run as they are."""

from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import trl

from rljob.api.training import Model
from rljob.task.text.tokenizer import Tokenizer
from tests.models import byte_tokenizer
from tests.task.helpers import Says, rewards

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is 6 times 7?"}]


def parquet(rows):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


async def test_rewards_from_trl(start):
    overlong = {"max_completion_len": 40, "soft_punish_cache": 20}
    task = await start(
        {"data.jsonl": [{"prompt": QUESTION, "solution": r"$\frac{84}{2}$"}]},
        rewards=[
            {"name": "right", "function": "trl.rewards:accuracy_reward", "timeoutSeconds": 300},
            {"name": "form", "function": "trl.rewards:think_format_reward"},
            {
                "name": "long",
                "function": "trl.rewards:get_soft_overlong_punishment",
                "args": overlong,
            },
        ],
    )
    group = await task.rollout(0, Says(r"<think>Hmm.</think>\boxed{42}", r"\boxed{41}"))
    assert [episode.rewards for episode in group.episodes] == [
        {"right": 1, "form": 1, "long": -0.5},
        {"right": 0, "form": 0, "long": 0},
    ]


async def test_verl_scorers_on_a_file_in_verls_layout(start):
    code = """
        def compute_score(data_source, solution_str, ground_truth, extra_info=None):
            assert (data_source, extra_info["split"]) == ("openai/gsm8k", "train")
            right = solution_str.endswith(ground_truth)
            return {"score": 1.0 if right else -1.0, "acc": right, "pred": solution_str}
    """
    row = {
        "data_source": "openai/gsm8k",
        "prompt": QUESTION,
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": "42"},
        "extra_info": {"split": "train", "index": 0},
    }
    # skyrl-gym ships verl's GSM8K scorer.
    theirs = {"function": "skyrl_gym.envs.gsm8k.utils:compute_score", "args": {"format_score": 0.1}}
    task = await start(
        {"m.py": code, "train.parquet": parquet([row])},
        dataset={"source": "train.parquet"},
        rewards=[{"name": "own", "function": "m:compute_score"}, {"name": "gsm8k"} | theirs],
    )
    group = await task.rollout(0, Says("#### 42", "#### 41"))
    assert [episode.rewards for episode in group.episodes] == [
        {"own": 1, "own/acc": 1, "gsm8k": 1},
        {"own": -1, "own/acc": 0, "gsm8k": 0.1},
    ]


@pytest.mark.parametrize(
    "factory", ["skyrl_gym:make", "skyrl_gym.envs.gsm8k.multi_turn_env:GSM8kMultiTurnEnv"]
)
async def test_an_environment_from_skyrl_gym(start, factory):
    row = {
        "prompt": QUESTION,
        "env_class": "gsm8k_multi_turn",
        "reward_spec": {"method": "rule", "ground_truth": "42"},
    }
    task = await start(
        {"train.parquet": parquet([row])},
        dataset={"source": "train.parquet"},
        environment={"factory": factory, "maxTurns": 2},
    )
    group = await task.rollout(0, Says(["#### 41", "#### 42"], ["No.", "No."]))
    assert rewards(group) == pytest.approx([0.1 + 1, 0])
    assert "final numeric answer" in group.episodes[0].completion[1]["content"]
    assert group.episodes[0].rewards["environment/steps"] == 2


async def test_a_task_from_reasoning_gym(start):
    code = """
        import reasoning_gym

        puzzles = reasoning_gym.create_dataset("leg_counting", size=1000, seed=1)

        def make(row):
            return puzzles[row["index"]]

        def score(completions, index, **kwargs):
            return [puzzles.score_answer(c, puzzles[i]) for c, i in zip(completions, index)]
    """
    task = await start(
        {"m.py": code, "data.jsonl": [{"index": index} for index in range(3)]},
        dataset={"transform": "m:make", "promptColumn": "question"},
        rewards=[{"name": "r", "function": "m:score"}],
    )
    group = await task.rollout(2, Says(task.training[0].rows[2].answer, "none"))
    assert "legs" in group.prompt
    assert rewards(group) == [1, 0]


@pytest.mark.parametrize(
    ("template", "end", "role"),
    [
        ("qwen2_5", "<|im_end|>", "tool"),
        ("qwen3", "<|im_end|>", "tool"),
        ("qwen3", "<|im_end|>", "user"),
        ("qwen3_coder", "<|im_end|>", "tool"),
        ("llama3_1", "<|eot_id|>", "tool"),
        ("gemma3", "<end_of_turn>", "user"),
        ("glm4moe", "<|observation|>", "tool"),
        ("mistral", "</s>", "user"),
    ],
)
def test_a_reply_is_framed_as_a_real_chat_template_frames_it(tmp_path, template, end, role):
    real = byte_tokenizer()
    real.add_special_tokens({"extra_special_tokens": [end], "bos_token": "<s>", "eos_token": end})
    real.chat_template = (Path(trl.__path__[0]) / f"chat_templates/{template}.jinja").read_text()
    real.save_pretrained(tmp_path)
    tokenizer = Tokenizer(Model(name=str(tmp_path)), None)

    turn, reply = {"role": "assistant", "content": "SAID"}, {"role": role, "content": "7"}
    whole = tokenizer.render([*QUESTION, turn, reply]).tokens
    between = tokenizer.between_turns(QUESTION, real.eos_token_id, [reply], None).tokens
    ours = np.concatenate([list(b"SAID"), [real.eos_token_id], between])
    assert whole[-len(ours) :].tolist() == ours.tolist()

    after_no_reply = tokenizer.between_turns(QUESTION, real.eos_token_id, [], None).tokens
    assert tokenizer.show(after_no_reply.tolist()) == {
        "llama3_1": "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "gemma3": "\n<start_of_turn>model\n",
        "glm4moe": "<|assistant|>",
        "mistral": "",
    }.get(template, "\n<|im_start|>assistant\n")
