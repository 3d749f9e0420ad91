"""Whatever tree an agent's calls form, exactly the sampled tokens are trained, each once."""

import asyncio
import json
import random

import numpy as np
import pytest

from tests.task.agents.helpers import ADD, Policy, calling, routing_of, trained_texts
from tests.task.helpers import spell


def user(text):
    return {"role": "user", "content": text}


async def chat(one, messages, **more):
    reply = await one.client.chat.completions.create(model="any", messages=messages, **more)
    return [choice.message.model_dump(exclude_none=True) for choice in reply.choices]


def as_a_client_might(message, rng):
    """The same turn, written another way."""
    message = json.loads(json.dumps(message))
    if rng.random() < 0.5:
        message.pop("reasoning", None), message.pop("reasoning_content", None)
    if rng.random() < 0.5:
        message["content"] = [{"type": "text", "text": (message.get("content") or "").strip()}]
    for call in message.get("tool_calls", []):
        arguments = dict(reversed(json.loads(call["function"]["arguments"]).items()))
        call["function"]["arguments"] = json.dumps(arguments, indent=rng.choice([None, 1]))
    return message


@pytest.mark.parametrize("seed", range(20))
async def test_the_trained_tokens_are_the_sampled_ones_each_once(episode_with, seed):
    rng = random.Random(seed)

    def say(_):
        thought = rng.choice(["", f"<think>\n{rng.random()}\n</think>\n\n"])
        return thought + rng.choice(["Yes", "No \n", "é", calling(b=1, a=rng.randrange(2))])

    one = episode_with(policy := Policy(say, routing=True), maxCalls=1000)
    chats, texts = [[user("Begin")]], ["Once"]

    async def act():
        move, messages = rng.random(), list(rng.choice(chats[-4:]))
        if move < 0.15:  # plain text
            text = rng.choice(texts)
            reply = await one.client.completions.create(model="any", prompt=text, stop="s")
            texts.append(text + reply.choices[0].text + rng.choice(["s, and", " or"]))
            return
        if move < 0.25:  # a sub-agent, or a summary
            messages = [{"role": "system", "content": rng.choice("AB")}, user("Help")]
        elif move < 0.35:  # an edit of the history
            messages[rng.randrange(len(messages))] = user("Edited")
        for reply in await chat(one, messages, tools=[ADD], n=rng.choice([1, 1, 2])):
            made = reply.get("tool_calls", [])
            heard = [{"role": "tool", "tool_call_id": c["id"], "content": "7"} for c in made]
            chats.append([*messages, as_a_client_might(reply, rng), *(heard or [user("Go on")])])

    for _ in range(10):
        await asyncio.gather(*(act() for _ in range(rng.choice([1, 1, 3]))))

    def tokens(whole, logprobs, places):
        return [(float(logprobs[n]), whole[: at + 1].tobytes()) for n, at in places]

    sampled, trained = [], []
    for turn in policy.turns:
        places = enumerate(range(len(turn.prompt), len(turn.prompt) + len(turn.tokens)))
        sampled += tokens(np.concatenate([turn.prompt, turn.tokens]), turn.logprobs, places)
    for sample in (samples := one.tree.samples()):
        places = ((at, at) for at in np.flatnonzero(sample.trained))
        trained += tokens(sample.tokens, sample.logprobs, places)
        assert np.array_equal(sample.routing, routing_of(sample.tokens[:-1]))
    assert sorted(trained) == sorted(sampled)  # each with its own logprob and all that preceded it
    assert len(samples) < len(policy.turns)


@pytest.mark.parametrize("seed", range(6))
async def test_turns_that_extend_each_other_are_one_sample_however_they_come_back(
    episode_with, seed
):
    rng, said = (
        random.Random(seed),
        [f"<think>\nHm\n</think>\n\n{calling(b=2, a=1)}", "So 3 \n"] * 2,
    )
    script = iter(said)
    one, messages = episode_with(Policy(lambda _: next(script))), [user("Add")]
    for _ in said:
        (reply,) = await chat(one, messages, tools=[ADD])
        messages.append(as_a_client_might(reply, rng))
        for call in reply.get("tool_calls") or [None]:
            result = {"role": "tool", "tool_call_id": call and call["id"], "content": "3"}
            messages.append(result if call else user("Again"))
    (sample,) = one.tree.samples()
    assert trained_texts(sample) == [f"{text}<|im_end|>" for text in said]
    between = "\n<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n"
    assert f"</tool_call><|im_end|>{between}<|im_start|>assistant\nSo 3" in spell(sample.tokens)


async def test_a_sub_agent_is_a_sample_and_a_branch_of_its_own(episode_with):
    script = iter(["Ask", "Found", "Done"])
    one = episode_with(Policy(lambda _: next(script)))
    (first,) = await chat(one, [user("Main")])
    await chat(one, [user("Sub")])
    await chat(one, [user("Main"), first, user("It says Found")])
    main, sub = map(trained_texts, one.tree.samples())
    assert (main, sub) == (["Ask<|im_end|>", "Done<|im_end|>"], ["Found<|im_end|>"])
    shown = [(message["content"], message.get("branch")) for message in one.tree.exchange()]
    assert shown == [
        ("Ask", None),
        ("Sub", 1),
        ("Found", 1),
        ("It says Found", None),
        ("Done", None),
    ]


async def test_equal_answers_with_other_reasoning_each_go_on_from_their_own_tokens(episode_with):
    script = iter([*(f"<think>\n{n}\n</think>\n\n{calling(a=1)}" for n in "AB"), "b", "a"])
    one = episode_with(Policy(lambda _: next(script)))
    for reply in reversed(await chat(one, [user("Add")], tools=[ADD], n=2)):
        bare = {"role": "assistant", "tool_calls": reply["tool_calls"]}
        await chat(one, [user("Add"), bare, {"role": "tool", "content": "1"}], tools=[ADD])
    texts = map(trained_texts, one.tree.samples())
    assert [(first[8], second[0]) for first, second in texts] == [("A", "a"), ("B", "b")]


async def test_a_turn_that_the_client_has_changed_is_shown_as_the_client_wrote_it(episode_with):
    one = episode_with(policy := Policy())
    await chat(one, [user("Hi")])
    await chat(one, [user("Hi"), {"role": "assistant", "content": "No"}, user("Why?")])
    assert "assistant\nNo<|im_end|>" in spell(policy.requests[-1].prompt)
    assert list(map(trained_texts, one.tree.samples())) == [["Yes<|im_end|>"]] * 2


async def test_plain_text_goes_on_from_a_turn_only_if_it_repeats_all_its_tokens(episode_with):
    one = episode_with(policy := Policy(lambda _: " act\nSeen: made up"))
    create = one.client.completions.create
    text = (await create(model="any", prompt="Go:", stop="Seen:")).choices[0].text
    assert text == " act\n"
    await create(model="any", prompt=f"Go:{text}Seen: 5")  # this one ends with the end token
    prompt = f"Go:{text}Seen: 5 act\nSeen: made up!"
    await create(model="any", prompt=prompt)
    assert spell(policy.requests[-1].prompt) == prompt
    assert [len(trained_texts(sample)) for sample in one.tree.samples()] == [2, 1]


async def test_old_reasoning_goes_once_it_takes_the_room_for_an_answer(episode_with):
    one = episode_with(policy := Policy(lambda _: f"<think>\n{'x' * 480}\n</think>\n\nOK"))
    messages = [user("Hi")]
    for _ in range(20):
        await chat(one, messages)
        messages += [{"role": "assistant", "content": "OK"}, user("More")]
    assert {turn.finish for turn in policy.turns} == {"stop"}
    assert [len(trained_texts(sample)) for sample in one.tree.samples()] == [15, 5]
