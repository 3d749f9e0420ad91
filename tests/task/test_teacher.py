"""A teacher's faults, played by a fake. tests/runs/test_recipe.py has the real one."""

import asyncio
import contextlib
import shutil

import numpy as np
import pytest
from aiohttp import web

from rljob.core import serving
from rljob.core.errors import JobError, SkipRow
from rljob.core.notices import Notices
from rljob.core.types import Episode, Group, Sample
from rljob.local.process import loopback, url
from rljob.task.teacher import client
from rljob.task.teacher.checks import check_files
from rljob.task.teacher.client import TeacherClient
from tests.models import byte_tokenizer
from tests.rig import until
from tests.task.helpers import make_spec

KEY = "teacher-key"


class FakeTeacher:
    """Gives token t the logprob -t."""

    def __init__(self):
        self.tokenizer, self.models = byte_tokenizer(), {"big": 2048}
        self.fault = lambda prompt: None
        self.asked, self.running, self.most_running = [], 0, 0

    async def _models(self, _):
        data = [{"id": name, "max_model_len": length} for name, length in self.models.items()]
        return web.json_response({"data": data})

    async def _complete(self, request):
        self.asked.append(prompt := (await request.json())["prompt"])
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await asyncio.sleep(0.01)
        self.running -= 1
        if (status := self.fault(prompt)) is not None:
            if not status:
                request.transport.abort()
            return serving.error(status or 500, f"no luck with {KEY}")
        rows = [{t: {"logprob": -t, "decoded_token": self.tokenizer.decode(t)}} for t in prompt[1:]]
        return web.json_response({"choices": [{"prompt_logprobs": [None, *rows]}]})


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(client, "LONGEST_PAUSE", 0.02)
    teacher, app, sock = FakeTeacher(), serving.application(KEY, limit=1 << 20), loopback()
    app.router.add_get("/v1/models", teacher._models)
    app.router.add_post("/v1/completions", teacher._complete)
    teacher.url = f"{url(sock)}/v1"
    async with serving.serve(app, sock):
        yield teacher


@pytest.fixture
async def connect(start, server, tokenizer_folder):
    text = (await start()).text

    def connect(max_length=512, **fields):
        teacher = {"baseURL": server.url, "apiKeyEnv": "KEY"} | fields
        spec = make_spec(tokenizer_folder, teacher=teacher, model={"maxLength": max_length})
        made = TeacherClient(spec, text, notices := Notices(), (), "")
        stack.push_async_callback(made.close)
        return made, notices

    async with contextlib.AsyncExitStack() as stack:
        yield connect


def group(*sequences):
    def episode(tokens):
        sample = Sample(np.int32(tokens), np.arange(len(tokens)) > 0, np.zeros(len(tokens), "f"))
        return Episode([sample], 0, False, "", None)

    return Group(0, "", [*map(episode, sequences)])


def scores(scored):
    return [np.nan_to_num(e.samples[0].teacher_logprobs).tolist() for e in scored.episodes]


async def test_equal_samples_are_scored_once_and_a_full_one_but_for_its_end(connect, server):
    teacher, _ = connect(max_length=16, concurrency=2)
    await teacher.probe()
    server.asked.clear()
    scored = await teacher.score(group([1, 2, 3], [1, 2, 3], [1, 4], [1, 5], [7] * 16))
    assert scores(scored) == [[0, -2, -3], [0, -2, -3], [0, -4], [0, -5], [0, *[-7] * 14, 0]]
    assert np.isnan(scored.episodes[-1].samples[0].teacher_logprobs[[0, -1]]).all()
    assert (len(server.asked), server.most_running) == (4, 2)


@pytest.mark.parametrize("status", [0, 400, 401, 404, 429, 500, 503])
async def test_an_outage_is_waited_out_and_costs_no_row(connect, server, status):
    teacher, notices = connect()
    await teacher.probe()
    server.fault = lambda prompt: status
    scoring = asyncio.gather(*(teacher.score(group([1, token])) for token in range(2, 8)))
    await until(lambda: len(server.asked) > 30)
    message = notices.holdups["TeacherUnavailable"].message
    assert server.url in message and KEY not in message and not scoring.done()
    server.fault = lambda prompt: None
    assert [*map(scores, await scoring)] == [[[0, -token]] for token in range(2, 8)]
    assert not notices.holdups


async def test_a_sample_that_alone_breaks_the_teacher_skips_its_row(connect, server):
    teacher, notices = connect()
    server.fault = lambda prompt: 500 if prompt == [1, 13] else None
    with pytest.raises(SkipRow, match="answers 500") as raised:
        await teacher.score(group([1, 2], [1, 13]))
    assert raised.value.reason == "TeacherFailed" and not notices.holdups


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda server, _: server.models.update(lora=2048), "serves big, lora. Name one"),
        (lambda server, _: server.models.update(big=100), "reads at most 100 tokens"),
        (lambda server, _: server.models.clear(), "does not answer as vLLM does"),
        (lambda _, patch: patch.setenv("KEY", "wrong"), "answers 401"),
        (lambda _, patch: patch.delenv("KEY"), "apiKeyEnv names KEY, which is not set"),
    ],
)
async def test_a_server_that_cannot_teach_is_refused(connect, server, monkeypatch, change, problem):
    change(server, monkeypatch)
    with pytest.raises(JobError, match=problem) as raised:
        await connect()[0].wait_until_up()
    assert raised.value.reason == "InvalidTeacher"


async def test_one_renamed_token_is_another_vocabulary(
    start, connect, server, tokenizer_folder, tmp_path
):
    other = shutil.copytree(tokenizer_folder, tmp_path / "other")
    for file in other.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<|unused|>", "<think>"))
    problem = "token 259 is '<.unused.>' to the policy, and '<think>' to the teacher"
    task, spec = await start(), make_spec(tokenizer_folder, teacher={"model": str(other)})
    with pytest.raises(JobError, match=problem):
        await check_files(spec, spec.teacher, task.text, task.site)

    server.tokenizer = type(server.tokenizer).from_pretrained(other)
    with pytest.raises(JobError, match=problem):
        await connect()[0].wait_until_up()
