"""Whatever an episode does, the tokens that are trained on are exactly those that were sampled."""

import random
from dataclasses import replace

import numpy as np
import pytest

from rljob.core.types import Transition
from rljob.task.trajectory import BrokenTurn, Trajectory
from tests.models import CHAT_TEMPLATE, byte_tokenizer
from tests.task.helpers import END, Says, spell

SCRIPTED = """
    import random
    from rljob.task.environment import Environment, Step

    class Erratic(Environment):
        def start(self, prompt, row):
            return random.Random(row["seed"]).choice([None, "Another prompt"])

        def step(self, text):
            dice = random.Random(text)
            reply = dice.choice([
                "", "Go on.", "é" * dice.randrange(150),
                [{"role": "tool", "content": "7"}, {"role": "tool", "content": ""}],
                [{"role": "assistant", "content": "Given."}, {"role": "user", "content": "?"}],
            ])
            restart = bool(reply) and dice.random() < 0.25
            return Step(reply, reward=1, done=dice.random() < 0.15, restart=restart)
"""


class Erratic:
    """Samples any bytes. Each logprob, and each row of routing, is unique, so it can be traced."""

    def __init__(self, seed):
        self.seed, self.count = seed, 0
        self.turns = {}

    async def generate(self, request):
        first, turn = request.stream
        return [self.turn(request, first + i, turn) for i in range(request.n)]

    def turn(self, request, episode, number):
        dice = random.Random(f"{self.seed} {episode} {number}")
        tokens = [dice.randrange(260) for _ in range(dice.choice([0, 1, 1, 5, 20]))]
        tokens = np.array((tokens + [END] * dice.randrange(2))[: request.max_tokens], np.int32)
        logprobs = -np.arange(self.count + 1, self.count + 1 + len(tokens), dtype=np.float32)
        logprobs[[dice.random() < 0.05 for _ in tokens]] = dice.choice([-9999, np.nan, -np.inf])
        self.count += len(tokens)
        whole = np.concatenate([request.prompt, tokens])
        rows = [[[number, at, whole[at]]] for at in range(request.routing_from, len(whole) - 1)]
        routing = np.array(rows, np.uint16).reshape(-1, 1, 3)
        turn = Transition(request.prompt, tokens, logprobs, number, "stop", routing)
        self.turns.setdefault(episode, []).append(turn)
        return turn


@pytest.mark.parametrize("format", ["Chat", "Raw"])
async def test_in_any_episode_the_trained_tokens_are_the_sampled_ones(start, format):
    task = await start(
        {"m.py": SCRIPTED, "data.jsonl": [{"prompt": "Hi", "seed": seed} for seed in range(40)]},
        environment={"factory": "m:Erratic", "maxTurns": 6},
        model={"maxLength": 300},
        dataset={"format": format},
        rollout={"samplesPerPrompt": 4},
    )
    shapes = set()
    for seed in range(40):
        group = await task.rollout(seed, policy := Erratic(seed))
        for number, episode in enumerate(group.episodes):
            turns = policy.turns[number]
            assert (episode.error, episode.reward, episode.version) == (None, len(turns), 0)
            sampled = [
                ([*turn.prompt, *turn.tokens[: at + 1]], logprob)
                for turn in turns
                for at, logprob in enumerate(turn.logprobs)
                if logprob > -9999
            ]
            trained = [
                (list(sample.tokens[: at + 1]), sample.logprobs[at])
                for sample in episode.samples
                for at in np.flatnonzero(sample.trained)
            ]
            assert trained == sampled  # each once, in its own context, with its own logprob
            for sample in episode.samples:
                assert sample.trained.any() and not sample.logprobs[~sample.trained].any()
                assert len(sample.tokens) == len(sample.trained) == len(sample.logprobs) <= 300
                check_routing(sample, turns)
            shapes.add((min(len(episode.samples), 2), episode.rewards["environment/contextFull"]))
    assert shapes >= {(0, 0), (1, 0), (2, 0), (1, 1)}


def check_routing(sample, turns):
    """Each row is its own token's, from the first turn of the sample that computed it."""
    makers, positions, tokens = sample.routing[:, 0].T
    assert len(positions) >= np.flatnonzero(sample.trained)[-1]
    assert positions.tolist() == list(range(len(positions)))
    assert tokens.tolist() == sample.tokens[: len(tokens)].tolist()
    reach = [len(turn.prompt) + len(turn.tokens) - 1 if len(turn.tokens) else 0 for turn in turns]
    for at, maker in enumerate(makers):
        assert maker == next(n for n in range(makers[0], len(turns)) if at < reach[n])


async def test_a_template_that_drops_earlier_reasoning_does_not_split_the_episode(start, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["yes"])  # so that y, e, s is not how the text would be encoded
    tokenizer.chat_template = CHAT_TEMPLATE.replace("content", "content.split('</think>')[-1]")
    tokenizer.save_pretrained(tmp_path / "model")
    code = """
        from rljob.task.environment import Environment, Step
        class Again(Environment):
            def step(self, text):
                return Step("Sure?", reward=1)
    """
    task = await start(
        {"m.py": code},
        model={"name": str(tmp_path / "model")},
        environment={"factory": "m:Again", "maxTurns": 3},
    )
    script = [f"<think>{turn}</think> yes " for turn in "abc"]
    assert tokenizer.encode(script[0]) != list(script[0].encode())
    (sample,) = (await task.rollout(0, Says(script, script))).episodes[0].samples
    assert spell(sample.tokens[sample.trained]) == "".join(f"{s}<|im_end|>" for s in script)
    assert spell(sample.tokens) == "\n".join(
        f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n{said}<|im_end|>"
        for asked, said in zip(["Hi", "Sure?", "Sure?"], script, strict=True)
    )


async def test_with_no_reply_an_ended_turn_gets_a_new_header_and_a_cut_one_goes_on(start):
    code = """
        from rljob.task.environment import Environment, Step
        class Silent(Environment):
            def step(self, text):
                return Step("", reward=1)
    """
    task = await start({"m.py": code}, environment={"factory": "m:Silent", "maxTurns": 3})
    script = ["a", [*b"b"], "c"]
    (sample,) = (await task.rollout(0, Says(script, script))).episodes[0].samples
    assert spell(sample.tokens).endswith(
        "<|im_start|>assistant\na<|im_end|>\n<|im_start|>assistant\nbc<|im_end|>"
    )
    assert spell(sample.tokens[sample.trained]) == "a<|im_end|>bc<|im_end|>"


def turn(prompt, tokens, logprobs):
    arrays = np.array(prompt, np.int32), np.array(tokens, np.int32), np.array(logprobs, np.float32)
    return Transition(*arrays, version=0, finish="stop")


def test_a_turn_without_logprobs_is_only_context():
    trace = Trajectory()
    trace.add(turn([1], [2, 3], []))
    assert trace.samples() == []
    trace.add(turn([1, 2, 3, 4], [5], [-0.5]))
    (sample,) = trace.samples()
    assert sample.logprobs.tolist() == [0, 0, 0, 0, -0.5]
    assert sample.trained.tolist() == [False] * 4 + [True]


def test_routing_of_the_wrong_length_is_refused():
    with pytest.raises(BrokenTurn, match="3 rows of routing came for 2 tokens"):
        Trajectory().add(replace(turn([1, 2], [3], [-1]), routing=np.ones((3, 2, 2), np.uint8)))


async def test_an_episode_whose_lengths_disagree_is_refused_with_the_reason(start):
    class Muddled(Says):
        def turn(self, request, said):
            whole = super().turn(request, said)
            return replace(whole, logprobs=whole.logprobs[:1]) if said == "5" else whole

    good, bad = (await (await start()).rollout(0, Muddled("4", "5"))).episodes
    assert (good.reward, bad.reward, bad.samples) == (1, None, [])
    assert bad.error == "2 tokens came with 1 logprobs"
