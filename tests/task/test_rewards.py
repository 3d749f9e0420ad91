import asyncio
import os
import pickle
import signal

import pytest

from rljob.core.errors import JobError, TransientError
from rljob.core.processes.process import Process
from rljob.task.rewards import builtin
from rljob.task.rewards import runner as rewards_module
from rljob.task.rewards.worker import RewardWorker
from tests.task.helpers import Says, is_running, rewards, skip_ahead, until

pytestmark = pytest.mark.slow

FAULTY = """
    import os, pathlib, subprocess, sys, time

    def one(text):
        if text == "raise":
            raise KeyError("no such thing")
        if text == "hang":
            child = subprocess.Popen(["sleep", "600"])
            pathlib.Path(os.environ["MARKS"], f"pid-{child.pid}").touch()
            time.sleep(600)
        if text == "crash":
            os.kill(os.getpid(), 9)
        if text == "exit":
            sys.exit(3)
        if text == "wait":
            pathlib.Path(os.environ["MARKS"], "waiting").touch()
            while not pathlib.Path(os.environ["MARKS"], "go").exists():
                time.sleep(0.01)
        if text == "go":
            pathlib.Path(os.environ["MARKS"], "go").touch()
        known = {"nan": float("nan"), "inf": float("inf"), "text": "1", "none": None}
        return known.get(text, os.getpid() if text == "pid" else 1.0)

    def trl(completions, **kwargs):
        if "short" in completions:
            return [1.0]
        return 1.0 if "scalar" in completions else [one(text) for text in completions]

    def verl(data_source, solution_str, ground_truth, extra_info=None):
        return one(solution_str)
"""


@pytest.fixture
def faulty(start, tmp_path, monkeypatch):
    monkeypatch.setenv("MARKS", str(tmp_path))

    async def faulty(style="trl", n=3, **fields):
        reward = {"name": "r", "function": f"faulty:{style}"} | fields
        return await start({"faulty.py": FAULTY}, rewards=[reward], rollout={"samplesPerPrompt": n})

    return faulty


@pytest.mark.parametrize("style", ["trl", "verl"])
async def test_a_fault_leaves_only_its_own_sample_unscored(faulty, style):
    task = await faulty(style, concurrency=1)
    causes = {
        "nan": "returned nan",
        "inf": "returned inf",
        "text": "returned '1'",
        "raise": "KeyError: 'no such thing' (faulty.py, line 6)",
        "crash": "its process died (killed by SIGKILL)",
        "exit": "its process died (exit code 3)",
    }
    for said, cause in causes.items():
        group = await task.rollout(0, Says("fine", said, "fine"))
        assert rewards(group) == [1, None, 1]
        assert group.episodes[1].error.startswith(f"reward r: {cause}")
        assert group.episodes[0].error is None


async def test_a_hang_is_cut_off_with_all_that_it_started(faulty, tmp_path):
    task = await faulty(timeoutSeconds=100, concurrency=1)
    rollout = asyncio.create_task(task.rollout(0, Says("fine", "fine", "hang")))
    for hangs in (1, 2):  # with its group, and then alone
        await until(lambda: len(list(tmp_path.glob("pid-*"))) == hangs)  # noqa: B023
        skip_ahead(100)
    group = await rollout
    assert rewards(group) == [1, 1, None]
    assert group.episodes[2].error == "reward r: no answer within 100 s"
    children = [int(mark.name[4:]) for mark in tmp_path.glob("pid-*")]
    await until(lambda: not any(map(is_running, children)))
    assert rewards(await task.rollout(0, Says("a", "b", "c"))) == [1, 1, 1]


async def test_a_result_of_the_wrong_shape_scores_nothing(faulty):
    task = await faulty()
    for said in ("short", "scalar"):
        group = await task.rollout(0, Says(said, "fine", "fine"))
        assert rewards(group) == [None] * 3
        assert "not a list of 3 numbers" in group.episodes[1].error
    group = await task.rollout(0, Says("none", "fine", "fine"))
    assert (group.episodes[0].reward, group.episodes[0].error) == (None, None)


async def test_each_sample_of_a_blocking_verl_function_is_its_own_call(faulty, tmp_path):
    task = await faulty("verl", n=2, timeoutSeconds=600)
    group = asyncio.create_task(task.rollout(0, Says("wait", "go")))
    await until(group.done)  # in one call, the first sample would wait for ever for the second
    assert rewards(group.result()) == [1, 1]


@pytest.mark.parametrize("style", ["trl", "verl"])
async def test_a_worker_that_died_while_idle_costs_no_sample(faulty, style):
    task = await faulty(style)
    pid = int(rewards(await task.rollout(0, Says("pid", "a", "b")))[0])
    os.kill(pid, signal.SIGKILL)
    assert rewards(await task.rollout(0, Says("a", "b", "c"))) == [1, 1, 1]


async def test_a_slow_reward_holds_up_no_other_group(faulty, tmp_path):
    task = await faulty(timeoutSeconds=600)
    slow = asyncio.create_task(task.rollout(0, Says("wait", "a", "b")))
    await until((tmp_path / "waiting").exists)
    others = await asyncio.gather(*(task.rollout(0, Says("a", "b", "c")) for _ in range(50)))
    assert [rewards(group) for group in others] == [[1, 1, 1]] * 50
    assert not slow.done()
    (tmp_path / "go").touch()
    assert rewards(await slow) == [1, 1, 1]


async def test_cancelled_groups_give_their_worker_back(faulty, tmp_path):
    task = await faulty(concurrency=1, timeoutSeconds=600)
    doomed = [asyncio.create_task(task.rollout(0, Says("wait", "nan", "nan"))) for _ in range(3)]
    await until((tmp_path / "waiting").exists)
    for rollout in doomed:
        rollout.cancel()
    (tmp_path / "go").touch()
    assert rewards(await task.rollout(0, Says("a", "b", "c"))) == [1, 1, 1]


async def test_an_outage_is_not_tried_sample_by_sample(start, tmp_path, monkeypatch):
    monkeypatch.setattr(rewards_module, "OUTAGE", 4)
    code = f"""
        import pathlib
        def r(completions, **kwargs):
            with open("{tmp_path}/calls", "a") as calls:
                calls.write(".")
            return [float(pathlib.Path("{tmp_path}/up").read_text()) for _ in completions]
    """
    task = await start(
        {"m.py": code}, rewards=[{"name": "r", "function": "m:r"}], rollout={"samplesPerPrompt": 4}
    )
    for calls in (5, 7, 9):
        assert rewards(await task.rollout(0, Says(*"abcd"))) == [None] * 4
        assert len((tmp_path / "calls").read_text()) == calls
    (tmp_path / "up").write_text("2")
    assert rewards(await task.rollout(0, Says(*"abcd"))) == [2] * 4


async def test_log_extra_gives_each_sample_its_cell_and_the_group_has_its_answer(start):
    code = """
        import numpy
        class Odd:
            def __str__(self):
                return "odd"
        def r(completions, log_extra, **_):
            log_extra("array", numpy.array([1, 2]))
            log_extra("mixed", [Odd(), None])
            log_extra("too short", [1])
            for text in completions:
                log_extra("in parts", [text == "a"])
            return [0, 1]
    """
    task = await start(
        {"m.py": code, "data.jsonl": [{"prompt": "Hi", "answer": "b"}]},
        rewards=[{"name": "r", "function": "m:r"}],
    )
    group = await task.rollout(0, Says("a", "b"))
    assert group.answer == "b"
    assert [episode.details["extra"] for episode in group.episodes] == [
        {"array": 1, "mixed": "odd", "in parts": True},
        {"array": 2, "mixed": None, "in parts": False},
    ]


async def test_a_trl_function_gets_what_trl_would_give(start, tmp_path):
    code = f"""
        import asyncio, pickle, numpy
        async def r(log_metric, log_extra, level, **kwargs):
            await asyncio.sleep(0)
            log_metric("level", level[0])
            log_extra("column", [1, 2])
            pickle.dump(kwargs, open("{tmp_path}/seen", "wb"))
            return numpy.array([1, 2], numpy.float32)
    """
    chat = [{"role": "user", "content": "Hi"}]
    task = await start(
        {"m.py": code, "data.jsonl": [{"prompt": "Hi", "Level": 7}, {"prompt": chat, "Level": 8}]},
        rewards=[{"name": "r", "function": "m:r", "args": {"strict": True}}],
    )
    group = await task.rollout(0, Says("a", "b"))
    seen = pickle.loads((tmp_path / "seen").read_bytes())
    assert vars(seen.pop("trainer_state")) == {"global_step": 3, "max_steps": 5}
    assert seen == {
        "prompts": ["Hi", "Hi"],
        "completions": ["a", "b"],
        "completion_ids": [[97, 258], [98, 258]],
        "Level": [7, 7],
        "strict": True,
    }
    assert group.episodes[1].rewards == {"r": 2, "r/level": 7}

    await task.rollout(1, Says("a", "b"))
    seen = pickle.loads((tmp_path / "seen").read_bytes())
    assert seen["prompts"] == [chat, chat]
    assert seen["completions"][1] == [{"role": "assistant", "content": "b"}]


async def test_rewards_are_summed_by_weight_where_they_apply(start):
    code = """
        async def polite(solution_str, ground_truth, **kwargs):
            if solution_str == "boom":
                raise ValueError("boom")
            return {"score": "please" in solution_str, "size": len(solution_str), "note": "text"}
    """
    task = await start(
        {"m.py": code, "data.jsonl": [{"prompt": "a", "answer": "4"}, {"prompt": "b"}]},
        rewards=[
            {"name": "right", "builtin": "exact", "extract": "<a>(.*?)</a>", "weight": 2},
            {"name": "polite", "function": "m:polite", "weight": -0.5},
        ],
        rollout={"samplesPerPrompt": 4},
    )
    policy = Says("<a>5</a> no, <a>\n4\n</a>", "please <a>4</a>", "4", "boom")
    group = await task.rollout(0, policy)
    assert rewards(group) == [2, 1.5, 0, None]
    assert group.episodes[1].rewards == {"right": 1, "polite": 1, "polite/size": 15}
    assert group.episodes[3].error == "reward polite: ValueError: boom (m.py, line 4)"
    assert (await task.rollout(1, policy)).episodes[1].rewards == {"polite": 1, "polite/size": 15}


UNUSABLE = {
    "no module": ({"function": "nowhere:r"}, "No module named 'nowhere'.*code.requirements"),
    "no function": ({"function": "m:absent"}, "m.py does not define absent"),
    "syntax": ({"function": "broken:r"}, r"SyntaxError.*\(broken.py, line 2\)"),
    "dies on import": ({"function": "dies:r"}, r"process died \(exit code 7\)"),
    "signature": ({"function": "m:odd"}, "takes neither `completions`"),
    "column": ({"function": "m:needs"}, "'solution'.*The columns are prompt, answer"),
    "unknown arg": ({"function": "m:needs", "args": {"x": 1}}, "args.x: .* no such parameter"),
    "builtin arg": ({"builtin": "regex"}, "args.pattern: Missing"),
    "extract": ({"builtin": "exact", "extract": "("}, "extract is not a regular expression"),
}


@pytest.mark.parametrize("case", UNUSABLE)
async def test_a_reward_that_cannot_work_is_refused_at_the_start(start, case):
    fields, message = UNUSABLE[case]
    files = {
        "m.py": "def odd(a, b): ...\ndef needs(completions, solution): ...",
        "broken.py": "x = 1\ndef r(:",
        "dies.py": "import os; os._exit(7)",
    }
    with pytest.raises(JobError, match=f"^reward r: .*{message}") as caught:
        await start(files, rewards=[{"name": "r"} | fields])
    assert caught.value.reason == "InvalidReward"


@pytest.mark.parametrize(
    "user", [{"rewards": [{"name": "r", "function": "m:r"}]}, {"environment": {"factory": "m:r"}}]
)
async def test_a_worker_that_is_killed_while_it_loads_does_not_fail_the_job(
    start, user, monkeypatch
):
    monkeypatch.setattr("rljob.core.processes.pool.STARTS", 2)
    with pytest.raises(TransientError, match=r"loading it failed: .*SIGKILL"):
        await start({"m.py": "import os; os.kill(os.getpid(), 9)"}, **user)


@pytest.mark.parametrize("moment", [RewardWorker.is_serial, RewardWorker.check])
async def test_a_worker_that_is_killed_once_it_has_loaded_is_replaced(start, moment, monkeypatch):
    call, pids = Process.call, []

    async def kill_before_the_first(process, method, *args, **kwargs):
        if method is moment:
            pids.append(process._process.pid)
            if len(pids) == 1:
                os.killpg(pids[0], signal.SIGKILL)
        return await call(process, method, *args, **kwargs)

    monkeypatch.setattr(Process, "call", kill_before_the_first)
    await start({"m.py": "def r(completions): ..."}, rewards=[{"name": "r", "function": "m:r"}])
    assert len(set(pids)) == 2


WITH_LETTERS = [
    "\\text{Evelyn}",
    "\\frac{ab}{2}",
    "xy+1",
    "2x+ab",
    "yes",
    "\\begin{pmatrix} 1 \\\\ 2 \\end{pmatrix}",
]


@pytest.mark.parametrize(
    ("name", "args", "text", "answer", "score"),
    [
        ("exact", {}, " 007\n", "007", 1),
        ("exact", {}, "7", "007", 0),
        ("exact", {}, "7", 7.0, 1),
        ("exact", {}, "Paris", "paris", 0),
        ("exact", {"ignoreCase": True}, "Paris", "paris", 1),
        ("math", {}, "So it is \\boxed{1,200}.", "She has 3*400=<<3*400=1200>>1200\n#### 1200", 1),
        ("math", {}, "First 1200, but then the answer is 12", "#### 1200", 0),
        ("math", {}, "It costs 18 dollars.", "18", 1),
        ("math", {}, "0.5", "\\frac{1}{2}", 1),
        ("math", {}, "2\\sqrt{2}", "\\sqrt{8}", 1),
        ("math", {}, "2", "2\\sqrt{2}", 0),
        ("math", {}, "\\boxed{1200}", "1,200", 1),
        ("math", {}, "\\boxed{0.00001}", 1e-5, 1),
        ("math", {}, "", "3", 0),
        *(("math", {}, f"So \\boxed{{{answer}}}.", answer, 1) for answer in WITH_LETTERS),
        *(("math", {}, "So \\boxed{2}.", answer, 0) for answer in WITH_LETTERS),
        ("math", {}, "\\boxed{18}", "The answer is 18.", 1),
        ("math", {}, "\\boxed{18}", "18 dollars", 1),
        ("math", {}, "\\boxed{18}", "18 cm", 1),
        ("math", {}, "\\boxed{18.9}", "\\$18.90", 1),
        ("math", {}, "\\boxed{0.5}", "It is $\\frac{1}{2}$.", 1),
        ("regex", {"pattern": "^<a>.*</a>$"}, "<a>\n</a>", None, 1),
        ("regex", {"pattern": "^<a>"}, "x<a>", None, 0),
        ("similarity", {}, "abcd", "abxy", 0.5),
        ("similarity", {}, "x" + "ab" * 150, "ab" * 150 + "y", 300 / 301),
        ("length", {"limit": 10, "target": 2}, "abcd", None, 0.75),
        ("length", {"limit": 10, "target": 5}, "abcd", None, 1),
        ("length", {"limit": 3}, "abcd", None, 0),
    ],
)
@pytest.mark.timeout(method="thread")  # math-verify takes the alarm signal
def test_builtin(name, args, text, answer, score):
    assert builtin.BUILTINS[name](**args)(text, len(text), answer) == pytest.approx(score)


@pytest.mark.timeout(method="thread")
def test_an_answer_that_math_cannot_read_is_a_fault_and_not_a_zero():
    with pytest.raises(ValueError, match="cannot read the answer"):
        builtin.math()("", 0, "Some working\n#### ")
