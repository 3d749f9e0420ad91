"""What a report reads and holds of a run that has too much."""

import json
import re

import pytest

from rljob.api.status import Status
from rljob.store.reader import FolderReader
from rljob.store.samples import KeptSamples
from rljob.view.report import digest, selection
from rljob.view.report.digest import ReportFiles
from rljob.view.report.selection import SampleSelection, evenly
from tests.view.report.folders import WARNING, group, learning, write, write_report
from tests.view.runs import sample


class CountingReader(FolderReader):
    def __init__(self, folder):
        super().__init__(str(folder))
        self.paths = []

    def read(self, name, start=0):
        self.paths.append(name)
        return super().read(name, start)


def chosen(folder, room):
    found = SampleSelection.read(KeptSamples(FolderReader(str(folder))), room, wanted=[])
    assert len(json.dumps(found.groups, separators=(",", ":"))) <= room
    return found


def rows_by_step(found):
    rows = {}
    for one in found.groups:
        rows.setdefault(one["step"], []).append(one["row"])
    return rows


def test_steps_are_chosen_by_their_distance_and_not_by_their_count():
    thinned = [*range(0, 900, 100), *range(900, 1001)]
    assert evenly(thinned, 6, wanted=[320]) == [0, 200, 300, 400, 600, 800, 1000]
    assert evenly([3, 4], 2) == [3, 4]


def test_only_so_many_files_are_read_among_them_those_of_warnings_and_of_the_best(tmp_path):
    files = {}
    for step in range(1, 701):
        files[f"rollouts/step-{step:06}.jsonl"] = group(step, 0, [1])
        files[f"evaluation/step-{step:06}-test.jsonl"] = group(step, 0, [1])
        files[f"evaluation/step-{step:06}.json"] = [[{"name": "test", "step": step}]]
    status = {"warnings": [WARNING], "checkpoint": {"step": 700, "bestStep": 699}}
    folder = CountingReader(write(tmp_path / "run", files | {"status.json": [status]}))
    ReportFiles.read(folder, Status.model_validate(status), runs=1)
    assert len(folder.paths) <= digest.MOST_EVALUATIONS + 2 * selection.MOST_FILES + 11
    assert {f"rollouts/step-{step:06}.jsonl" for step in (1, 10, 699, 700)} < set(folder.paths)

    text = " ".join(write_report([tmp_path / "run"], tmp_path / "report.html").split())
    assert "Training: 102 evenly spaced steps of the 700" in text
    assert "rljob samples RUN --evaluation test --step N --all" in text
    assert re.search(r"(199|200) more evaluations of run", text)


def test_fewer_files_are_read_if_they_are_large(tmp_path, monkeypatch):
    files = {f"rollouts/step-{n:06}.jsonl": group(n, 0, [1], prompt="x" * 9000) for n in range(21)}
    monkeypatch.setattr(selection, "READ_BYTES", 50_000)
    assert list(rows_by_step(chosen(write(tmp_path, files), 1 << 20))) == [0, 5, 10, 15, 20]


def test_whole_groups_are_kept_the_extremes_first_and_then_the_same_rows(tmp_path):
    def samples(step):
        rewards = {step: [0.5, -1], step + 20: [0.5, 2]}
        found = [one for row in range(50) for one in group(step, row, rewards.get(row, [0, 1]))]
        return found + group(step, 50, [0, 1], error="the grader is down")

    names = ("rollouts/step-{:06}.jsonl", "evaluation/step-{:06}-test.jsonl")
    files = {name.format(step): samples(step) for name in names for step in (1, 2, 3)}
    found = chosen(write(tmp_path, files), 30_000)
    assert {len(one["samples"]) for one in found.groups} == {2}
    for held_out in (None, "test"):
        own = SampleSelection([one for one in found.groups if one["evaluation"] == held_out])
        rows = rows_by_step(own)
        assert all({step, step + 20, 50} < set(rows[step]) for step in (1, 2, 3))
        assert len(set(rows[1]) & set(rows[2]) & set(rows[3])) >= len(rows[1]) - 3 > 2
    assert [one.read_samples for one in found.coverage] == [306, 306]
    assert sum(one.samples for one in found.coverage) == 2 * len(found.groups) < 306


@pytest.mark.parametrize(
    "completion",
    [
        "start" + "x" * 500_000 + "end",
        [{"content": text} for text in ("start", *"x" * 9000, "end")],
    ],
    ids=["text", "messages"],
)
def test_a_group_that_is_too_large_loses_the_middle_of_its_texts(tmp_path, completion):
    files = {"rollouts/step-000001.jsonl": group(1, 0, [0, 1], completion=completion)}
    found = chosen(write(tmp_path, files), 20_000)
    assert found.coverage[0].shortened == 2
    assert re.search(r"start.*x.*(\[\.\.\.\]|left out).*x.*end", str(found.groups[0]["samples"][1]))


def test_a_damaged_line_is_left_out_and_named(tmp_path):
    folder = learning(tmp_path / "run")
    (folder / "groups/step-000020.jsonl").write_text(
        f"?\n{json.dumps(sample(20, prompt='kept'))}\n"
    )
    text = write_report([folder], tmp_path / "report.html")
    assert '"kept"' in text and "left out, in groups/step-000020.jsonl" in text
