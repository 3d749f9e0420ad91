import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob.api.errors import JobError
from rljob.core.text import plain
from rljob.view.curves import Curve
from rljob.view.plot import Axis
from rljob.view.run import History, Run, StepLines
from rljob.view.text import conversation, duration, number
from tests.view.runs import lines, made, sample, steps, train


async def test_reads_what_the_coordinator_writes():
    run = await train()
    assert (run.status.phase, run.total_steps) == ("Succeeded", 4)
    assert [line["step"] for line in run.steps] == [1, 2, 3, 4]
    assert [result.step for result in run.evaluations] == [0, 2, 4]
    assert run.spec["training"]["steps"] == 4
    assert max(one.step for one in run.samples) == 4


def test_a_line_that_is_still_being_written_is_left_out():
    run = Run.load("job", {"metrics.jsonl": lines(steps([0.1, 0.2]))[:-9]})
    assert [line["step"] for line in run.steps] == [1]


@pytest.mark.parametrize(
    "path",
    [
        "status.json",
        "spec.json",
        "metrics.jsonl",
        "warmstart.jsonl",
        "samples.jsonl",
        "evaluation/step-000001.json",
    ],
)
@pytest.mark.parametrize("content", [b"{nonsense\n", b"7\n", b"\xff\n"])
def test_a_damaged_file_is_named(path, content):
    with pytest.raises(JobError, match=f"{path} of job is damaged"):
        Run.load("job", {path: content})


def test_the_best_and_the_worst_never_repeat_and_prefer_the_newer():
    rewards = [(1, 1.0), (2, 1.0), (1, 0.0), (2, 0.0), (2, 0.5)]
    samples = [sample(*one, prompt=str(one)) for one in rewards] + [sample(2, None, error="down")]
    run = made(samples=samples * 2)

    def chosen(count):
        return {k: [(s.step, s.reward) for s in v] for k, v in run.extremes(count).items()}

    assert chosen(1) == {"Best": [(2, 1.0)], "Worst": [(2, 0.0)], "Not scored": [(2, None)]}
    assert chosen(9)["Best"] == [(2, 1.0), (1, 1.0), (2, 0.5)]
    assert chosen(9)["Worst"] == [(2, 0.0), (1, 0.0)]
    assert list(made(samples=[sample(prompt=text) for text in "ab"]).extremes(1)) == ["Best"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.floats(-1e30, 1e30, allow_subnormal=False), min_size=1, max_size=5))
def test_an_axis_covers_its_values(values):
    axis = Axis.over(values)
    assert all(-1e-6 <= axis.share(value) <= 1 + 1e-6 for value in [0, *values])


def test_buckets_begin_at_round_steps_whichever_steps_a_curve_has():
    curve = Curve("c", [0, 1, 2, 4, 9], [7.0, 0.0, 1.0, 6.0, 9.0])
    found = [(one.steps, one.mean) for one in curve.buckets(2)]
    assert found == [([0], 7), ([1, 2], 0.5), ([4], 6), ([9], 9)]


def test_columns_follow_a_history_that_grows_and_one_that_was_cut_back():
    history = History()

    def rewards(*parts):
        text = lines({"step": step, "rewards": one} for step, one in enumerate(parts, 1))
        found = Run.load("job", {"metrics.jsonl": text}, history=history).metrics["rewards"]
        return {name: (found[name].steps, found[name].values) for name in found.names()}

    assert rewards({"a": 1}, None) == rewards({"a": 1}, None) == {"a": ([1], [1])}
    assert rewards({"a": 1}, None, {"a": 0, "b": 2}) == {"a": ([1, 3], [1, 0]), "b": ([3], [2])}
    assert rewards({"a": 5}) == {"a": ([1], [5])}


def test_text_is_spelt_for_people():
    assert plain("a\x1b[0m\tü 日本\r\n\u202e\ud800") == "a\\x1b[0m\tü 日本\\r\n\\u202e\\ud800"
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}
    chat = [{"role": "user", "content": "1 + 1?"}, call]
    assert conversation(chat) == 'user: 1 + 1?\nassistant: [{"name": "add"}]'
    result = {"role": "tool", "content": "2", "tool_call_id": "a", "name": "add"}
    answer = {"role": "assistant", "content": "\n\nTwo", "reasoning_content": "\nHm\n"}
    assert conversation([result, answer]) == "tool (add): 2\nassistant: <think>Hm</think> Two"
    values = (None, 0.96875, 999.7, 18400.2, 6.2e-10)
    assert [number(value) for value in values] == ["-", "0.969", "1,000", "18,400", "6.2e-10"]
    times = ["59 s", "1 min 0 s", "2 h 1 min", "3 d 1 h"]
    assert [duration(seconds) for seconds in (59, 59.6, 7290, 262800)] == times


def test_a_growing_history_is_parsed_once_and_one_that_was_cut_back_anew():
    history = StepLines()
    (first,) = history.parse(b'{"step":1}\n{"st')
    assert history.parse(b'{"step":1}\n{"step":2}\n\n')[0] is first
    assert history.parse(b'{"step":1}\n{"step":2}\n\n') == [{"step": 1}, {"step": 2}]
    assert history.parse(b'{"step":1}\n{"step":2,"a":0}\n')[1:] == [{"step": 2, "a": 0}]


def test_a_stray_file_among_the_evaluations_is_ignored():
    assert not Run.load("a", {"evaluation/step-000001 copy.json": b"?"}).evaluations
