"""What a table of completions holds, however large its step or long its run."""

import json

import pytest

from rljob.telemetry.trackers.tables import TABLE_BYTES, is_due, table_line
from tests.view.runs import sample


@pytest.fixture(autouse=True)
def job():
    """None is needed."""


def rows_of(groups):
    line = table_line(groups, 1.0)
    assert len(line) <= TABLE_BYTES
    table = json.loads(line)
    return [dict(zip(table["columns"], row, strict=True)) for row in table["rows"]]


@pytest.mark.parametrize("steps", [1, 12, 500, 501, 100_000])
def test_a_run_has_about_fifty_at_most_with_its_first_and_last_step(steps):
    due = [step for step in range(1, steps + 1) if is_due(step, steps)]
    assert (due[0], due[-1]) == (1, steps) and min(steps // 10, 45) <= len(due) <= 52


def test_a_large_step_gives_groups_from_all_over_it_with_their_best_and_worst():
    long = {
        "prompt": "<" + "\u4e2d" * 50_000 + ">",
        "completion": "\ud800\x1b" * 9000,
        "rewards": {},
    }
    rows = rows_of([[sample(1, r, row=row, **long) for r in range(16)] for row in range(100)])
    assert [row["row"] for row in rows[::8]] == [0, 33, 66, 99] and len(rows) == 32
    assert [row["reward"] for row in rows[:8]] == [15, 13, 11, 9, 7, 5, 3, 0]
    assert rows[0]["prompt"][0] + rows[0]["prompt"][-1] == "<>"
    assert len(rows_of([[sample(rewards={})]] * 100)) == 32


def test_it_has_each_reward_the_columns_of_log_extra_and_messages_as_text():
    picture = {"type": "image", "thumbnail": "data:image/jpeg;base64,AAAA"}
    asked = [{"role": "user", "content": [picture, {"type": "text", "text": "How many?"}]}]
    said = [
        {"role": "assistant", "tool_calls": [{"name": "count"}]},
        {"role": "tool", "content": "4"},
    ]
    more = {"answer": [4], "rewards": {"right": 1.0}, "extra": {"parsed": 4, "answer": "four"}}
    scored, failed = rows_of(
        [[sample(3, None, rewards={}), sample(3, prompt=asked, completion=said, **more)]]
    )
    assert scored == {
        "step": 3,
        "row": 0,
        "prompt": "user: [picture]\nHow many?",
        "completion": 'assistant: {"name": "count"}\ntool: 4',
        "answer": "[4]",
        "reward": 1.0,
        "parsed": 4,
        "extra/answer": "four",
        "rewards/right": 1.0,
    }
    assert failed["reward"] is failed["parsed"] is None
