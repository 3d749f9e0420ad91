"""Damaged data files, and whole ones with odd values."""

import contextlib
import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet

from rljob.api.task import Dataset
from rljob.core.workspace import Workspace
from rljob.task.data.loader import DatasetLoader
from rljob.task.data.rows import Rows
from tests.fuzz.engine import mutate_bytes, mutate_value

CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
CHAT = [{"role": "user", "content": "é"}, {"role": "assistant", "tool_calls": [CALL]}]
TEXT = [{"prompt": 'Say "é",\nthen', "answer": "007"}, {"prompt": "b;\t", "answer": "[1]"}]
NESTED = [{"prompt": CHAT, "answer": "[1]", "reward_model": {"ground_truth": "4"}}] * 2
FEATURES = {"info": {"features": {"answer": {"_type": "Json"}}}}
TOKENS = (b"[", b"]", b"{", b"}", b'{"a":', b'"', b",", b";", b"\t", b"9", b"\\ud800", b"NaN")
ENCODINGS = ("utf-8",) * 6 + ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")


def _text(rng, rows):
    if (kind := rng.choice(("jsonl", "json", "csv", "tsv"))).startswith("json"):
        lines = "".join(json.dumps(row, indent=rng.choice((None, None, 1))) + "\n" for row in rows)
        return kind, rng.choice((lines, json.dumps(rows)))
    writer = csv.writer(text := io.StringIO(), delimiter=rng.choice(",;\t|"))
    writer.writerows([TEXT[0], *(row.values() if isinstance(row, dict) else [row] for row in rows)])
    return kind, text.getvalue()


def _parquet(rng, rows):
    table = pyarrow.Table.from_pylist(NESTED)
    with contextlib.suppress(Exception):  # Arrow cannot hold most mixtures
        table = pyarrow.Table.from_pylist(rows)
    features = rng.choice((FEATURES, mutate_value(rng, FEATURES), {}))
    table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    compression, buffer = rng.choice(("none", "snappy", "zstd")), io.BytesIO()
    try:
        pyarrow.parquet.write_table(table, buffer, compression=compression)
    except pyarrow.ArrowNotImplementedError:  # an empty struct
        return _parquet(rng, NESTED)
    return buffer.getvalue()


def read(rng, folder):
    rows = [mutate_value(rng, r) if rng.random() < 0.3 else r for r in rng.choice((TEXT, NESTED))]
    if rng.random() < 0.3:
        kind, data = "parquet", _parquet(rng, rows)
    else:
        kind, text = _text(rng, rows)
        data = text.encode(rng.choice(ENCODINGS), errors="replace")
    if rng.random() < 0.6:
        data = mutate_bytes(rng, data, TOKENS)
    if kind != "parquet" and rng.random() < 0.15:
        kind, data = f"{kind}.gz", gzip.compress(data)
        data = rng.choice((data, mutate_bytes(rng, data)))
    (folder / f"rows.{kind}").write_bytes(data)
    loader = DatasetLoader(None, Workspace(folder, folder / "packages"), blind=None)
    dataset, answers = Dataset(source=f"rows.{kind}"), rng.choice(("all", "some", "none"))
    for row in Rows(loader.read(dataset, folder / "rows", answers, None)):
        assert row.prompt and row.columns()
