"""Tools run, and rewards see their episodes, as in TRL."""

import json
from pathlib import Path

import pytest
import trl
from trl.chat_template_utils import add_response_schema, parse_response

from tests.models import byte_tokenizer
from tests.task.helpers import Says, rewards

pytestmark = pytest.mark.slow

TOOLS = '''
    import multiprocessing, signal, time

    def search(key: str) -> list:
        """Finds rows.

        Args:
            key: The key.
        """
        return [(key, 1)]

    def wait(key: str) -> str:
        """Waits, but not for long.

        Args:
            key: The seconds.
        """
        try:
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            signal.setitimer(signal.ITIMER_REAL, 0.2 * (key != "99"))
            time.sleep(float(key))
            return "done"
        except BaseException:
            return "cut short"
        finally:
            signal.alarm(0)

    def fork(key: str) -> int:
        """Runs a child that sets its own alarm.

        Args:
            key: The seconds.
        """
        child = multiprocessing.get_context("fork").Process(target=signal.alarm, args=[int(key)])
        child.start()
        child.join()
        return child.exitcode

    TOOLS = [search, wait, fork]

    def thinks(solution_str, **_):
        return float(solution_str == "<think>\\nHm.\\n</think>\\n\\n4")

    def is_list(completions, **_):
        return [float(one[1]["content"] == [("a", 1)]) for one in completions]
'''
QUESTION = [{"role": "user", "content": "Is it?"}]


def call(name, key):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'key': key}})}\n</tool_call>"


@pytest.fixture
def tokenizer(tmp_path):
    made = byte_tokenizer()
    made.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    made.save_pretrained(tmp_path / "qwen")
    return made


@pytest.fixture
def with_tools(start, tokenizer, tmp_path):
    return lambda rewards=(), **environment: start(
        {"m.py": TOOLS, "data.jsonl": [{"prompt": QUESTION}]},
        model={"name": str(tmp_path / "qwen"), "maxLength": 4096},
        environment={"factory": "m:TOOLS", "maxTurns": 1, "processes": 1} | environment,
        rewards=list(rewards),
    )


async def test_a_turn_is_the_message_that_trl_parses(with_tools, tokenizer):
    task, theirs = await with_tools(), add_response_schema(tokenizer)
    prompt = theirs.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    for said in (
        "YES",
        f"Well. {call('search', 'a')}",
        "<think>\nPerhaps NO.\n</think>\n\nYES",
        "<think>\n\n</think>\n\nYES",
        f"<think>\nLook.\n</think>\n\nI will look.\n{call('search', 'a')}",
        f"{call('search', 'a')}\n{call('search', 'b')}",
    ):
        (episode, _) = (await task.rollout(0, Says(said, said))).episodes
        wanted = parse_response(theirs, theirs.encode(f"{said}<|im_end|>"), prefix=prompt)
        assert episode.completion[0] == wanted


async def test_a_tools_list_reaches_rewards_as_a_list(with_tools):
    task = await with_tools([{"name": "r", "function": "m:is_list"}])
    assert rewards(await task.rollout(0, Says(call("search", "a"), call("search", "b")))) == [1, 0]


async def test_a_verl_reward_still_gets_the_thinking(with_tools):
    task = await with_tools([{"name": "r", "function": "m:thinks"}])
    assert rewards(await task.rollout(0, Says("<think>\nHm.\n</think>\n\n4", "4"))) == [1, 0]


async def test_a_child_of_a_tool_may_use_signals(with_tools):
    group = await (await with_tools()).rollout(0, Says(call("fork", "9"), call("fork", "9")))
    assert [one.completion[1]["content"] for one in group.episodes] == ["0", "0"]


async def test_a_tool_may_limit_its_time_with_a_signal(with_tools):
    task = await with_tools()
    for _ in range(2):
        group = await task.rollout(0, Says(call("wait", "0"), call("wait", "60")))
        assert [one.completion[1]["content"] for one in group.episodes] == ["done", "cut short"]


async def test_a_tool_that_hangs_on_the_main_thread_costs_only_its_process(with_tools):
    task = await with_tools(timeoutSeconds=12)
    group = await task.rollout(0, Says(call("wait", "99"), call("wait", "99")))
    assert "timeoutSeconds" in str([one.error for one in group.episodes])
    group = await task.rollout(0, Says(call("wait", "0"), call("wait", "0")))
    assert [one.error for one in group.episodes] == [None, None]
