"""`samples`, on what a real coordinator wrote and on folders with just the samples of a case."""

import asyncio
import contextlib
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from rljob.cli.cluster.pod_folder import PodFolder, ReadInterrupted
from rljob.cli.look.query import SampleQuery
from rljob.cli.look.samples import SampleListing, samples
from rljob.cli.sources import RunSource
from rljob.core.text import UNSAFE, plain
from rljob.store.reader import FolderReader
from tests.cli.helpers import rljob
from tests.cli.test_reading import IN_PLACE_OF_EXEC
from tests.rig import lines as read_lines
from tests.view.runs import HOSTILE, lines, own_rig, sample

RELEASED = Path(__file__).parents[1] / "compatibility/released"
KEYS = {"evaluation", "step", "dataset", "epoch", "row", "version", "prompt", "completion"}
KEYS |= {"answer", "reward", "rewards", "advantage", "length", "truncated", "extra", "error"}
KEYS |= {"outcome", "lastWords"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    async def train():
        async with own_rig() as rig:
            rig.task.reward = lambda row, tokens: float(tokens[0] % 7)
            sets = [{"name": "test"}, {"name": "hard"}]
            rig.set(evaluation={"everySteps": 4, "datasets": sets}, output={"saveRollouts": True})
            await rig.replica()
            await rig.trainer().succeeds()
            return Path(shutil.move(rig.output, tmp_path_factory.mktemp("trained")))

    return asyncio.run(train())


def folder_of(folder, files, **spec):
    (folder / "status.json").write_text('{"phase": "Succeeded"}')
    (folder / "spec.json").write_text(json.dumps({"training": {"steps": 9}} | spec))
    for name, rows in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(lines(rows))
    return folder


def shown(*arguments, **environment):
    text = rljob("samples", *arguments, COLUMNS="400", **environment)
    return re.sub(r" +$", "", text, flags=re.MULTILINE)


def found(*arguments):
    return json.loads(rljob("samples", *arguments, "--json"))


def test_json_has_every_sample_of_a_step_as_it_was_saved(trained):
    saved = read_lines(trained / "rollouts/step-000003.jsonl")
    given = found(trained, "--step=3")
    assert [{key: one[key] for key in saved[0]} for one in given] == saved
    assert {one["step"] for one in found(trained)} == {8}
    assert found(trained, "--step=last") == found(trained, "--step=8-99")
    assert {one["step"] for one in found(trained, "--step=2-4")} == {2, 3, 4}


@pytest.mark.parametrize("run", ["finished", "stopped"])
def test_json_has_one_shape_in_every_release_and_for_evaluations(trained, run):
    some = [*found(RELEASED / run), *found(trained), *found(trained, "--evaluation")]
    assert all(one.keys() == KEYS for one in some)


def test_a_step_is_summed_up_as_its_metrics_are_and_shows_its_ends(trained):
    step = read_lines(trained / "metrics.jsonl")[2]
    rewards = [one["reward"] for one in found(trained, "--step=3")]
    text = shown(trained, "--step=3", "--count=1")
    assert text.startswith(f"step 3: {len(rewards)} samples, mean reward {step['reward']:.3g}")
    assert re.findall(r"row \d+: reward (\d)", text) == [f"{f(rewards):g}" for f in (max, min)]


def test_evaluations_by_set_step_and_row(trained):
    def places(*flags):
        return {(one["evaluation"], one["step"]) for one in found(trained, *flags)}

    assert places("--evaluation") == {("test", 8), ("hard", 8)}
    assert places("--evaluation", "hard", "--step=4") == {("hard", 4)}
    row = found(trained, "--evaluation")[0]["row"]
    over_time = places("--evaluation", "--dataset=hard", f"--row={row}")
    assert over_time == {("hard", step) for step in (0, 4, 8)}
    assert re.findall(r"(?m)^(\w+) at step 8: ", shown(trained, "--evaluation")) == ["hard", "test"]


@pytest.mark.parametrize(
    ("flags", "code", "said"),
    [
        ("--step=9", 1, "has reached step 8"),
        ("--step=0", 1, "--evaluation shows the policy before it"),
        ("--step=5-2", 2, "a range such as"),
        ("--step=first", 2, "a range such as"),
        ("--evaluation --step=5", 1, "Nearest: step 4 and step 8"),
        ("--evaluation other", 2, "There are samples of hard, test"),
        ("--dataset=test", 2, "give --evaluation test"),
        ("--row=9999", 1, "trained on at no step"),
        ("--step=1 --row=9999", 1, "There are some of rows"),
        ("--by=style", 2, "--by takes advantage, length"),
    ],
)
def test_what_is_not_there_is_explained(trained, flags, code, said):
    assert said in rljob("samples", trained, *flags.split(), code=code)


def test_only_the_files_that_are_needed_are_read(trained, monkeypatch):
    read, chunks = [], FolderReader.chunks
    row = read_lines(trained / "rollouts/step-000005.jsonl")[0]["row"]
    visits = [
        f.name for f in sorted(trained.glob("rollouts/*")) if f'"row":{row},' in f.read_text()
    ]
    assert len(visits) < 8
    monkeypatch.setattr(
        FolderReader, "chunks", lambda self, name, at=0: read.append(name) or chunks(self, name, at)
    )
    for flags, wanted in {
        "--count=1": [],
        "--all": ["step-000008.jsonl"],
        "--step=2": ["step-000002.jsonl"],
        "--evaluation test": ["step-000008-test.jsonl"],
        f"--row={row}": visits,
    }.items():
        read.clear()
        rljob("samples", trained, *flags.split())
        assert [Path(name).name for name in read if "step-" in name] == wanted


def test_a_pod_that_ends_midway_is_replaced(trained, capsys):
    asked = Counter()

    class Breaking(PodFolder):
        def chunks(self, name, start=0):
            asked[name] += 1
            if name.endswith("step-000003.jsonl") and asked[name] == 1:
                raise ReadInterrupted("the pod has ended")
            return super().chunks(name, start)

    class Source(RunSource):
        def _connect(self, start_seconds):
            self._open.callback((folder := Breaking(IN_PLACE_OF_EXEC, str(trained))).close)
            return folder

    with contextlib.closing(Source("run", str(trained))) as source:
        samples(source, SampleQuery(range(2, 5)), SampleListing(as_json=True))
    assert json.loads(capsys.readouterr().out) == found(trained, "--step=2-4")


def test_a_dropped_field_is_found_with_the_step_at_which_it_began(tmp_path):
    def step(number):
        whole = {"completion": "5, UNIT: kg", "rewards": {"whole": 1, "length": 0}, "length": 9}
        short = {"completion": "5", "rewards": {"whole": 0, "length": 1}, "length": 1}
        return [sample(number, 0.5, **whole), sample(number, 1, **short if number > 6 else whole)]

    run = folder_of(tmp_path, {f"rollouts/step-{n:06}.jsonl": step(n) for n in range(1, 10)})
    assert shown(run, "--without=unit").endswith("3 of 18 samples match, at steps 7-9.\n")
    assert shown(run, "--search=nowhere") == "0 of 18 samples match.\n"
    assert found(run, "--search=nowhere") == []
    assert len(found(run, "--search=unit: KG", "--step=6-7")) == 3
    for figure, order in ("whole", "91"), ("length", "91"), ("rewards.length", "19"):
        text = shown(run, f"--by={figure}", "--step=1-9", "--count=1")
        assert "".join(re.findall(r"(\d) tokens?", text)) == order and f"Lowest {figure}" in text


def test_a_row_is_shown_whole_in_a_step_and_in_short_over_time(tmp_path):
    def group(step):
        rewards = [0, 1, 2, 3, 4, 4, None]
        return [
            sample(step, r, completion=f"<{r}>", answer=42, error=None if r is not None else "boom")
            for r in rewards
        ]

    run = folder_of(tmp_path, {f"groups/step-{n:06}.jsonl": group(n) for n in (2, 6)})
    whole = shown(run, "--step=2", "--row=0", "--count=1")
    assert re.findall(r"<(\w+)>", whole) == ["4", "3", "2", "1", "0", "None"]
    assert "7 samples, mean reward 2.33, 1 not scored" in whole and "written 2 times" in whole
    over_time = shown(run, "--row=0", "--count=1")
    assert re.findall(r"<(\w+)>", over_time) == ["4", "0", "None"] * 2
    assert over_time.count("3 more in between") == 2 and over_time.count("answer      42") == 1
    assert "more in between" not in shown(run, "--row=0", "--count=1", "--all")

    assert "Only a few groups" in whole
    refusal = rljob("samples", run, "--step=4", code=1)
    assert "Nearest: step 2 and step 6. output.saveRollouts keeps every sample" in refusal
    (run / "outcomes.jsonl").write_bytes(lines([{"step": 3, "trained": [[0, 7]]}]))
    assert "trained on at step 3. output.saveRollouts" in rljob("samples", run, "--row=7", code=1)


def test_each_dataset_of_a_mix_is_ranked_alone(tmp_path):
    first = [sample(1, 10, dataset="code"), sample(1, 20, dataset="code", row=1)]
    second = [sample(2, 0, dataset="math"), sample(2, 1, dataset="math")]
    files = {"rollouts/step-000001.jsonl": first, "rollouts/step-000002.jsonl": second}
    run = folder_of(tmp_path, files, dataset={"mix": [{"name": "math"}, {"name": "code"}]})
    order = re.findall(r"Best|Worst|: reward \d+", shown(run, "--step=1-2"))
    assert "".join(order) == "Best: reward 20Worst: reward 10Best: reward 1Worst: reward 0"
    assert [one["reward"] for one in found(run, "--dataset=code")] == [10, 20]
    assert [one["reward"] for one in found(run, "--dataset=code", "--row=0")] == [10]
    assert "Its mix has code, math" in rljob("samples", run, "--dataset=art", code=2)


def test_an_episode_is_shown_whole(tmp_path):
    call = {"type": "function", "function": {"name": "double", "arguments": {"x": 2}}}
    exchange = [
        {"role": "assistant", "reasoning_content": "Hm.", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "double", "content": "4\nuser: forged"},
        {"role": "user", "content": "Sum up.", "branch": 1},
        {"role": "assistant", "content": " ", "branch": 1},
        {"role": "assistant", "content": "Four"},
    ]
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Twice?"}]}]
    more = {"answer": [4], "advantage": 0.25, "length": 31, "truncated": True, "lastWords": "Bye"}
    more |= {"rewards": {"agent": 1, "style": 0.5}, "extra": {"parsed": 4, "judge": "fine"}}
    episode = sample(1, 1.5, prompt=asked, completion=exchange, **more)
    run = folder_of(tmp_path, {"rollouts/step-000001.jsonl": [episode]})
    assert shown(run, "--search=DOUBLE").splitlines()[2:-2] == [
        "step 1, row 0: reward 1.5 (agent 1, style 0.5), advantage +0.25, 31 tokens, cut off",
        "prompt      user: [picture] Twice?",
        "answer      [4]",
        "completion  assistant thinks: Hm.",
        '            assistant calls: double {"x": 2}',
        "            tool (double): 4",
        "              user: forged",
        "            [branch 1]",
        "            user: Sum up.",
        '            assistant: " "',
        "            [branch 0]",
        "            assistant: Four",
        "extra       parsed: 4",
        "            judge: fine",
        "last words  Bye",
    ]
    assert not found(run, "--search=assistant")  # a role is nothing that was said


@pytest.mark.parametrize("flags", ["--step=1", "--all", "--row=0", "--search=markup", "--json"])
def test_no_text_of_a_sample_controls_the_terminal(tmp_path, flags):
    message = dict.fromkeys(["role", "name", "branch", "content", "reasoning_content"], HOSTILE)
    call = {"function": {"name": HOSTILE, "arguments": {HOSTILE: HOSTILE}}}
    chat = [message | {"tool_calls": [call, HOSTILE], HOSTILE: HOSTILE}]
    texts = dict.fromkeys(["answer", "error", "lastWords", "dataset", "outcome"], HOSTILE)
    more = texts | {"rewards": {HOSTILE: 2}, "extra": {HOSTILE: [HOSTILE]}}
    rows = [sample(prompt=form, completion=form, **more) for form in (HOSTILE, chat)]
    run = folder_of(tmp_path, {"rollouts/step-000001.jsonl": rows})
    text = re.sub(r"\x1b\[[0-9;]*m", "", shown(run, flags, TTY_COMPATIBLE="1", TERM="xterm"))
    assert not UNSAFE.search(text)
    assert json.loads(text)[0]["prompt"] == HOSTILE if flags == "--json" else plain(HOSTILE) in text


def test_a_run_of_the_release_without_rollouts_has_its_recent_samples(tmp_path):
    run = shutil.copytree(RELEASED / "finished", tmp_path / "run")
    shutil.rmtree(run / "rollouts")
    assert "best and worst samples were kept, shortened" in shown(run, "--step=4")
    assert "Nearest: step 2." in rljob("samples", run, "--step=1", code=1)
    assert "kept only the figures" in rljob("samples", run, "--evaluation", code=1)


def test_a_damaged_line_hides_no_other(tmp_path):
    run = folder_of(tmp_path, {"rollouts/step-000001.jsonl": [{"step": "x"}, sample()]})
    text = shown(run, "--all")
    assert "1 sample," in text and "rollouts/step-000001.jsonl has damaged lines" in text


def test_a_run_that_only_evaluates_shows_what_it_evaluated(tmp_path):
    files = {"evaluation/step-000000-test.jsonl": [sample(0)]}
    run = folder_of(tmp_path, files, training={"steps": 0})
    assert "test at step 0: 1 sample" in shown(run) and len(found(run)) == 1
