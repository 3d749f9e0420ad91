"""A file's values arrive as the program that saved them reads them back, within the limits."""

import gzip
import hashlib
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from rljob.api import limits
from rljob.core.errors import JobError

MIXED = [
    {"prompt": "a", "reward_model": {"ground_truth": "Lima"}, "notes": [1, "b"]},
    {"prompt": "b", "reward_model": {"ground_truth": ["red", 0.1]}, "notes": [{"c": None}]},
]


def chat(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]


CALLS = [{"prompt": chat(city="Oslo"), "answer": "1"}, {"prompt": chat(n=2), "answer": "2"}]


@pytest.fixture
def code(tmp_path):
    (tmp_path / "code").mkdir()
    return tmp_path / "code"


def save(table, code, name):
    writers = {"a.parquet": table.to_parquet, "a.jsonl": table.to_json, "a": table.save_to_disk}
    writers[name](str(code / name))


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a"])
def test_columns_of_mixed_types_arrive_as_they_were(read, code, name):
    save(datasets.Dataset.from_list(MIXED, on_mixed_types="use_json"), code, name)
    rows = read({}, name)
    assert [row.columns() for row in rows] == MIXED
    assert [row.answer for row in rows] == ["Lima", ["red", 0.1]]


def test_json_that_was_saved_to_stay_text_does(read, code):
    features = {"prompt": datasets.Value("string"), "answer": datasets.Json(decode=False)}
    rows = [{"prompt": "a", "answer": "[1]"}]
    save(datasets.Dataset.from_list(rows, datasets.Features(features)), code, "a.parquet")
    assert read({}, "a.parquet")[0].answer == "[1]"


@pytest.mark.parametrize("name", ["a.parquet", "a"])
def test_a_tool_call_has_only_its_own_arguments(read, code, name):
    save(datasets.Dataset(pyarrow.Table.from_pylist(CALLS)), code, name)
    rows = read({}, name)
    assert ([row.prompt for row in rows], rows.summary.notes) == ([r["prompt"] for r in CALLS], ())


def test_a_null_that_may_be_meant_stays_and_is_warned_of(read, code):
    rows = [*CALLS, {"prompt": chat(city=None), "answer": "3"}]
    save(datasets.Dataset.from_list(rows, on_mixed_types="use_json"), code, "a.parquet")
    for found in read({}, "a.parquet"), read({"a.jsonl": rows}):
        assert found[2].prompt == chat(city=None)
        assert "an argument that is null" in found.summary.notes[0]


def test_nulls_outside_messages_stay(read, code):
    rows = [{"prompt": "a", "answer": {"sum": 1, "parts": None}, "role": "b", "content": "c"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), code / "a.parquet")
    assert read({}, "a.parquet")[0].columns() == rows[0]


def test_the_fingerprint_is_of_what_is_stored_so_that_older_runs_resume(read, code):
    save(datasets.Dataset.from_list(MIXED, on_mixed_types="use_json"), code, "a.parquet")
    stored = pyarrow.parquet.read_table(code / "a.parquet").to_pylist()
    text = "".join(json.dumps(row, sort_keys=True) for row in stored) + "2"
    assert read({}, "a.parquet").summary.fingerprint == hashlib.sha256(text.encode()).hexdigest()


def nested(depth):
    return '{"prompt": "a", "answer": ' + "[" * (depth - 1) + "1" + "]" * (depth - 1) + "}\n"


PAST_A_LIMIT = {
    "deep.jsonl": (lambda: nested(2) + nested(5000), "line 2: .* more than 200 deep"),
    "deeper.jsonl": (lambda: nested(500_000), "line 1: .* more than 200 deep"),
    "just-too-deep.jsonl": (lambda: nested(201), "line 1: .* more than 200 deep"),
    "deep.json": (lambda: f"[\n{nested(100_000)}]", "line 2: .* more than 200 deep"),
    "long.jsonl": (lambda: nested(2) + "1" * 2**21, "line 2: the row is larger than"),
    "long.csv": (lambda: "prompt,answer\n" + "a" * 2**21, "line 2: the row is larger than"),
    "long.json": (lambda: json.dumps([{"prompt": "a" * 2**21}]), "line 1: the row is larger than"),
    "digits.jsonl": (lambda: nested(1).replace("1", "1" * 5000), "line 1: .*4300 digits"),
    "bomb.jsonl.gz": (lambda: gzip.compress(b"\n" * 2**20) * 300, "more than 256 MiB"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_in_a_line(read, monkeypatch, name):
    monkeypatch.setattr(limits, "ROW_BYTES", 2**20)
    make, words = PAST_A_LIMIT[name]
    with pytest.raises(JobError, match=f"^{name}.*{words}"):
        read({name: make()})


def test_a_row_may_be_as_deep_as_the_limit(read):
    assert len(read({"a.jsonl": nested(200)})) == 1


def test_a_parquet_file_that_repeats_a_value_counts_it_each_time(read, code, monkeypatch):
    monkeypatch.setattr(limits, "PARQUET_BYTES", 2**20)
    table = pyarrow.table({"prompt": ["a" * 10_000] * 2000})
    pyarrow.parquet.write_table(table, code / "a.parquet")
    with pytest.raises(JobError, match=r"a.parquet.* more than 2,000 times its size"):
        read({}, "a.parquet", answers="none")
