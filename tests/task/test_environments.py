import asyncio
import functools
import json
import shutil

import pytest

from rljob.api.errors import JobError
from rljob.task.environments import bridges, toolcalls
from tests.task.helpers import Says, is_running, rewards, skip_ahead, spell, until

pytestmark = pytest.mark.slow

OBEDIENT = """
    import asyncio, os, pathlib, threading, time
    from rljob.task.environment import Environment, Step

    crowd = threading.Barrier(100)

    class Obedient(Environment):
        def __init__(self, marks):
            self.marks, self.thread = pathlib.Path(marks), threading.get_ident()

        def start(self, prompt, row):
            if row["answer"] == "refuse":
                raise LookupError("no such level")

        def step(self, text):
            assert threading.get_ident() == self.thread
            if text == "raise":
                raise OSError("the sandbox is gone")
            if text == "crash":
                os._exit(1)
            if text == "hang":
                (self.marks / f"hung-{os.getpid()}").touch()
                time.sleep(600)
            if text == "meet":
                crowd.wait(100)
            odd = {"nan": Step(reward=float("nan")), "tuple": ("a", 1), "long": Step("x" * 500, 1)}
            return odd.get(text) or Step("More.", 1, done=text != "more", metrics={"n": len(text)})

        async def finish(self):
            await asyncio.sleep(0)
            return 0.5

        def close(self):
            with open(self.marks / "closed", "a") as file:
                file.write(".")
"""


@pytest.fixture
def obedient(start, tmp_path):
    async def obedient(**settings):
        data = [{"prompt": "Hi", "answer": answer} for answer in ("done", "refuse")]
        return await start(
            {"m.py": OBEDIENT, "data.jsonl": data},
            environment={"factory": "m:Obedient", "args": {"marks": str(tmp_path)}} | settings,
            rewards=[{"name": "right", "builtin": "exact", "weight": 10}],
            model={"maxLength": 400},
        )

    return obedient


def closed(tmp_path):
    return len((tmp_path / "closed").read_text()) if (tmp_path / "closed").exists() else 0


async def test_turns_go_on_until_done_or_the_limit(obedient, tmp_path):
    task = await obedient(maxTurns=3)
    policy = Says([[*b"more"], "done"], ["more"] * 9)
    finished, stopped = (await task.rollout(0, policy)).episodes

    assert (finished.reward, stopped.reward) == (2 + 0.5 + 10, 3 + 0.5)
    assert finished.rewards == {
        "right": 1,
        "environment": 2.5,
        "environment/n": 4,
        "environment/turns": 2,
        "environment/contextFull": 0,
    }
    assert [m["content"] for m in finished.completion] == ["more", "More.", "done", "More."]
    # The first turn ran out of tokens, so the template's end of turn is added, as context.
    (sample,) = finished.samples
    assert spell(sample.tokens).endswith(
        "assistant\nmore<|im_end|>\n<|im_start|>user\nMore.<|im_end|>\n"
        "<|im_start|>assistant\ndone<|im_end|>"
    )
    assert spell(sample.tokens[sample.trained]) == "moredone<|im_end|>"
    asked = sorted((request.stream, request.n) for request in policy.requests)
    assert asked == [((0, 0), 2), ((0, 1), 1), ((1, 1), 1), ((1, 2), 1)]
    assert closed(tmp_path) == 2


async def test_an_over_long_reply_ends_its_episode_and_is_counted(obedient):
    policy = Says(["long", "never asked for"], "done")
    cut, whole = (await (await obedient()).rollout(0, policy)).episodes
    assert (cut.truncated, cut.reward, cut.rewards["environment/contextFull"]) == (True, 1.5, 1)
    assert spell(cut.samples[0].tokens).endswith("long<|im_end|>")
    assert (whole.truncated, len(policy.requests)) == (False, 1)


async def test_a_fault_leaves_only_its_own_episode_unscored(obedient, tmp_path):
    task = await obedient()
    causes = {
        "raise": "OSError: the sandbox is gone (m.py, line 18)",
        "nan": "ValueError: the reward nan is not a finite number",
        "tuple": "TypeError: step returned ('a', 1), not a Step",
    }
    for said, cause in causes.items():
        group = await task.rollout(0, Says(said, "done"))
        assert rewards(group) == [None, 11.5]
        assert group.episodes[0].error == f"environment: {cause}"
    group = await task.rollout(1, Says())
    assert all("no such level" in episode.error for episode in group.episodes)
    await until(lambda: closed(tmp_path) == 8)

    group = await task.rollout(0, Says("crash", "crash"))
    assert group.episodes[0].error == "environment: its process died during step"
    assert rewards(await task.rollout(0, Says("done", "done"))) == [11.5, 11.5]


async def test_a_hung_environment_is_timed_out_and_its_process_replaced(obedient, tmp_path):
    task = await obedient(timeoutSeconds=100)
    rollout = asyncio.create_task(task.rollout(0, Says("hang", ["more", "done"])))
    await until(lambda: any(tmp_path.glob("hung-*")) and closed(tmp_path) == 1)
    await task.rollout(0, Says("done", "done"))  # by now the other episode's last reply is in
    skip_ahead(100)
    group = await rollout
    assert rewards(group) == [None, 12.5]
    assert group.episodes[0].error == "environment: step used up environment.timeoutSeconds (100)"
    (mark,) = tmp_path.glob("hung-*")
    await until(lambda: not is_running(int(mark.name[5:])))
    assert rewards(await task.rollout(0, Says("done", "done"))) == [11.5, 11.5]


async def test_a_hundred_environments_block_at_once(obedient):
    task = await obedient(processes=1)
    groups = await asyncio.gather(*(task.rollout(0, Says("meet", "meet")) for _ in range(50)))
    assert [rewards(group) for group in groups] == [[1.5, 1.5]] * 50


async def test_a_cancelled_rollout_closes_its_environments(obedient, tmp_path):
    asked = asyncio.Event()

    class Silent:
        async def generate(self, request):
            asked.set()
            await asyncio.Future()

    task = await obedient()
    rollout = asyncio.create_task(task.rollout(0, Silent()))
    await asked.wait()
    rollout.cancel()
    await task.close()
    assert closed(tmp_path) == 2


async def test_a_factory_that_is_not_there_is_refused_at_the_start(start):
    with pytest.raises(JobError, match=r"environment.factory: m.py does not define Absent"):
        await start({"m.py": ""}, environment={"factory": "m:Absent"})


TRL_STYLE = '''
    import sys, threading

    sys.modules["torch"] = None  # transformers would import it, which takes seconds

    class Counter:
        def reset(self, **row):
            self.count, self.lock = 0, threading.Lock()
            return f" Count to {row['answer']}."

        async def add(self, step: int) -> int:
            """Adds to the counter.

            Args:
                step: How much.
            """
            self.count += step
            return self.count

        def get_reward(self):
            return self.count

    def doubled(environments, **kwargs):
        return [2 * environment.get_reward() for environment in environments]

    def shout(text: str) -> str:
        """Shouts.

        Args:
            text: What to shout.
        """
        return text.upper()

    TOOLS = [shout]
    BY_NAME = {"counter": Counter}
'''


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("factory", ["m:Counter", "m:BY_NAME"])
async def test_a_trl_tool_class_runs_unchanged(start, capfd, factory):
    data = [{"prompt": "Hi.", "answer": 5, "environment": "counter"}]
    task = await start(
        {"m.py": TRL_STYLE, "data.jsonl": data},
        environment={"factory": factory},
        rewards=[{"name": "doubled", "function": "m:doubled"}],
    )
    careful = ["Well. " + call("add", step=2) + call("add", step=3), "Five."]
    clumsy = [call("add", step="x"), call("get_reward"), '<tool_call>{"name": ', "Oh."]
    group = await task.rollout(0, Says(careful, clumsy))

    assert group.prompt == [{"role": "user", "content": "Hi. Count to 5."}]
    assert rewards(group) == [5 + 10, 0]
    first, *rest = group.episodes[0].completion
    assert (first["content"], len(first["tool_calls"])) == ("Well. ", 2)  # as in TRL
    assert [(m["role"], m["content"]) for m in rest] == [
        ("tool", "2"),
        ("tool", "5"),
        ("assistant", "Five."),
    ]
    errors = [m["content"] for m in group.episodes[1].completion if m["role"] == "tool"]
    for error, cause in zip(errors, ["unsupported operand", "not found", "malformed"], strict=True):
        assert cause in error
    assert group.episodes[1].rewards["environment/toolErrors"] == 3
    assert "does not show the model its tools" in capfd.readouterr().err


async def test_a_list_of_functions_is_a_set_of_tools(start):
    task = await start(
        {"m.py": TRL_STYLE},
        environment={"factory": "m:TOOLS"},
        rewards=[{"name": "right", "builtin": "exact"}],
    )
    group = await task.rollout(0, Says([call("shout", text="a"), "4"], "5"))
    assert rewards(group) == [1, 0]
    assert group.episodes[0].completion[1] == {"role": "tool", "name": "shout", "content": "A"}


def test_tools_behind_one_decorator_keep_their_own_schemas():
    def logged(tool):
        return functools.wraps(tool)(lambda **arguments: tool(**arguments))

    @logged
    def one():
        """The first."""

    @logged
    def two():
        """The second."""

    shown = [tool["function"] for tool in bridges.ToolLoop(None, [one, two], "hermes", None).tools]
    assert [(tool["name"], tool["description"]) for tool in shown] == [
        ("one", "The first."),
        ("two", "The second."),
    ]


KINDS = {"n": {"type": "integer"}, "code": {"type": "string"}, "on": {"type": "boolean"}}
SCHEMAS = [{"function": {"name": "f", "parameters": {"properties": KINDS}}}]
CALLED = {"name": "f", "arguments": {"n": 7, "code": "007", "on": True}}
XML = "".join(
    f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in CALLED["arguments"].items()
)
LLAMA = json.dumps({"name": "f", "parameters": CALLED["arguments"]})


@pytest.mark.parametrize(
    ("parser", "text", "calls"),
    [
        ("hermes", f"<tool_call>{json.dumps(CALLED)}</tool_call>", 1),
        ("hermes", f"<tool_call>{json.dumps(CALLED)}", 1),
        ("hermes", f"<think>Maybe {call('g')}</think>No.", 0),
        ("hermes", f"<think>Maybe {call('g')}", 0),
        ("llama3_json", f"{LLAMA}; {LLAMA}", 2),
        ("llama3_json", '{"an": "answer"}', 0),
        ("qwen3_xml", f"<tool_call>\n<function=f>\n{XML}</function>\n</tool_call>", 1),
    ],
)
def test_tool_calls_are_parsed(parser, text, calls):
    said = text.partition("</think>")[2] if text.startswith("<think>") else text
    assert toolcalls.parse(parser, text, SCHEMAS) == ("" if calls else said, [CALLED] * calls)


ECHO = """
    def echo(text: str):
        '''Say it back.

        Args:
            text: What.
        '''
        return text

    TOOLS = [echo]
"""


@pytest.mark.parametrize(("family", "errors"), [("qwen3_5_text", 0), ("qwen3", 1)])
async def test_by_default_calls_are_read_in_the_familys_format(
    start, tokenizer_folder, tmp_path, family, errors
):
    model = shutil.copytree(tokenizer_folder, tmp_path / "model")
    (model / "config.json").write_text(json.dumps({"model_type": family}))
    task = await start(
        {"tools.py": ECHO}, model={"name": str(model)}, environment={"factory": "tools:TOOLS"}
    )
    xml = "<tool_call><function=echo><parameter=text>a</parameter></function></tool_call>"
    hermes = '<tool_call>{"name": "echo", "arguments": {"text": "a"}}</tool_call>'
    group = await task.rollout(0, Says([xml, "Done"], [hermes, "Done"]))
    assert [one.rewards["environment/toolErrors"] for one in group.episodes] == [errors, 0]
