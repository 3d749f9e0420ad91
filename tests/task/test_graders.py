import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from rljob.api.errors import JobError
from rljob.task.rewards import graders
from tests.task.helpers import Says, rewards


@pytest.fixture
async def service(monkeypatch):
    """Does what each completion tells it to. As a judge, it replies with the question's end."""
    monkeypatch.setattr(graders, "FIRST_PAUSE", 0.01)
    monkeypatch.setenv("KEY", "sesame\n")
    state = SimpleNamespace(bodies=[], running=0, most=0, crowded=asyncio.Event())

    async def handle(request):
        if request.headers.get("Authorization") != "Bearer sesame":
            return web.Response(status=401, text=f"bad key: {request.headers['Authorization']}")
        state.bodies.append(body := await request.json())
        if request.path == "/v1/chat/completions":
            said = body["messages"][0]["content"].rpartition("|")[2]
            finish = "length" if said == "1 but" else "stop"
            choice = {"message": {"content": said}, "finish_reason": finish}
            return web.json_response({"choices": [choice]})
        order, tries = body["completion"], state.bodies.count(body)
        if order == "down" or (order == "flaky" and tries < 3):
            return web.Response(status=503 if tries % 2 else 429, text="busy")
        if order == "cut" and tries == 1:
            request.transport.close()
        if order == "refuse":
            return web.Response(status=422, text="too rude")
        state.running += 1
        state.most = max(state.most, state.running)
        if state.running == 3:
            state.crowded.set()
        if order == "a":
            await state.crowded.wait()
        await asyncio.sleep(600 if order == "hang" else 0.05)
        state.running -= 1
        odd = {"html": "<html>", "nan": '{"score": NaN}', "null": '{"score": null}', "{}": "{}"}
        return web.Response(text=odd.get(order, '{"score": 0.5, "passed": 3}'))

    app = web.Application()
    app.router.add_post("/{path:.*}", handle)
    async with Server(app, host="127.0.0.1") as server:
        state.url = str(server.make_url(""))
        yield state


async def test_a_grader_is_asked_about_each_sample(start, service):
    reward = {"name": "g", "url": service.url, "apiKeyEnv": "KEY", "args": {"strict": True}}
    task = await start(
        {"data.jsonl": '{"prompt": "Hi", "answer": "4", "level": NaN}'},
        rewards=[reward | {"concurrency": 3, "extract": "<(.*)>"}],
    )
    groups = await asyncio.gather(*(task.rollout(0, Says("<a>", "b")) for _ in range(10)))
    assert [rewards(group) for group in groups] == [[0.5, 0]] * 10
    assert groups[0].episodes[0].rewards == {"g": 0.5, "g/passed": 3}
    row = {"prompt": "Hi", "answer": "4", "level": None}
    sent = {"prompt": "Hi", "completion": "a", "answer": "4", "row": row, "args": {"strict": True}}
    assert service.bodies == [sent] * 10
    assert service.most == 3


async def test_passing_faults_are_retried_and_no_fault_counts_as_zero(start, service):
    expected = {
        "flaky": (0.5, 3, None),
        "cut": (0.5, 2, None),
        "null": (None, 1, None),
        "down": (None, 3, "answers 503: busy"),
        "refuse": (None, 1, "answers 422: too rude"),
        "html": (None, 1, 'not a JSON object with "score"'),
        "{}": (None, 1, 'not a JSON object with "score"'),
        "nan": (None, 1, "not a finite number"),
    }
    task = await start(
        rewards=[{"name": "g", "url": service.url, "apiKeyEnv": "KEY", "retries": 2}],
        rollout={"samplesPerPrompt": len(expected)},
    )
    for episode in (await task.rollout(0, Says(*expected))).episodes:
        reward, tries, error = expected[episode.completion]
        assert episode.reward == reward
        assert [body["completion"] for body in service.bodies].count(episode.completion) == tries
        assert error in episode.error if error else episode.error is None


async def test_a_key_that_the_server_repeats_stays_out_of_the_error(start, service, monkeypatch):
    monkeypatch.setenv("KEY", "barley")
    task = await start(rewards=[{"name": "g", "url": service.url, "apiKeyEnv": "KEY"}])
    group = await task.rollout(0, Says("a", "b"))
    assert group.episodes[0].error.endswith("answers 401: bad key: Bearer ...")


async def test_a_grader_that_hangs_is_timed_out(start, service):
    reward = {"name": "g", "url": service.url, "apiKeyEnv": "KEY"}
    task = await start(rewards=[reward | {"retries": 0, "timeoutSeconds": 2}])
    group = await task.rollout(0, Says("hang", "hang"))
    assert group.episodes[0].error.endswith("gives no answer within 2 s")


async def test_a_judges_reply_is_read_for_its_score(start, service):
    replies = {
        "Score: 7/10": 7,
        "<think>3?</think>Of 2 steps one is right. **0.5**.": 0.5,
        "-1": -1,
        "8 out of 10": 8,
        "{answer} 2": 2,
        "Splendid!": None,
        "1 but": None,
    }
    judge = {"baseURL": f"{service.url}/v1/", "model": "m", "apiKeyEnv": "KEY"}
    prompt = '{prompt} {answer} {topic} {{x}} {"a": 1}|{completion}'
    task = await start(
        {"data.jsonl": [{"prompt": "Hi", "answer": "4", "topic": "sums"}]},
        rewards=[{"name": "j", "judge": judge | {"prompt": prompt}, "args": {"max_tokens": 9}}],
        rollout={"samplesPerPrompt": len(replies)},
    )
    group = await task.rollout(0, Says(*replies))
    assert rewards(group) == list(replies.values())
    assert "holds no score: 'Splendid!'" in group.episodes[5].error
    messages = [{"role": "user", "content": 'Hi 4 sums {x} {"a": 1}|{answer} 2'}]
    assert {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 9} in service.bodies


async def test_a_missing_key_or_column_is_refused_at_the_start(start, service):
    with pytest.raises(JobError, match="apiKeyEnv names NO_SUCH_KEY, which is not set"):
        await start(rewards=[{"name": "g", "url": service.url, "apiKeyEnv": "NO_SUCH_KEY"}])
    judge = {"baseURL": service.url, "model": "m", "prompt": "{completion} {anser}"}
    with pytest.raises(JobError, match=r"has \{anser}, but the columns are prompt, answer"):
        await start(rewards=[{"name": "j", "judge": judge}])
