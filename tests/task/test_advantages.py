"""The user's advantage function, in its process."""

import re
from pathlib import Path

import pytest

from rljob.core.errors import JobError
from rljob.task.advantages.client import AdvantageFunction

GUIDE = Path(__file__).parents[2] / "docs/guides/algorithms.md"


@pytest.fixture
async def function_of(start):
    made = []

    async def function_of(source, name="algo:advantage"):
        made.append(AdvantageFunction(name))
        await made[-1].start((await start({"algo.py": source})).site, 4)
        return made[-1]

    yield function_of
    for function in made:
        await function.close()


async def test_the_guides_rloo_leaves_each_reward_out_of_its_own_baseline(function_of):
    (source,) = re.findall(r"```python\n(def rloo.*?)```", GUIDE.read_text(), re.S)
    rloo = await function_of(source, "algo:rloo")
    assert await rloo([1.0, 0.0, 0.5], [1, 1, 1]) == [0.75, -0.75, 0]


async def test_it_may_use_numpy_and_outlives_its_process(function_of, tmp_path):
    source = f"""
        import os, pathlib, numpy
        def advantage(lengths, rewards):
            if rewards[0] == 9 and not (mark := pathlib.Path({str(tmp_path / "died")!r})).exists():
                mark.touch()
                os.kill(os.getpid(), 9)
            return numpy.array(rewards) / lengths
    """
    assert await (await function_of(source))([9.0, 1.0], [3, 2]) == [3, 0.5]
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("(scores): pass", "missing a required argument: 'scores'"),
        ("(rewards): return 1.0", "a finite number for each reward, but gave 1.0"),
        ("(rewards): return [0] * 4", "but gave [0, 0, 0, 0] for the rewards [1.0, 0.0]"),
        ("(rewards): return [float('nan') for _ in rewards]", "but gave [nan,"),
        (
            "(rewards): return [r / max(rewards) for r in rewards]",
            "[0.0, 0.0, 0.0, 0.0]: ZeroDivisionError",
        ),
    ],
)
async def test_one_that_cannot_work_is_refused_at_the_start(function_of, body, problem):
    with pytest.raises(JobError, match=re.escape(problem)) as raised:
        await function_of(f"def advantage{body}")
    assert raised.value.reason == "InvalidAlgorithm"
