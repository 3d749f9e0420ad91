import enum
import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from rljob.api.errors import JobError
from rljob.core.errors import TransientError
from tests.task.helpers import write

ROWS = [
    {"prompt": "Agent number?", "answer": "007"},
    {"prompt": 'Say "café", then;\nstop', "answer": "NA"},
    {"prompt": "When?", "answer": "2020-01-01"},
]
CSV = 'prompt,answer\nAgent number?,007\n"Say ""café"", then;\nstop",NA\nWhen?,2020-01-01\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def delimited(delimiter):
    return "\0".join(CSV.split(", ")).replace(",", delimiter).replace("\0", ", ")


SAVED = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "windows.csv": CSV.replace("\n", "\r\n").encode(),
    "old-mac.csv": CSV.replace("\n", "\r").encode(),
    "semicolons.csv": delimited(";"),
    "excel-hint.csv": "sep=;\n" + delimited(";"),
    "tabs.tsv": delimited("\t"),
    "blank-rows.csv": "\n" + CSV.replace("007\n", "007\n\n,\n") + ",\n\n",
    "title.csv": "Quiz, second edition\nprompt\n\n" + CSV,
    "padded-title.csv": "Quiz,\n" + CSV,
    "header-case.csv": CSV.replace("prompt,answer", "Prompt, ANSWER "),
    "spaced.csv": delimited(", "),
    "joined.csv": CSV.replace("007\n", "007\nprompt,answer\n"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-no-bom.csv": CSV.encode("utf-16-be"),
    "utf32.csv": CSV.encode("utf-32"),
    "utf32-no-bom.csv": CSV.encode("utf-32-le"),
    "zipped-latin1.csv.gz": gzip.compress(CSV.encode("latin-1")),
    "latin1.csv": CSV.encode("latin-1"),
    "UPPER.CSV": CSV,
    "clean.jsonl": JSONL,
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_rows_of_a_clean_one(read, name):
    rows = read({name: SAVED[name]})
    assert [row.columns() for row in rows] == ROWS
    assert rows.summary.fingerprint == read({"reference.jsonl": ROWS}).summary.fingerprint


GOOD = '{"prompt": "a", "answer": "b"}\n'
BROKEN = {
    "comma.csv": ("prompt,answer\na,1\nb, c,2\n", "line 3: 3 cells, but the header has 2"),
    "short.csv": ("prompt,answer\na,1\nTotal\n", "line 3: 1 cells"),
    "quote.csv": ('prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a double quote is unclosed"),
    "twice.csv": ("prompt,answer,answer\na,1,2\n", "line 1: .* 'answer' twice"),
    "other.csv": ("question,answer\na,1\n", "line 2: .*promptColumn.*'question', 'answer'"),
    "header-only.csv": ("prompt,answer\n", "it has no rows"),
    "no-prompt.csv": ("prompt,answer\n ,1\n", "line 2: the prompt is empty"),
    "cyrillic.csv": ("prompt,answer\nжизнь,1\n".encode("cp1251"), "line 2: this is not UTF-8"),
    "japanese.csv": ("prompt,answer\n東京,1\n".encode("shift_jis"), "line 2: this is not UTF-8"),
    "far.csv": (
        b"prompt,answer\n" + f"{'é' * 500},1\n".encode() * 300 + b"\xe9,2",
        "line 302: this is not",
    ),
    "pointer.csv": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "mixed.csv": ("prompt,answer\né,1\n".encode() + b"\xe9,2\n", "line 3: this is not UTF-8"),
    "mixed-sum.csv": ("prompt,answer\n2 ÷ 1,2\n".encode() + b"\xe9,2\n", "line 3: this is not"),
    "mixed-polish.csv": ("prompt,answer\nłza,1\n".encode() + b"\xe9,2\n", "line 3: this is not"),
    "mixed-mark.csv": (b"\xef\xbb\xbfprompt,answer\n\xe9,2\n", "line 2: this is not UTF-8"),
    "excel.csv": (b"PK\x03\x04....", "spreadsheet"),
    "empty.jsonl": ("", "it has no rows"),
    "cut.jsonl": (GOOD + '\n{"prompt": "a', "line 3: not valid JSON"),
    "cut.json": ("[" + GOOD + ",", "never closed"),
    "text.jsonl": (GOOD + '"a"\n', "line 2: a row must be an object"),
    "no-answer.jsonl": (GOOD + '{"prompt": "a"}\n', "line 2: .*answerColumn"),
    "blank-answer.csv": ("prompt,answer\na,1\nb, \n", "line 3: .*answerColumn"),
    "number.jsonl": ('{"prompt": 5, "answer": 5}', "line 1: a prompt is text, or a list"),
    "roles.jsonl": ('{"prompt": [{"from": "human"}], "answer": 5}', "with role and content"),
    "broken.parquet": (b"PAR1 and no more", "cannot be read"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode())[:-9], "cannot be read"),
    "notes.txt": ("hello", "must end in one of"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_line_and_cause(read, name):
    content, message = BROKEN[name]
    with pytest.raises(JobError, match=f"^{name}.*{message}") as caught:
        read({name: content})
    assert caught.value.reason == "InvalidDataset"


def test_a_missing_file_is_not_taken_for_a_hub_id(read):
    with pytest.raises(JobError, match=r"trian.jsonl: no such file.*has train.jsonl"):
        read({"train.jsonl": GOOD}, "trian.jsonl")


def test_json_values_keep_their_own_types(read):
    answers = [7, "7", 0.5, 10**30, ["a", "b"], False]
    rows = read({"a.jsonl": [{"prompt": "p", "answer": answer} for answer in answers]})
    assert [repr(row.answer) for row in rows] == list(map(repr, answers))


def test_tsv_cells_may_hold_bare_quotes(read):
    rows = read({"a.tsv": 'prompt\tanswer\n"Hi," she said\t5"\n'})
    assert (rows[0].prompt, rows[0].answer) == ('"Hi," she said', '5"')


def test_two_stray_quotes_in_a_tsv_file_do_not_swallow_the_rows_between(read):
    rows = read({"a.tsv": 'prompt\tanswer\n"Hi\t1\nb\t2\nIs it 5"\t3\n'})
    assert [row.prompt for row in rows] == ['"Hi', "b", 'Is it 5"']
    assert rows.summary.notes == ("a.tsv, line 2: double quotes are read as part of the text",)
    (row,) = read({"a.tsv": 'prompt\tanswer\n"if a:\n\tb"\t1\n'})
    assert row.prompt == "if a:\n\tb"


def first_cell(row):
    return {"prompt": row["question"], "answer": "1"}


@pytest.mark.parametrize(
    ("content", "prompts", "notes"),
    [
        ("Math set, v2\nquestion,answer\na,1\nb,2\n", ["a", "b"], 1),
        ("question;gold\n1,5 > 1,2;yes\nq;1\na, b, c;3\n", ["1,5 > 1,2", "q", "a, b, c"], 0),
        ("question,gold\na,1\nprompt,2\nb,answer\n", ["a", "prompt", "b"], 0),
        ("question,answer\nprompt,1\n", ["prompt"], 0),
    ],
)
def test_the_header_is_found_when_a_transform_makes_the_prompt(read, content, prompts, notes):
    rows = read({"a.csv": content}, transform=f"{__name__}:first_cell")
    assert ([row.prompt for row in rows], len(rows.summary.notes)) == (prompts, notes)


def test_an_empty_cell_is_no_answer(read):
    answers = ["", " ", float("nan"), [], 0]
    rows = read({"a.jsonl": [{"prompt": "p", "answer": a} for a in answers]}, answers="some")
    assert [row.answer for row in rows] == [None, None, None, None, 0]
    assert rows[0].columns()["answer"] == ""
    assert rows.summary.notes == ("4 rows have no answer: rewards that need one skip them",)


class Verdict(enum.StrEnum):
    YES = "yes"


def own_type(row):
    return {"answer": {"any of": [Verdict.YES]}}


def test_an_answer_of_the_users_own_type_is_refused_with_its_row(read):
    with pytest.raises(JobError, match=r"a.jsonl, line 1: .* plain data, but one holds a Verdict"):
        read({"a.jsonl": GOOD}, transform=f"{__name__}:own_type")


def test_an_answer_column_that_hides_verls_ground_truth_is_warned_of(read):
    data = [{"prompt": "p", "answer": a, "reward_model": {"ground_truth": "4"}} for a in "456"]
    (note,) = read({"a.jsonl": data}).summary.notes
    assert note.startswith("a.jsonl, line 2: the column answer is used, but reward_model.ground_")
    rows = read({"a.jsonl": data}, answer_column="reward_model.ground_truth")
    assert ([row.answer for row in rows], rows.summary.notes) == (["4"] * 3, ())


def test_messages_saved_as_text_are_warned_of_once(read):
    chat = [{"role": "user", "content": "Hi"}]
    data = [{"prompt": p, "answer": "1"} for p in (chat, "[1]", json.dumps(chat), str(chat))]
    (note,) = read({"a.jsonl": data}).summary.notes
    assert note.startswith("a.jsonl, line 3: the prompt looks like messages, but is text")


def test_a_cell_keeps_its_own_spaces(read):
    assert read({"a.csv": "prompt,answer\n a , 2\n"})[0].columns() == {
        "prompt": " a ",
        "answer": " 2",
    }


def test_guesses_are_reported(read):
    notes = read({"a.csv": ("Title\n" + CSV).encode("latin-1")}).summary.notes
    assert notes == (
        "a.csv, line 4 is not UTF-8: read as Latin-1 (Windows-1252)",
        "a.csv, line 1 is above the header: skipped",
    )


@pytest.mark.parametrize(
    "text", ["cafÃ©", "╔═╗", "\x7f", "é\0", "\x1b[31mred", "<meta charset=cp1252>", "+ADw-", "ÿþ"]
)
def test_valid_utf8_is_read_as_utf8_however_odd_it_looks(read, text):
    rows = read({"a.csv": f"prompt,answer\n{text},1\n".encode()})
    assert (rows[0].prompt, rows.summary.notes) == (text, ())


@pytest.mark.parametrize("text", ["é", "½ ÷ 2 ± 1", "Hyvää päivää", "“6 €”"])
@pytest.mark.parametrize(("encoding", "notes"), [("utf-8", 0), ("cp1252", 1), ("utf-16-le", 0)])
@pytest.mark.parametrize("above", [0, 300])
def test_an_accent_is_read_however_far_down_it_lies(read, text, encoding, notes, above):
    content = "answer,prompt\n" + f"1,{'x' * 1000}\n" * above + f"2,{text}"
    rows = read({"a.csv": content.encode(encoding)})
    assert (rows[above].prompt, len(rows.summary.notes)) == (text, notes)


@pytest.mark.parametrize("text", ["é «IRMÃ»", "é <meta charset=utf-8>", "é \x1b[31mred\x1b[0m" * 9])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_text_that_misleads_a_detector_is_read_all_the_same(read, text, encoding):
    assert read({"a.csv": f"prompt,answer\n{text},1\n".encode(encoding)})[0].prompt == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
def test_a_character_may_straddle_the_end_of_what_the_detector_sees(read, encoding):
    for text in ("😀" * 2000, "a" + "😀" * 2000):
        content = f"prompt,answer\n{'a' * 1000},1\n{text},1\n"
        assert read({"a.csv": content.encode(encoding)})[1].prompt == text


def test_dots_reach_into_columns_and_every_row_has_every_column(read):
    data = [{"q": {"text": "a"}, "gold": ["x", "y"]}, {"q": {"text": "b"}, "gold": [0, 1], "n": 1}]
    rows = read({"a.jsonl": data}, prompt_column="q.text", answer_column="gold.1")
    assert [(row.prompt, row.answer) for row in rows] == [("a", "y"), ("b", 1)]
    assert rows[0].columns()["n"] is None


def test_the_fingerprint_follows_content_and_order(read):
    variants = [ROWS, ROWS[::-1], ROWS[:2], [*ROWS[:2], ROWS[2] | {"answer": "x"}]]
    assert len({read({"a.jsonl": rows}).summary.fingerprint for rows in variants}) == 4


def test_a_folder_gives_the_files_of_the_split(read):
    names = ["d/train-1.jsonl", "d/train-0.jsonl", "d/test/0.jsonl", "d/.train.jsonl"]
    files = {name: [{"prompt": name, "answer": "1"}] for name in names}
    assert [row.prompt for row in read(files, "d")] == ["d/train-0.jsonl", "d/train-1.jsonl"]
    assert [row.prompt for row in read(files, "d", split="test")] == ["d/test/0.jsonl"]
    with pytest.raises(JobError, match="no file is named for the split dev"):
        read(files, "d", split="dev")


def test_the_last_split_in_a_path_is_the_files_own(read):
    names = [f"d/train_test_split/{name}.jsonl" for name in ("train", "test")]
    files = {name: [{"prompt": name, "answer": "1"}] for name in names}
    for split, name in zip(("train", "test"), names, strict=True):
        assert [row.prompt for row in read(files, "d", split=split)] == [name]


def test_files_of_a_split_that_are_not_shards_are_warned_of(read):
    assert read({"d/train-0.jsonl": GOOD, "d/train-1.jsonl": GOOD}, "d").summary.notes == ()
    notes = read({"d/train.csv": CSV}, "d").summary.notes
    assert notes == ("d: all of these unlike files are read: train-0.jsonl, train.csv",)


def test_a_folder_saved_by_datasets(read, tmp_path):
    import datasets

    splits = {"test": datasets.Dataset.from_list(ROWS)}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "code" / "saved")
    assert [row.columns() for row in read({}, "saved", split="test")] == ROWS


def test_a_hub_id_goes_to_datasets_with_its_config_split_and_revision(read, monkeypatch):
    import datasets

    def load_dataset(path, name, *, split, revision, cache_dir):
        if (path, name, split, revision) != ("org/quiz", "main", "test[:3]", "v1"):
            raise datasets.exceptions.DatasetNotFoundError("it is not there")
        return datasets.Dataset.from_list(ROWS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    rows = read({}, "org/quiz", config="main", split="test[:3]", revision="v1")
    assert [row.columns() for row in rows] == ROWS
    assert rows[2].where == "org/quiz, row 2"
    with pytest.raises(JobError, match=r"org/quizz: cannot load it.*it is not there"):
        read({}, "org/quizz")


def test_a_hub_that_is_down_is_told_from_a_wrong_name(read, monkeypatch):
    import datasets

    def load_dataset(*args, **kwargs):
        try:
            raise TimeoutError
        except TimeoutError:
            raise FileNotFoundError("Couldn't find it") from None  # as `datasets` hides the cause

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with pytest.raises(TransientError) as caught:
        read({}, "org/quiz")
    assert caught.value.reason == "SourceUnavailable"


@pytest.mark.parametrize("name", ["big.jsonl", "big.json", "big.csv", "big.parquet"])
def test_rows_are_not_held_as_python_objects(read, tmp_path, name):
    count = 12_000 if name == "big.parquet" else 8000  # Parquet is read 1024 rows at a time
    data = [{"prompt": f"row {i} " + "x" * 200, "answer": "1"} for i in range(count)]
    as_csv = "prompt,answer\n" + "".join(f"{row['prompt']},1\n" for row in data)
    write(tmp_path / "code", {name: as_csv if name == "big.csv" else data})
    if name == "big.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(data), tmp_path / "code" / name)
    read({"small.jsonl": GOOD})  # so that no import is counted
    tracemalloc.start()
    try:
        rows = read({}, name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(rows), rows[count - 1].prompt) == (count, data[-1]["prompt"])
    assert peak < count * 100  # as objects, a row takes 500 bytes
