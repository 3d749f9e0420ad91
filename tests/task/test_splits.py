"""A task with a mix, with rewards for each set, or with no training set."""

import pytest

from rljob.core.errors import JobError
from tests.task.helpers import Says, rewards, spell

FILES = {
    "sums.csv": "prompt,answer\n1+1,2\n2+2,4\n",
    "poems.csv": "topic,word\nsea,wave\nsky,cloud\nsun,ray\n",
    "m.py": "def has(completions, word): return [w in c for c, w in zip(completions, word)]",
}
RIGHT = {"name": "right", "builtin": "exact"}
LOUD = {"name": "loud", "builtin": "regex", "args": {"pattern": "!"}, "weight": 0.5}
HAS = {"name": "has", "function": "m:has"}
SUMS = {"name": "sums", "source": "sums.csv"}
POEMS = {"name": "poems", "source": "poems.csv", "promptColumn": "topic"}


def mix(*parts, **fields):
    return {"source": None, "mix": list(parts), **fields}


async def test_each_set_has_its_own_rows_format_and_rewards(start):
    parts = SUMS | {"rewards": ["right"]}, POEMS | {"rewards": ["has", "loud"], "format": "Raw"}
    task = await start(
        FILES,
        dataset=mix(*parts, systemPrompt="Be brief"),
        rewards=[RIGHT, LOUD, HAS],
        evaluation={"datasets": [POEMS | {"rewards": ["loud"]}]},
    )
    assert (task.rows, task.mix) == (5, {"sums": range(2), "poems": range(2, 5)})
    assert (task.rows_like(1), task.rows_like(2)) == (range(2), range(2, 5))

    group = await task.rollout(1, policy := Says("4", "5!"))
    assert (group.dataset, group.row, rewards(group)) == ("sums", 1, [1, 0])
    assert "Be brief" in spell(policy.requests[0].prompt)
    group = await task.rollout(3, policy := Says("a cloud!", "rain"))
    assert (group.dataset, group.row, rewards(group)) == ("poems", 1, [1.5, 0])
    assert spell(policy.requests[0].prompt) == "sky"
    group = await task.evaluate("poems", 0, Says("a wave!"))
    assert (group.dataset, group.episodes[0].rewards) == (None, {"loud": 1})
    assert task.notes == ["an evaluation set has the training rows; give it a source or a split"]


@pytest.mark.parametrize(
    ("parts", "scorers", "message"),
    [
        ([SUMS, POEMS], [RIGHT], "poems.csv, line 2: no value in the column 'answer'"),
        ([POEMS, SUMS], [HAS], "cannot call m:has.*not for the dataset sums, set that"),
        ([SUMS, SUMS | {"name": "b", "split": "test"}], [RIGHT], "dataset b: sums.csv is one file"),
    ],
)
async def test_a_dataset_that_cannot_work_is_refused(start, parts, scorers, message):
    with pytest.raises(JobError, match=message):
        await start(FILES, dataset=mix(*parts), rewards=scorers)


async def test_an_environments_own_reward_always_applies(start):
    source = """
        class Game:
            def reset(self, **row): pass
            def get_reward(self): return 2
    """
    task = await start(
        FILES | {"game.py": source},
        dataset=mix(POEMS | {"rewards": []}, SUMS),
        environment={"factory": "game:Game"},
        rewards=[RIGHT],
    )
    assert rewards(await task.rollout(0, Says("2", "3"))) == [2, 2]
    assert rewards(await task.rollout(3, Says("2", "3"))) == [3, 2]


async def test_the_fingerprint_follows_each_datasets_name_and_rows_but_not_their_order(start):
    async def fingerprint(*parts, files=FILES):
        return (await start(files, dataset=mix(*parts), rewards=[LOUD])).fingerprint

    first = await fingerprint(SUMS, POEMS)
    assert first == await fingerprint(POEMS, SUMS)
    assert first != await fingerprint(SUMS, POEMS | {"name": "verse"})
    assert first != await fingerprint(SUMS, POEMS, files=FILES | {"poems.csv": "topic\nsea\n"})


async def test_a_job_that_only_evaluates_has_no_training_rows(start):
    fields = {"training": {"steps": 0}, "evaluation": {"datasets": [SUMS]}}
    task = await start(FILES, dataset={"source": None}, **fields)
    assert (task.rows, task.mix, task.notes) == (0, {}, [])
    assert task.fingerprint == "44136fa355b3678a"  # checkpoints hold it
    assert "the evaluation set sums" in await task.digests()
    assert rewards(await task.evaluate("sums", 0, Says("2"))) == [1]
