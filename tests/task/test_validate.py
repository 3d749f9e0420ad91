import json
import shutil
import socket
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from rljob.cli import app
from tests.models import tiny_model
from tests.task.agents.helpers import CLIENT
from tests.task.helpers import spare_processes, write

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def validate(tmp_path, tokenizer_folder, monkeypatch):
    spare_processes(monkeypatch)

    def validate(files, **fields):
        spec = {
            "model": {"name": str(tokenizer_folder), "maxLength": 64},
            "dataset": {"source": "data.csv"},
            "rewards": [{"name": "right", "builtin": "exact"}],
            "training": {"steps": 1},
        }
        job = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": "j"}}
        manifest = json.dumps(job | {"spec": spec | fields})
        write(tmp_path, {"job.yaml": manifest, "data.csv": "prompt,answer\nHi,4\n"} | files)
        return CliRunner().invoke(app, ["validate", str(tmp_path / "job.yaml")])

    return validate


def test_it_shows_prompts_lengths_and_scores(validate):
    data = f"prompt,answer\nHi,4\n{'x' * 60},5\n{'x' * 30},6\n"
    result = validate({"data.csv": data}, rollout={"maxTokens": 20})
    assert result.exit_code == 0, result.output
    for expected in (
        "dataset: 3 rows",
        "longest that fits 49; model.maxLength is 64",
        "1 of them will be skipped, such as data.csv, line 3: the prompt has 79 tokens",
        "1 of them leave less room than rollout.maxTokens (20), such as data.csv, line 4",
        "| <|im_start|>user\n    | Hi<|im_end|>",
        "'4' scores 1 (right 1)",
        "'I do not know.' scores 0 (right 0)",
    ):
        assert expected in result.output


def test_a_reward_behind_extract_is_tried_and_may_count_on_its_pattern(validate):
    result = validate(
        {"m.py": "def r(completions):\n    return [int(c) for c in completions]"},
        rewards=[{"name": "r", "function": "m:r", "extract": r"<a>(\d+)</a>"}],
    )
    assert result.exit_code == 0, result.output
    whole, extracted = result.output.split("as if `extract` had found")
    assert "'4' scores 0 (r 0)" in whole
    assert "'4' scores 4 (r 4)" in extracted
    assert "warning: reward r: ValueError" in extracted
    assert "score alike" not in result.output


def test_rewards_that_tell_nothing_apart_are_warned_of(validate):
    result = validate({}, rewards=[{"name": "r", "builtin": "regex", "args": {"pattern": "."}}])
    assert "warning: both texts score alike" in result.output


MIX = {
    "mix": [
        {"name": "sums", "source": "data.csv", "rewards": ["right"]},
        {"name": "poems", "source": "poems.csv", "rewards": ["rhyme"]},
    ]
}
POEMS = {"poems.csv": "prompt\nSing\nHum\n"}
RIGHT = {"name": "right", "builtin": "exact"}
RHYME = {"name": "rhyme", "builtin": "regex", "args": {"pattern": "know"}}


def test_each_dataset_of_a_mix_is_tried_with_its_own_rewards(validate):
    result = validate(POEMS, dataset=MIX, rewards=[RIGHT, RHYME, RHYME | {"name": "spare"}])
    assert result.exit_code == 0, result.output
    sums, poems = result.output.split("dataset sums: 1 rows")[1].split("dataset poems: 2 rows")
    assert "'4' scores 1 (right 1)" in sums
    assert "'I do not know.' scores 1 (rhyme 1)" in poems
    assert "reward spare is never used" in poems and result.output.count("warning: reward") == 1


def test_a_job_that_only_evaluates_needs_no_training_set(validate):
    held_out = {"name": "t", "source": "data.csv", "rewards": ["right"], "maxTokens": 50}
    fields = {"training": {"steps": 0}, "evaluation": {"datasets": [held_out]}}
    result = validate({}, dataset={}, rewards=[RIGHT, RHYME], **fields)
    assert result.exit_code == 0, result.output
    assert "evaluation set t: 1 rows" in result.output and "\ndataset" not in result.output
    assert "less room than its maxTokens (50)" in result.output
    assert "would count as a pass" not in result.output  # as it would with rhyme


def test_a_teacher_needs_no_reward(validate, tokenizer_folder):
    teacher, rollout = {"model": str(tokenizer_folder)}, {"samplesPerPrompt": 1, "maxTokens": 8}
    result = validate({}, rewards=[], teacher=teacher, rollout=rollout)
    assert result.exit_code == 0, result.output
    tried = result.output.split("dataset: 1 rows")[1]
    assert "the teacher will score its samples" in tried and "warning" not in tried


BAD = {
    "manifest": ({}, {"training": {"step": 1}}, "spec.training.step: unknown field"),
    "row": ({"data.csv": "prompt,answer\na,1\nb,2,3"}, {}, "data.csv, line 3"),
    "dense model": ({}, {"routerReplay": {"enabled": True}}, "routerReplay"),
    "reward": (
        {"m.py": "def r(completions):\n    return [int(c) for c in completions]"},
        {"rewards": [{"name": "r", "function": "m:r"}]},
        "data.csv, line 2, given the completion 'I do not know.': reward r: ValueError",
    ),
    "reward behind extract": (
        {"m.py": "def r(completions):\n    return 1 / 0"},
        {"rewards": [{"name": "r", "function": "m:r", "extract": "<a>(.*)</a>"}]},
        "data.csv, line 2, given the extracted text '4': reward r: ZeroDivisionError",
    ),
    "environment": (
        {"m.py": "class E: ..."},
        {"environment": {"factory": "m:E"}},
        "has neither reset (TRL) nor init and step (skyrl-gym)",
    ),
    "transform": (
        {"m.py": "import os\ndef t(row): os._exit(1)"},
        {"dataset": {"source": "data.csv", "transform": "m:t"}},
        "its process died",
    ),
    "held-out set": (
        {"t.csv": "q,answer\na,1"},
        {"evaluation": {"datasets": [{"name": "t", "source": "t.csv"}]}},
        "t.csv, line 2: no value in the column 'prompt'",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_exits_with_2_and_points_to_the_cause(validate, case):
    files, fields, message = BAD[case]
    result = validate(files, **fields)
    assert result.exit_code == 2, result.exception
    assert message in result.output


DISPATCH = """
    def r(completions, **columns):
        if "rare" in str(columns) or "second" in str(columns["prompts"]):
            return [1 / 0]
        return [None] * len(completions)
"""
ONE = {"answer": "4"}
PLAIN = [{"prompt": f"Row {n}", "answer": "4", "extra": {"kind": "usual"}} for n in range(300)]


@pytest.mark.parametrize(
    "files",
    [
        {"d/0.jsonl": PLAIN, "d/1.jsonl": [{"prompt": "second", "answer": "4"}]},
        {"d/0.jsonl": [*PLAIN, PLAIN[0] | {"extra": {"kind": "rare"}}, *PLAIN]},
        {"d/0.jsonl": [*PLAIN, PLAIN[0] | {"rare": 7}, *PLAIN]},
        {"d/0.jsonl": PLAIN, "d/1.jsonl": [{"prompt": "second" * n} | ONE for n in (99, 1)]},
        {"d/0.jsonl": [*PLAIN, PLAIN[0] | {"prompt": "second"}, *PLAIN]},
    ],
    ids=["file", "category", "column", "first too long", "text"],
)
def test_a_reward_is_tried_on_the_rows_that_reach_it(validate, files):
    rewards = [{"name": "right", "builtin": "exact"}, {"name": "r", "function": "m:r"}]
    result = validate(files | {"m.py": DISPATCH}, dataset={"source": "d"}, rewards=rewards)
    assert (result.exit_code, "ZeroDivisionError" in result.output) == (2, True)


def test_a_reward_that_no_row_reaches_is_warned_of(validate):
    rewards = [{"name": "right", "builtin": "exact"}, {"name": "r", "function": "m:r"}]
    assert "reward r applied to none" in validate({"m.py": DISPATCH}, rewards=rewards).output


@pytest.mark.parametrize(
    ("pattern", "weight", "more", "warns"),
    [
        (".", 1, {}, True),
        ("<answer>", 1, {}, True),
        ("<answer>", 0.2, {}, False),
        (".", 1, {"passOn": "right"}, False),
        (".", 1, {"passOn": "form"}, True),
        (".", 1, {"passReward": 2}, False),
    ],
)
def test_it_warns_where_a_wrong_answer_would_pass(validate, pattern, weight, more, warns):
    form = {"name": "form", "builtin": "regex", "args": {"pattern": pattern}, "weight": weight}
    result = validate(
        {},
        rewards=[{"name": "right", "builtin": "exact"}, form],
        evaluation={"datasets": [{"name": "t"} | more]},
    )
    assert (result.exit_code, "would count as a pass" in result.output) == (0, warns)


RELEASED = Path(__file__).parents[1] / "compatibility/released"
ADAPTER = {"initFrom": str(RELEASED / "finished/adapter")}
SHAPE = json.loads((RELEASED / "stopped/spec.json").read_text())["lora"]


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"lora": SHAPE | ADAPTER}, 0, "\nOK\n"),
        ({"lora": SHAPE | ADAPTER | {"rank": 3}}, 2, "lora.initFrom"),
        ({"lora": {"initFrom": "/nowhere"}}, 2, "has no adapter_config.json"),
        ({"lora": {"initFrom": "sft/adapter"}}, 2, "write ./sft/adapter"),
        ({"lora": {"initFrom": "./other"}, "trainer": {"image": "a"}}, 2, "at ./other cannot be"),
        ({"lora": SHAPE | {"initFrom": "./good"}}, 0, "\nOK\n"),
        ({"lora": SHAPE | {"initFrom": "./good", "rank": 3}}, 2, "at ./good has rank"),
        ({"lora": SHAPE | {"initFrom": "./good", "targetModules": ["o_proj"]}}, 2, "at ./good"),
        ({"lora": {"initFrom": "./../good"}}, 2, "outside the job's files"),
        ({"lora": {"targetModules": ["q_prj"]}}, 2, "q_prj"),
        ({"lora": {"initFrom": "pvc://a/b"}}, 0, "skipped: lora.initFrom"),
        ({"lora": {"initFrom": "/opt/a"}, "trainer": {"image": "a"}}, 0, "skipped: lora.initFrom"),
        ({"checkpoint": {"resumeFrom": "/nowhere"}}, 2, "is not a run folder"),
        ({"checkpoint": {"resumeFrom": str(RELEASED / "stopped")}}, 2, "steps must exceed 3"),
        (
            {"checkpoint": {"resumeFrom": str(RELEASED / "stopped")}, "training": {"steps": 4}},
            2,
            "needs the same model and LoRA shape",
        ),
    ],
)
def test_what_a_job_starts_from_is_checked(validate, tmp_path, fields, code, words):
    model = {"name": str(RELEASED / "model")}
    shutil.copytree(ADAPTER["initFrom"], tmp_path / "good")
    result = validate({"sft/adapter/adapter_config.json": "{}"}, model=model, **fields)
    assert (result.exit_code, words in result.output) == (code, True), result.output


def test_a_source_that_is_away_exits_with_2(validate, refusing):
    result = validate({}, dataset={"source": f"http://{refusing}/d.csv"})
    assert (result.exit_code, "(InvalidSource)" in result.output) == (2, True)


def test_what_only_the_cluster_has_is_a_warning(validate):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = validate(
            {},
            rewards=[{"name": "a", "url": url}, {"name": "b", "url": url, "apiKeyEnv": "B_KEY"}],
            env=[{"name": "B_KEY", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}],
        )
    assert result.exit_code == 0, result.output
    assert "takes no connection" in result.output
    assert "reward b is not tried, as B_KEY is not set" in result.output


def test_a_fault_that_only_sounds_like_an_unreachable_grader_is_an_error(validate):
    result = validate(
        {"m.py": "def r(completions): raise OSError('it takes no connection')"},
        rewards=[{"name": "r", "function": "m:r"}],
    )
    assert (result.exit_code, "takes no connection" in result.output) == (2, True)


# Tests fetch no datasets. These rows have the columns of those that the examples name.
STAND_INS = {
    "openai/gsm8k": {"question": "What is 6 times 7?", "answer": "6*7=<<6*7=42>>42\n#### 42"},
    "PrimeIntellect/Reverse-Text-RL": {"prompt": "Was it a cat?"},
}
SCORES = {
    "agent": "agent/calls 1, agent/samples 1, agent/finished 1",
    "multi-node": "scores 1 (correct 1)",
    "custom-reward": "scores 1.2 (",
    "distillation": "teacher: it has the policy's vocabulary",
    "warm-start": "'3' scores 1 (correct 1)",
    "full-weights": "scores 1 (correct 1)",
    "gsm8k": "scores 1 (correct 1)",
    "moe-router-replay": "scores 1 (correct 1)",
    "multi-turn": "environment/turns 2",
    "pictures": "'red' scores 1 (colour 1)",
    "quickstart": "scores 1 (correct 1)",
    "reverse-text": "'?tac a ti saW' scores 1 (similar 1)",
    "tool-use": "environment/toolCalls 0",
}


@pytest.mark.parametrize("name", sorted(path.parent.name for path in EXAMPLES.glob("*/job.yaml")))
def test_an_example_validates_with_just_the_files_that_it_applies(
    validate, tmp_path, tokenizer_folder, name
):
    job = yaml.safe_load((EXAMPLES / name / "job.yaml").read_text())
    spec = job["spec"]
    assert job["metadata"]["name"] == name
    assert f"]({name}/)" in (EXAMPLES / "README.md").read_text()
    if "code" in spec:
        kustomization = yaml.safe_load((EXAMPLES / name / "kustomization.yaml").read_text())
        (config_map,) = kustomization["configMapGenerator"]
        assert config_map["name"] == spec["code"]["configMap"]
        for file in config_map["files"]:
            shutil.copy(EXAMPLES / name / file, tmp_path)
        # `kubectl apply` keeps a copy of the object in an annotation, which holds 256 KiB.
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 200_000

    model = shutil.copytree(tokenizer_folder, tmp_path / "model")
    if "routerReplay" in spec:
        config = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8}
        write(model, {"config.json": json.dumps(config)})
    if "processorArgs" in spec["model"]:
        model = tiny_model(tmp_path / "vision", "idefics3")
    spec["model"]["name"] = str(model)
    if "teacher" in spec:
        spec["teacher"]["model"] = str(tiny_model(tmp_path / "teacher"))
    files = {}
    if row := STAND_INS.get(source := spec["dataset"]["source"]):
        files = {f"{source}/{split}.jsonl": [row] for split in ("train", "test")}
    result = validate(files, **{"rewards": []} | spec)
    assert result.exit_code == 0, result.output
    assert SCORES[name] in result.output


def validate_agent(validate, source, **agent):
    files = {
        "agent.py": f"from client import ask\ndef solve(prompt):\n    {source}",
        "client.py": CLIENT,
    }
    return validate(files, agent={"function": "agent:solve"} | agent, rewards=[])


def test_it_shows_an_agents_whole_exchange(validate):
    source = "return ask(prompt, ask(prompt), 'Sure?')['content'] == '4'"
    result = validate_agent(validate, source)
    assert result.exit_code == 0, result.output
    assert "    > assistant: 4\n    > user: Sure?\n    > assistant: 4\n" in result.output
    assert (
        "'4' scores 1 (agent 1, agent/calls 2, agent/samples 1, agent/finished 1)" in result.output
    )


def test_an_agent_that_needs_different_answers_to_its_calls_gets_no_warning(validate):
    result = validate_agent(validate, "return [ask(prompt)['content'] for _ in 'ab'] == ['2', '4']")
    assert result.exit_code == 0 and "warning: both" not in result.output, result.output
    assert "one text for every call" in result.output


def test_an_agent_may_stumble_over_a_made_up_answer_but_not_before_its_first_call(validate):
    result = validate_agent(validate, "return int(ask(prompt)['content'])")
    assert result.exit_code == 0 and "warning: agent: it raised an error" in result.output
    for source, words in (("raise OSError('no door')", "no door"), ("return 1", "never called")):
        result = validate_agent(validate, source)
        assert result.exit_code == 2 and words in result.output and "InvalidAgent" in result.output


def test_an_agent_that_needs_its_sandboxs_image_is_not_tried(validate):
    result = validate_agent(validate, "pass\nimport nowhere", sandbox={"image": "mine"})
    assert result.exit_code == 0, result.output
    assert (
        "No module named 'nowhere'" in result.output and "as far as it was checked" in result.output
    )


ALGORITHM = """
    def good(log_p, advantages): return -advantages * log_p
    def mean(log_p): return log_p.mean()
    def rewards(rewards): return rewards
"""


def test_it_tries_the_users_loss_and_advantage(validate):
    def result(loss):
        functions = {"loss": {"function": loss}, "advantage": {"function": "algo:rewards"}}
        return validate({"algo.py": ALGORITHM}, training={"steps": 1} | functions)

    good, bad = result("algo:good"), result("algo:mean")
    assert good.exit_code == 0 and "loss: algo:good is finite and has a gradient" in good.output
    assert "advantage: algo:rewards gives a finite number" in good.output
    assert bad.exit_code and "algo:mean must return a tensor with a loss for each" in bad.output


def test_a_teacher_that_is_out_of_reach_is_said_to_be_unchecked(validate, refusing):
    result = validate({}, teacher={"baseURL": f"http://{refusing}/v1"}, rewards=[])
    assert result.exit_code == 0 and "takes no connection" in result.output
    assert "OK, as far as it was checked" in result.output
