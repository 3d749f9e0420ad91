"""Real vLLM behind real sidecars. The two servers are shared, as each takes long to start."""

import asyncio
import json
import re
import signal

import numpy as np
import openai
import peft
import pytest
import safetensors.torch
import torch
import transformers

from rljob.api.spec import Spec
from rljob.learner.learner import TorchLearner
from rljob.learner.weights.export import Export
from rljob.sidecar.engine import GENERATE
from rljob.task.task import Task
from tests.engines import real_engine
from tests.fakes.learner import FakeLearner
from tests.models import tiny_model
from tests.rig import CHAT_TOKEN, lines, merge, until
from tests.sidecar.contract import Contract

pytestmark = pytest.mark.vllm
MAX_LENGTH = 2048
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model"))
    # Sampling would be greedy if vLLM took its defaults from the model.
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    return folder


@pytest.fixture(scope="module")
def settings(model):
    return {
        "model": {"name": str(model), "dtype": "float32", "maxLength": MAX_LENGTH},
        "lora": {"rank": 8},
        "dataset": {"source": "rows.jsonl"},
        "rewards": [{"name": "r", "builtin": "exact"}],
        "training": {"steps": 3},
        "inference": {"gpus": 0},
        "trainer": {"gpus": 0},
    }


@pytest.fixture(scope="module")
def servers(settings):
    """The second is in bfloat16, and silently ignores adapters outside attention."""
    args = ["--lora-target-modules", "qkv_proj", "o_proj"]
    partial = merge(settings, {"model": {"dtype": "bfloat16"}, "inference": {"args": args}})
    with (
        real_engine(Spec.model_validate(settings)) as first,
        real_engine(Spec.model_validate(partial)) as second,
    ):
        yield first.wait(), second.wait()


@pytest.fixture
def rig(rig, settings):
    rig.set(**settings)
    return rig


def with_lora(model, seed):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=ATTENTION, init_lora_weights=False)
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)


def export(adapted):
    config = json.loads(json.dumps(adapted.peft_config["default"].to_dict(), default=list))
    return Export(config, safetensors.torch.save(peft.get_peft_model_state_dict(adapted)))


def forcing(model, letter):
    """An adapter under which the model answers this file's prompts with nothing but `letter`."""
    tokenizer, said = transformers.AutoTokenizer.from_pretrained(model), letter * 4
    turns = [("user", "Question 1?"), ("assistant", said), ("user", "Again."), ("assistant", said)]
    chats = [turns, [("user", "Hello"), turns[1]]]
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in chats]
    texts = [*tokenizer.apply_chat_template(chats, tokenize=False), f"Hello{said}"]
    ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
    adapted = with_lora(model, 0)
    optimizer = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], lr=0.02)
    for _ in range(100):
        logits = adapted(ids).logits
        (-logits.log_softmax(-1)[..., ord(letter)].mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return export(adapted)


class Scripted(FakeLearner):
    """Publishes what `script(version)` gives."""

    def __init__(self, script):
        super().__init__()
        self.script = script

    def serialise(self, check):
        return self.script(len(self.steps))


class TestRealEngine(Contract):
    async def test_of_the_requests_that_wait_the_lowest_priority_runs_first(self, engine):
        finished = []

        async def fill(priority, tokens):
            """Takes all the places that the engine has."""
            params = {"n": 64, "max_tokens": tokens, "ignore_eos": True}
            body = {"model": "base", "token_ids": [5, 6], "sampling_params": params}
            body |= {"priority": priority, "request_id": str(priority)}
            async with engine.forward(GENERATE, body) as response:
                assert response.ok
            finished.append(priority)

        async def holds(kind, count):
            while f"{count}.0" not in re.findall(
                rf"requests_{kind}{{.*}} (.*)", await engine.metrics()
            ):
                await asyncio.sleep(0.05)

        async with asyncio.TaskGroup() as requests:
            requests.create_task(fill(1, MAX_LENGTH))
            await holds("running", 64)
            for count, priority in (64, 3), (128, 2):
                requests.create_task(fill(priority, 8))
                await holds("waiting", count)
            await engine.abort(["1"])
        assert finished == [1, 2, 3]

    @pytest.fixture
    def server(self, servers):
        return servers[0]

    @pytest.fixture
    def max_length(self):
        return MAX_LENGTH

    @pytest.fixture
    def weights(self, model, tmp_path):
        with_lora(model, 0).save_pretrained(tmp_path)
        return tmp_path


TWO_TURNS = """
from rljob.task.environment import Environment, Step

class TwoTurns(Environment):
    said = ""

    def step(self, text):
        self.said += text
        return Step("Again.", done=len(self.said) > 4)

    def finish(self):
        return self.said.count("B") / 8
"""
ANY_TWO_TURNS = """
from rljob.task.environment import Environment, Step

class TwoTurns(Environment):
    turns = 0

    def step(self, text):
        self.turns += 1
        return Step("Again.", reward=sum(map(ord, text)) % 7 / 7, done=self.turns == 2)
"""


def write_environment(rig, source):
    (rig.folder / "code").mkdir()
    (rig.folder / "code/turns.py").write_text(source)
    rows = (json.dumps({"prompt": f"Question {number}?"}) for number in range(8))
    (rig.folder / "code/rows.jsonl").write_text("\n".join(rows))
    rig.set(rewards=[], environment={"factory": "turns:TwoTurns", "processes": 1})


async def test_each_new_adapter_reaches_every_replica_on_every_path(rig, servers, model):
    before, after = forcing(model, "A"), forcing(model, "B")
    write_environment(rig, TWO_TURNS)
    rig.set(
        rollout={"temperature": 0.1},
        sync={"verify": False, "maxStaleness": 0},
        evaluation={"everySteps": 1, "datasets": [{"name": "all"}]},
        output={"saveRollouts": True},
    )
    replicas = [await rig.replica(server) for server in servers]
    answered = [server.client.get("/metrics").text for server in servers]
    learner = Scripted(lambda version: after if version else before)
    trainer = rig.trainer(learner=learner, start_task=Task.start, code=rig.folder / "code")
    await trainer.succeeds()

    for step, letter in ((1, "A"), (2, "B"), (3, "B")):
        for row in lines(rig.output / f"rollouts/step-{step:06}.jsonl"):
            turns = [turn["content"] for turn in row["completion"] if turn["role"] == "assistant"]
            assert turns == [letter * 4] * 2
    results = [
        json.loads(path.read_text()) for path in sorted(rig.output.glob("evaluation/*.json"))
    ]
    assert [result[0]["reward"] for result in results] == [0, 1, 1, 1]

    for replica, server, earlier in zip(replicas, servers, answered, strict=True):
        assert generated(server.client.get("/metrics").text) > generated(earlier) + 30
        async with openai.AsyncOpenAI(base_url=f"{replica.chat_url}/v1", api_key=CHAT_TOKEN) as api:
            await assert_says_b(api)


def generated(metrics):
    counters = [
        line for line in metrics.splitlines() if line.startswith("vllm:generation_tokens_t")
    ]
    return sum(float(line.split()[-1]) for line in counters)


async def assert_says_b(api):
    greedy = {"max_tokens": 4, "temperature": 0}
    chat = {"messages": [{"role": "user", "content": "Hello"}], **greedy}
    assert [model.id async for model in api.models.list()] == ["policy", "base"]
    reply = await api.chat.completions.create(model="policy", **chat)
    assert reply.choices[0].message.content == "BBBB"
    stream = await api.chat.completions.create(model="policy", stream=True, **chat)
    assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == "BBBB"
    reply = await api.completions.create(model="policy", prompt="Hello", **greedy)
    assert reply.choices[0].text == "BBBB"
    stream = await api.completions.create(model="policy", prompt="Hello", stream=True, **greedy)
    assert "".join([chunk.choices[0].text async for chunk in stream]) == "BBBB"
    reply = await api.chat.completions.create(model="base", **chat)
    assert reply.choices[0].message.content != "BBBB"
    with pytest.raises(openai.NotFoundError, match="policy"):
        await api.chat.completions.create(model="gpt", **chat)
    with pytest.raises(openai.BadRequestError, match="temperature"):
        await api.completions.create(model="policy", prompt="Hello", temperature=-1)


async def test_new_weights_never_meet_an_old_prefix_cache(rig, servers, model):
    """Also when a later attempt reuses the version numbers for other weights."""
    rig.set(sync={"verify": False, "maxStaleness": 0}, training={"steps": 2})
    rig.task.prompt = lambda row: [3, *range(200)]
    await rig.replica(servers[0])
    for attempt in range(2):
        adapted = [with_lora(model, 10 * attempt + version) for version in range(3)]
        learner = Scripted(lambda version, adapted=adapted: export(adapted[version]))
        await rig.trainer(learner=learner, output=rig.folder / f"run-{attempt}").succeeds()
        for cold, samples in zip(adapted, learner.samples, strict=False):
            for sample in samples:
                tokens = torch.tensor(sample.tokens).long()
                logprobs = cold(tokens[None]).logits[0, :-1].log_softmax(-1).detach()
                expected = logprobs.gather(1, tokens[1:, None])[sample.trained[1:], 0]
                np.testing.assert_allclose(sample.logprobs[sample.trained], expected, atol=1e-3)


async def test_a_special_token_works_as_a_stop_string(rig, servers, model):
    rig.set(sync={"verify": False}, training={"steps": 1})
    rig.set(rollout={"temperature": 2, "maxTokens": 100, "samplesPerPrompt": 8})
    rig.task.stop = ("<|im_start|>", "<|unused|>")
    await rig.replica(servers[0])
    learner = Scripted(lambda _: export(with_lora(model, 0)))
    await rig.trainer(learner=learner).succeeds()
    stops = [np.isin(sample.tokens, [257, 259]) for sample in learner.samples[0]]
    assert any(one[-1] for one in stops) and not any(one[:-1].any() for one in stops)


async def test_nothing_piles_up_or_is_read_again_over_200_syncs(rig, servers, model):
    rig.set(sync={"verify": False, "maxStaleness": 0}, training={"steps": 200})
    rig.set(rollout={"promptsPerStep": 1, "maxTokens": 2})
    server, template = servers[0], export(with_lora(model, 0))
    tensors = safetensors.torch.load(template.weights)
    replica, seen = await rig.replica(server), []

    def script(version):
        loaded = [entry["id"] for entry in server.client.get("/v1/models").json()["data"][1:]]
        for name in loaded:  # vLLM would die if it went back to these
            if (file := replica.folder / name / "adapter_model.safetensors").exists():
                file.write_bytes(b"")
        seen.append(
            {
                "adapters": len(loaded),
                "folders": len(list(replica.folder.glob("v*"))),
                "memory": sum(process.memory_info().rss for process in server.processes),
                "cpu": sum(process.cpu_times().user for process in server.processes),
            }
        )
        varied = {name: tensor + version / 1e4 for name, tensor in tensors.items()}
        return Export(template.config, safetensors.torch.save(varied))

    trainer = rig.trainer(learner=Scripted(script))
    await trainer.succeeds()

    assert len({line["adapter"] for line in rig.metrics()}) == 200
    assert max(max(one["adapters"], one["folders"]) for one in seen[5:]) <= 5
    assert seen[200]["memory"] - seen[100]["memory"] < 10e6
    assert seen[200]["cpu"] - seen[140]["cpu"] < 2 * (seen[80]["cpu"] - seen[20]["cpu"])
    assert len(trainer.attempt.publisher._files) == 1


async def test_ratios_are_one_at_any_temperature_and_generation_config(rig, servers):
    rig.set(sync={"maxStaleness": 0}, training={"learningRate": 0.01})
    rig.set(rollout={"temperature": 0.6, "samplesPerPrompt": 8}, output={"saveRollouts": True})
    await rig.replica(servers[0])
    await rig.trainer(learner=TorchLearner()).succeeds()

    for line in rig.metrics():
        assert line["meanRatio"] == pytest.approx(1, abs=1e-4)
        assert line["mismatchKL"] < 1e-7 < line["gradNorm"]
        assert line["groupsWithSignal"] == 4


async def test_the_learner_sees_both_turns_as_the_sampler_did(rig, servers):
    write_environment(rig, ANY_TWO_TURNS)
    rig.set(sync={"maxStaleness": 0}, training={"learningRate": 0.01})
    await rig.replica(servers[0])
    code = rig.folder / "code"
    await rig.trainer(learner=TorchLearner(), start_task=Task.start, code=code).succeeds()

    for line in rig.metrics():
        assert line["rewards"]["environment/turns"] == 2
        assert line["mismatchKL"] < 1e-6 < line["gradNorm"]


async def test_a_killed_run_ends_where_a_calm_one_does(rig, servers):
    rig.set(sync={"maxStaleness": 0}, checkpoint={"everySteps": 2})
    rig.set(training={"steps": 10, "learningRate": 0.003})
    await rig.replica(servers[0])
    calm, rough = rig.folder / "calm", rig.output
    await rig.trainer(learner=TorchLearner(), output=calm).succeeds()
    first = rig.trainer(learner=TorchLearner())
    await first.reaches(3)
    await until(lambda: first.report.progress.checkpoint)
    await first.kill()
    assert first.report.progress.step < 10
    await rig.trainer(learner=TorchLearner()).succeeds()

    def rewards(run):
        return [line["reward"] for line in lines(run / "metrics.jsonl")]

    def adapter(run):
        return safetensors.torch.load_file(run / "adapter/adapter_model.safetensors")

    assert rewards(rough) == rewards(calm)
    assert lines(rough / "outcomes.jsonl") == lines(calm / "outcomes.jsonl")
    torch.testing.assert_close(adapter(rough), adapter(calm), atol=1e-4, rtol=0)
    assert max(t.abs().max() for name, t in adapter(calm).items() if "lora_B" in name) > 0.01


async def test_interrupted_rollouts_resume_with_the_right_logprobs(rig, servers, model):
    rig.set(sync={"verify": False, "maxStaleness": 1, "inFlight": "Resume"}, training={"steps": 2})
    rig.set(rollout={"promptsPerStep": 1, "samplesPerPrompt": 8, "maxTokens": 300})
    rig.task.rows, prompts = 2, iter([[1] * (MAX_LENGTH - 1), [1, 2, 3]])
    rig.task.prompt = lambda row: next(prompts)  # the first batch is done after one token
    adapted = [with_lora(model, version) for version in range(3)]
    server = servers[0]
    await rig.replica(server)
    start = generated(server.client.get("/metrics").text)
    trainer = rig.trainer(learner=Scripted(lambda version: export(adapted[version])))
    trainer.child.awake.clear()
    await until(lambda: generated(server.client.get("/metrics").text) > start + 50)
    trainer.child.awake.set()
    await trainer.succeeds()

    switched = 0
    for sample in trainer.learner.samples[1]:
        tokens = torch.tensor(sample.tokens).long()
        matches = []
        for version in adapted[:2]:
            logprobs = version(tokens[None]).logits[0, :-1].log_softmax(-1).detach()
            expected = logprobs.gather(1, tokens[1:, None])[2:, 0].numpy()
            matches.append(np.isclose(sample.logprobs[3:], expected, atol=1e-3))
        cut = len(matches[0]) if matches[0].all() else int(matches[0].argmin())
        assert matches[1][cut:].all()
        switched += 0 < cut < len(matches[0])
    assert switched


async def test_a_check_can_share_a_batch_with_rollouts(rig, servers):
    rig.set(training={"steps": 14}, rollout={"promptsPerStep": 2, "maxTokens": 24})
    await rig.replica(servers[0])
    trainer = rig.trainer(learner=TorchLearner())
    assert not (await trainer.succeeds()).warnings
    assert servers[0].client.get("/health").is_success


async def test_in_bfloat16_a_right_replica_passes(rig, servers):
    rig.set(model={"dtype": "bfloat16"}, lora={"targetModules": ATTENTION})
    rig.set(training={"steps": 12, "learningRate": 0.01})
    await rig.replica(servers[1])
    assert not (await rig.trainer(learner=TorchLearner()).succeeds()).warnings


async def test_in_bfloat16_modules_that_vllm_ignores_are_named(rig, servers):
    rig.set(model={"dtype": "bfloat16"})
    await rig.replica(servers[1])
    message = await rig.trainer(learner=TorchLearner()).fails("AdapterNotApplied")

    assert all(kind in message for kind in ("gate_proj", "up_proj", "down_proj"))
    assert not any(kind in message for kind in ATTENTION)
    assert rig.metrics() == []


@pytest.mark.parametrize(("index", "dtype"), [(0, "float32"), (1, "bfloat16")])
async def test_other_base_weights_are_caught(rig, servers, index, dtype):
    other = tiny_model(rig.folder / "other", seed=1)
    rig.set(model={"name": str(other), "dtype": dtype})
    await rig.replica(servers[index])
    await rig.trainer(learner=TorchLearner()).fails("BaseWeightsDiffer")


async def test_a_frozen_engine_core_is_noticed_although_vllm_calls_itself_healthy(rig, servers):
    rig.set(training={"steps": 100_000})
    server = servers[0]
    await rig.replica(server, stall_seconds=8)
    trainer = rig.trainer(learner=TorchLearner())
    await trainer.reaches(1)
    cores = server.processes[1:]
    try:
        for core in cores:
            core.send_signal(signal.SIGSTOP)
        await trainer.says("NoReplicas", "no progress")
        assert server.client.get("/health").is_success
    finally:
        for core in cores:
            core.send_signal(signal.SIGCONT)
    await trainer.reaches(trainer.report.progress.step + 4)
