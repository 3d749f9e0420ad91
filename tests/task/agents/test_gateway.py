"""The gateway, as OpenAI's own client finds it."""

import asyncio

import httpx
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from rljob.core.errors import JobError, Reason, SkipRow
from rljob.task.agents import gateway
from tests.task.agents.helpers import ADD, Policy, calling, trained_texts
from tests.task.helpers import spell, until

HI = [{"role": "user", "content": "Hi"}]
THINK_AND_CALL = f"<think>\nHm\n</think>\n\nLet me.\n{calling(a=1)}\n{calling(a=2)}"
FLAT_ADD = {"type": "function", "strict": False, **ADD["function"]}


class Slow(Policy):
    def __init__(self):
        super().__init__()
        self.go, self.waiting = asyncio.Event(), 0

    async def generate(self, request):
        self.waiting += 1
        await self.go.wait()
        return await super().generate(request)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chat_has_its_reasoning_text_and_calls(episode_with, stream):
    chat = episode_with(policy := Policy(lambda _: THINK_AND_CALL)).client.chat.completions
    asked = {"model": "gpt-5", "messages": HI, "tools": [ADD]}
    if stream:
        asked["tools"] = [ADD | {"function": ADD["function"] | {"strict": True}}]
        async with chat.stream(**asked, stream_options={"include_usage": True}) as events:
            reply = await events.get_final_completion()
    else:
        raw = await chat.with_raw_response.create(**asked)
        reply = ChatCompletion.model_validate_json(raw.content)
    (choice,) = reply.choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me.")
    assert choice.message.reasoning == choice.message.reasoning_content == "Hm"
    assert [call.function.arguments for call in choice.message.tool_calls] == [
        '{"a": 1}',
        '{"a": 2}',
    ]
    assert reply.usage.prompt_tokens == len(policy.requests[0].prompt)
    assert reply.usage.completion_tokens == len(THINK_AND_CALL) + 1


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_loop_in_the_responses_api_is_one_sample(episode_with, stream):
    one = episode_with(policy := Policy(lambda seen: "3" if "ONE" in seen else THINK_AND_CALL))
    responses = one.client.responses

    async def respond(items):
        asked = {"model": "any", "input": items, "instructions": "Be brief", "tools": [FLAT_ADD]}
        if not stream:
            raw = await responses.with_raw_response.create(**asked)
            return Response.model_validate_json(raw.content)
        async with responses.stream(**asked) as events:
            return await events.get_final_response()

    first = await respond("Hi")
    assert [item.type for item in first.output] == ["reasoning", "message", *["function_call"] * 2]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(first.output[2:], ["ONE", "TWO"], strict=True)
    ]
    echoed = [item.model_dump(exclude_none=True) for item in first.output]
    assert (await respond([*HI, *echoed, *results])).output_text == "3"
    (sample,) = one.tree.samples()
    assert trained_texts(sample) == [f"{THINK_AND_CALL}<|im_end|>", "3<|im_end|>"]
    seen = spell(policy.requests[-1].prompt)
    assert all(part in seen for part in ("system\nBe brief", '"name": "add"', "ONE", "TWO"))


async def test_each_event_of_a_response_is_valid(episode_with):
    responses = episode_with(Policy(lambda _: THINK_AND_CALL)).client.responses
    events = await responses.create(model="any", input="Hi", tools=[FLAT_ADD], stream=True)
    kinds = [
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict()).type
        async for event in events
    ]
    assert (kinds[0], kinds[-1]) == ("response.created", "response.completed")
    assert "response.output_text.delta" in kinds


async def test_completions_stream_too(episode_with):
    completions = episode_with(Policy()).client.completions
    raw = await completions.with_raw_response.create(model="any", prompt=["Say"])
    assert Completion.model_validate_json(raw.content).choices[0].text == "Yes"
    chunks = await completions.create(model="any", prompt="Say", stream=True)
    assert [chunk.choices[0].text async for chunk in chunks] == ["Yes"]


async def test_the_jobs_sampling_wins_and_the_agent_may_only_ask_for_less(episode_with):
    one = episode_with(policy := Policy())
    create = one.client.chat.completions.create
    await create(model="any", messages=HI, temperature=0, top_p=0.1, max_tokens=9999)
    short = await create(model="any", messages=HI, max_completion_tokens=2)
    assert [(one.temperature, one.max_tokens) for one in policy.requests] == [(0.7, 512), (0.7, 2)]
    assert short.choices[0].finish_reason == "length"
    assert not one.notices.warnings
    await create(model="any", messages=HI, tools=[ADD], tool_choice="required")
    assert "tool_choice" in one.notices.warnings[Reason.AGENT_OVERRULED].message


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("size", [9000, 5_000_000])
async def test_a_full_context_is_a_400_that_clients_know(episode_with, stream, size):
    one = episode_with(Policy())
    long = [{"role": "user", "content": "x" * size}]
    with pytest.raises(openai.BadRequestError, match="maximum context length") as caught:
        await one.client.chat.completions.create(model="any", messages=long, stream=stream)
    assert caught.value.code == "context_length_exceeded" and one.episode.at_limit
    await one.client.chat.completions.create(model="any", messages=HI)
    assert not one.episode.at_limit


async def test_a_parallel_call_does_not_undo_a_full_context(episode_with):
    one = episode_with(policy := Slow())
    create = one.client.chat.completions.create
    sibling = asyncio.create_task(create(model="any", messages=HI))
    await until(lambda: policy.waiting)
    with pytest.raises(openai.BadRequestError):
        await create(model="any", messages=[{"role": "user", "content": "x" * 9000}])
    policy.go.set()
    await sibling
    assert one.episode.at_limit


def picture(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("chat/completions", b"{", "truncated"),
        ("chat/completions", {"messages": []}, "$.messages"),
        ("chat/completions", {"messages": [{"content": "x"}]}, "`role`"),
        ("chat/completions", {"messages": HI, "n": 0}, "$.n"),
        ("chat/completions", {"messages": HI, "n": 51}, "agent.maxCalls (50)"),
        ("chat/completions", {"messages": HI, "tools": [{"type": "custom"}]}, "only functions"),
        ("chat/completions", {"messages": picture("data.jsonl")}, "data URL"),
        ("chat/completions", {"messages": picture("data:image/png;base64,AAAA")}, "it is blind"),
        ("chat/completions", {"messages": picture("data:image/png;base64,A")}, "not base64"),
        ("chat/completions", {"messages": [{"role": "pirate", "content": "x"}]}, "leaves out"),
        ("chat/completions", {"messages": HI, "stop": ["x"] * 17}, "16 stop strings"),
        ("completions", {"prompt": [1, 2]}, "one text"),
        ("completions", {"prompt": ""}, "no tokens"),
        ("responses", {"input": "Hi", "previous_response_id": "r"}, "whole conversation"),
        ("responses", {"input": [{"type": "item_reference"}]}, "item_reference"),
        ("responses", {"input": "Hi", "tools": [{"type": "web_search"}]}, "only functions"),
    ],
)
async def test_what_cannot_be_served_is_refused_with_its_cause(episode_with, path, body, words):
    one = episode_with(policy := Policy())
    content = {"content": body} if isinstance(body, bytes) else {"json": body}
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {one.episode.key}"}) as client:
        response = await client.post(f"{one.client.base_url}{path}", **content)
    assert response.status_code == 400 and words in response.json()["error"]["message"]
    assert not policy.requests


async def test_a_key_opens_only_its_own_episode(episode_with):
    ours, theirs = episode_with(Policy()), episode_with(Policy())
    await ours.client.chat.completions.create(model="any", messages=HI)
    assert (len(ours.tree.turns), len(theirs.tree.turns)) == (1, 0)
    assert [model.id async for model in ours.client.models.list()] == ["policy"]
    with pytest.raises(openai.AuthenticationError, match="within the agent's function"):
        await ours.client.copy(api_key="other").chat.completions.create(model="any", messages=HI)


async def test_an_sdks_retry_is_sampled_and_trained_once(episode_with):
    one, tries = episode_with(policy := Slow()), []

    async def seen(request):
        tries.append(request)
        if len(tries) == 3:
            policy.go.set()
            request.extensions["timeout"]["read"] = None

    http = openai.DefaultAsyncHttpxClient(event_hooks={"request": [seen]})
    async with one.client.copy(max_retries=2, timeout=0.2, http_client=http) as client:
        reply = await client.chat.completions.create(model="any", messages=HI)
    assert (reply.choices[0].message.content, len(tries)) == ("Yes", 3)
    assert len(policy.requests) == len(one.tree.turns) == 1


@pytest.mark.parametrize(
    ("headers", "turns"),
    [({}, 2), ({"X-Stainless-Retry-Count": "1"}, 1), ({"Idempotency-Key": "k"}, 1)],
)
async def test_the_same_call_again_is_new_unless_it_says_that_it_is_a_retry(
    episode_with, headers, turns
):
    one = episode_with(Policy())
    for _ in range(2):
        await one.client.chat.completions.create(model="any", messages=HI, extra_headers=headers)
    assert len(one.tree.turns) == turns


async def test_an_answer_that_nobody_got_is_not_trained_unless_it_is_asked_for_again(episode_with):
    one = episode_with(policy := Slow())
    create = one.client.chat.completions.create
    for text in ("First", "Second"):
        call = asyncio.create_task(create(model="any", messages=[HI[0] | {"content": text}]))
        await until(lambda count=policy.waiting: policy.waiting > count)
        call.cancel()
    await until(lambda: all(last.abandoned for *_, last in one.episode._pending.values()))
    policy.go.set()
    await create(model="any", messages=[HI[0] | {"content": "Second"}])
    assert len(policy.requests) == 2
    assert [turn.start.heard[0]["content"] for turn in one.tree.turns] == ["Second"]


async def test_a_stream_is_kept_alive_while_it_waits(episode_with, monkeypatch):
    monkeypatch.setattr(gateway, "KEEP_ALIVE_SECONDS", 0.01)
    one = episode_with(policy := Slow())
    chunks = await one.client.chat.completions.create(model="any", messages=HI, stream=True)
    policy.go.set()  # only now, so the headers came before the answer
    assert [chunk.choices[0].delta.content async for chunk in chunks] == ["Yes", None]


async def test_a_turn_that_vllm_cannot_parse_stays_text_with_a_warning(episode_with):
    class Unparsed(Policy):
        async def parse(self, *_):
            raise SkipRow(Reason.PARSER_FAILED, "no")

    one = episode_with(Unparsed())
    reply = await one.client.chat.completions.create(model="any", messages=HI)
    assert reply.choices[0].message.content == "Yes"
    assert Reason.PARSER_FAILED in one.notices.warnings


@pytest.mark.parametrize(("text", "content"), [("4", "4"), ("<think>4", ""), ("4</think>", "")])
async def test_a_turn_without_marks_is_not_all_reasoning(episode_with, text, content):
    class LikeQwen3(Policy):
        async def parse(self, *_):
            return {"role": "assistant", "content": "", "reasoning_content": "4"}

    one = episode_with(LikeQwen3(lambda _: text))
    reply = await one.client.chat.completions.create(model="any", messages=HI)
    assert reply.choices[0].message.content == content


async def test_the_samplers_own_failure_is_the_jobs_and_not_the_agents(episode_with):
    class Broken(Policy):
        async def generate(self, request):
            raise JobError(Reason.GENERATION_FAILED, "vLLM keeps failing")

    one = episode_with(Broken())
    with pytest.raises(openai.BadRequestError, match="has ended"):
        await one.client.chat.completions.create(model="any", messages=HI)
    with pytest.raises(JobError, match="keeps failing"):
        await one.episode.failure()
