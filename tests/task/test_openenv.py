"""`environment.url`, against real OpenEnv servers."""

import asyncio
import json
import shutil
import ssl
import time

import pytest
from typer.testing import CliRunner

from rljob.api.reasons import Reason
from rljob.cli import app
from rljob.coordinator.grading import OUTCOMES, Grading
from rljob.core.errors import JobError, SkipRow
from rljob.core.notices import Notices
from rljob.store.recipe import Recipe
from rljob.task.environments import capacity
from rljob.task.environments.openenv import protocol
from tests.models import CHAT_TEMPLATE
from tests.openenv.server import OpenEnvServer
from tests.task.helpers import Says, make_spec, rewards, spare_processes, spell, until, write

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with OpenEnvServer(tmp_path_factory.mktemp("openenv")) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """The server with all its places free. A session may outlast the test that began it."""
    shared_server.seen()
    return shared_server


@pytest.fixture
def play(start, server):
    """Starts a task whose environment is one of the server's."""

    async def play(path, files=None, fields=None, **environment):
        url = path if "://" in path else server.url(path)
        return await start(files, environment={"url": url} | environment, **fields or {})

    return play


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(capacity, "PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(capacity, "PATIENCE_SECONDS", 0.3)


class Slow(Says):
    def __init__(self, seconds, *scripts):
        super().__init__(*scripts)
        self._seconds = seconds

    async def generate(self, request):
        await asyncio.sleep(self._seconds)
        return await super().generate(request)


def replies(episode):
    return [message["content"] for message in episode.completion if message["role"] != "assistant"]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize(("scheme", "path"), [("http://", "echo/"), ("ws://", "echo/ws")])
async def test_the_server_that_openenv_init_writes(play, server, scheme, path):
    task = await play(server.url(path, scheme), maxTurns=2)
    group = await task.rollout(0, Says(["abc", "<think>hm</think> de\n"], ["a", "b"]))
    assert rewards(group) == pytest.approx([0.5, 0.2])
    assert spell(group.episodes[0].samples[0].tokens) == (
        "<|im_start|>user\nHi\n\nechoed_message: Echo environment ready!\nmessage_length: 0"
        "<|im_end|>\n<|im_start|>assistant\nabc<|im_end|>\n"
        "<|im_start|>user\nechoed_message: abc\nmessage_length: 3<|im_end|>\n"
        "<|im_start|>assistant\n<think>hm</think> de\n<|im_end|>"
    )


async def test_rewards_and_done_are_the_servers_and_a_refused_action_costs_a_turn(play):
    task = await play("guess1", maxTurns=3, fields={"rollout": {"samplesPerPrompt": 4}})
    group = await task.rollout(0, Says(["5", "4"], ["four", "4"], ["?", "?", "?"], ["13"]))
    assert rewards(group) == [0.75, 1, 0, None]
    assert group.prompt == [{"role": "user", "content": "Hi\n\nGuess."}]  # without the secret
    first, second, third, broken = group.episodes
    assert replies(first) == ["No.", "Yes."]
    assert replies(second)[0].startswith("Invalid action: number: Input should be a valid integer")
    assert third.rewards["environment/invalidActions"] == 3
    assert broken.error.endswith("/guess1 fails in step: unlucky (EXECUTION_ERROR)")
    assert not broken.unreachable


async def test_an_action_of_several_fields_is_json(play):
    task = await play("walk", maxTurns=4)
    fenced = 'Not {"way": "left"} but {\n```json\n{"way": "right", "steps": 2}\n```'
    scripts = [fenced, "left", '{"way": "up"}', '{"way": "left"}']
    group = await task.rollout(0, Says(scripts, [fenced, '{"way": "left", "steps": -1}']))
    shown, schema = group.prompt[0]["content"].split("a JSON object that follows this schema: ")
    assert shown == "Hi\n\nmap: #.\n.#\nseen: []\n\nAnswer with "
    assert list(json.loads(schema)["properties"]) == ["way", "steps"]
    assert replies(group.episodes[0]) == [
        "map: right\nseen: [2]",
        "Invalid action: it holds no JSON object",
        "Invalid action: way: Input should be 'left' or 'right'",
        "map: left\nseen: [1]",
    ]
    assert replies(group.episodes[1])[-1] == "Invalid action: a value is not allowed"
    assert rewards(group) == [3, 2]


@pytest.mark.parametrize("path", ["add1", "add4"])
async def test_tools(play, path, tokenizer_folder, tmp_path):
    model = {"name": str(shutil.copytree(tokenizer_folder, tmp_path / "model"))}
    write(tmp_path, {"model/chat_template.jinja": "{{ tools | tojson }}" + CHAT_TEMPLATE})
    task = await play(path, fields={"model": model, "rollout": {"samplesPerPrompt": 3}})
    solved = [call("add", a=1, b=3), call("submit", total=4) + call("submit", total=5)]
    clumsy = [call("sub"), call("add", a="x"), "<tool_call>{", call("submit", total=5)]
    group = await task.rollout(0, sampler := Says(solved, clumsy, ["It is 4."]))
    assert rewards(group) == [1, 0, 0]
    prompt = spell(sampler.requests[0].prompt)
    add, _ = (tool["function"] for tool in json.loads(prompt.partition("<|im_start|>")[0]))
    assert (add["description"], add["parameters"]["required"]) == ("Add two numbers.", ["a", "b"])
    assert "Hi\n\nWhat is 1 + 3?<|im_end|>" in prompt
    assert replies(group.episodes[0]) == ["4", "Thanks.", "Not run: the episode is over."]
    unknown, mistyped, malformed, _ = replies(group.episodes[1])
    assert "Unknown tool" in unknown
    assert "valid integer" in mistyped
    assert "malformed call" in malformed
    assert [one.rewards["environment/toolErrors"] for one in group.episodes] == [0, 3, 0]


async def test_reset_gets_the_row_over_args_over_a_seed_for_each_row(play, server):
    rows = [{"prompt": "a", "secret": 7}, {"prompt": "a"}, {"prompt": "a", "seed": 5}]
    task = await play("guess1", {"data.jsonl": rows}, args={"secret": 2, "level": [1]}, maxTurns=1)
    for row in (0, 1, 2, 0):
        await task.rollout(row, Says("7", "2"))
    resets = server.seen()["resets"]
    assert resets[::2] == resets[1::2]
    first, second, third, again = resets[::2]
    assert first == again == {"prompt": "a", "secret": 7, "level": [1], "seed": first["seed"]}
    assert (second["secret"], third["seed"]) == (2, 5)
    assert first["seed"] != second["seed"]


@pytest.mark.parametrize(
    ("args", "error"),
    [({"secret": "x"}, "fails in reset: invalid literal"), ({"over": True}, "at its reset: Guess")],
)
async def test_a_reset_that_fails_says_why(play, args, error):
    group = await (await play("guess1", args=args)).rollout(0, Says())
    assert [error in one.error and not one.unreachable for one in group.episodes] == [True, True]


@pytest.mark.parametrize("sessions", [1, 3])
async def test_episodes_wait_their_turn_off_the_clock(play, server, sessions):
    fields = {"rollout": {"samplesPerPrompt": 8}}
    task = await play(f"guess{sessions}", timeoutSeconds=2, fields=fields)
    began = time.monotonic()
    samplers = [Slow(0.04 * sessions, *[["5", "4"]] * 8) for _ in range(5)]
    groups = await asyncio.gather(*(task.rollout(0, sampler) for sampler in samplers))
    seconds, seen = time.monotonic() - began, server.seen()
    assert [rewards(group) for group in groups] == [[0.75] * 8] * 5
    assert seconds > 2
    assert seen["most"] == sessions
    assert seen["connections"] - 40 <= sessions * (2 + seconds)


async def test_a_slow_reset_is_no_outage(play, impatient):
    task = await play("guess1", args={"seconds": 1})
    assert rewards(await task.rollout(0, Says("4", "4"))) == [1, 1]


async def test_a_session_outlasts_the_servers_pings_while_the_policy_samples(play):
    assert rewards(await (await play("guess3")).rollout(0, Slow(3.5, "4", "4"))) == [1, 1]


async def test_a_step_that_hangs_or_a_row_that_is_skipped_frees_its_session(play):
    rows = [{"prompt": "Hi"}, {"prompt": "x" * 99}]
    fields = {"model": {"maxLength": 64}}
    task = await play("guess1", {"data.jsonl": rows}, fields, timeoutSeconds=1)
    with pytest.raises(SkipRow, match="maxLength is 64"):
        await task.rollout(1, Says())
    hung, later = (await task.rollout(0, Says("99", "4"))).episodes
    assert (hung.error, later.reward) == (
        "environment: step used up environment.timeoutSeconds (1)",
        1,
    )


async def test_a_server_that_another_client_fills_is_reported(play, server, impatient):
    task = await play("guess1")
    with protocol.Server(server.url("guess1")).session() as other:
        other.reset({})
        group = await task.rollout(0, Says())
    for episode in group.episodes:
        assert episode.unreachable
        assert "has no free session: Server at capacity: 1/1" in episode.error


async def test_a_server_that_restarts_midway_is_waited_for(play, server, impatient):
    class Kills(Says):
        async def generate(self, request):
            if not self.requests:
                server.kill()
            return await super().generate(request)

    task, notices = await play("guess1"), Notices()
    grading = Grading(task, notices, dict.fromkeys(OUTCOMES, 0), trusted=True)
    rollout = asyncio.create_task(grading.rollout(0, Kills("4", ["5", "4"])))
    try:
        await until(lambda: rollout.done() or notices.holdups)
        assert "/guess1 takes no connection" in str(notices.holdups[Reason.REWARDS_FAILING])
    finally:
        await asyncio.to_thread(server.start)
    assert rewards(await rollout) == [1, 0.75]
    assert not notices.holdups


async def test_evaluation_shares_the_server_with_training(play):
    held_out = {"name": "test", "source": "test.jsonl"}
    files = {"test.jsonl": [{"prompt": "Go", "secret": 6}]}
    task = await play("guess1", files, {"evaluation": {"datasets": [held_out]}})
    both = task.rollout(0, Says("4", "4")), task.evaluate("test", 0, Says(["4", "6"]))
    assert list(map(rewards, await asyncio.gather(*both))) == [[1, 1], [0.75]]


@pytest.mark.parametrize(
    ("scheme", "path", "error"),
    [
        ("ws://", "guess1/web", "answers 404 to GET /schema. Give an OpenEnv server's base URL"),
        ("http://", "other", "is not an OpenEnv server: GET /schema answers '\"Welcome!\"'"),
        ("http://me:hush@", "locked?sig=hush", "answers 401 to GET /schema"),
        ("http://me:hush/@", "guess1", "is not a URL"),
    ],
)
async def test_a_wrong_url_is_refused_at_the_start(play, server, scheme, path, error):
    with pytest.raises(JobError) as caught:
        await play(server.url(path, scheme))
    assert caught.value.reason == Reason.INVALID_ENVIRONMENT
    assert error in caught.value.message
    assert "hush" not in caught.value.message


async def test_credentials_reach_the_server_and_no_record(play, server, tokenizer_folder):
    url = server.url("locked/ws?sig=sesame", "ws://me:p%40ss@")
    right, broken = (await (await play(url)).rollout(0, Says("4", "13"))).episodes
    shown = server.url("locked/ws?***", "ws://***@")
    assert right.reward == 1
    assert broken.error.startswith(f"environment: {shown} fails in step")
    recipe = Recipe.of(0, make_spec(tokenizer_folder, environment={"url": url}), {})
    assert recipe.settings["environment.url"] == shown


async def test_tls_needs_a_certificate_that_is_trusted(play, certificate, tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "_certificates", ssl.create_default_context)  # not cached
    with OpenEnvServer(tmp_path, certificate.file) as secure:
        url = secure.url("guess1/ws", "wss://")
        with pytest.raises(JobError, match="CERTIFICATE_VERIFY_FAILED"):
            await play(url)
        monkeypatch.setenv("SSL_CERT_FILE", certificate.file)
        assert rewards(await (await play(url)).rollout(0, Says("4", "4"))) == [1, 1]


def test_validate(server, refusing, tmp_path, tokenizer_folder, monkeypatch, impatient):
    def validate(url):
        spec = make_spec(tokenizer_folder, environment={"url": url, "maxTurns": 2}).to_dict()
        job = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": "j"}}
        rows = [{"prompt": "Hi", "answer": "4"}]
        write(tmp_path, {"job.yaml": json.dumps(job | {"spec": spec}), "data.jsonl": rows})
        result = CliRunner().invoke(app, ["validate", str(tmp_path / "job.yaml")])
        assert result.exit_code == 0, result.output
        return result.output

    spare_processes(monkeypatch)
    output = validate(server.url("guess1"))
    assert "| Guess.<|im_end|>" in output
    assert "'4' scores 1 (" in output
    assert "'I do not know.' scores 0 (environment/invalidActions 2," in output
    away = f"warning: from this computer, environment: ws://{refusing} takes no connection"
    assert away in validate(f"ws://{refusing}")
