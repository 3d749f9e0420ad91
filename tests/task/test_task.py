import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rljob.api.errors import JobError
from rljob.core.errors import SkipRow
from tests.task.helpers import END, Says, is_running, rewards, spell


def workers(module):
    """This process's children that run `module`."""
    pids = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    return [int(pid) for pid in pids if module in Path(f"/proc/{pid}/cmdline").read_text()]


def test_importing_it_is_light():
    heavy = "{'torch', 'transformers', 'datasets', 'pyarrow', 'sympy'} & sys.modules.keys()"
    code = f"import sys, rljob.task.task; print({heavy})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_a_row_becomes_a_scored_group(start):
    task = await start(dataset={"systemPrompt": "Be brief."}, rollout={"stop": ["!"]})
    policy = Says("4", [[*b"5! and"]])
    group = await task.rollout(0, policy)

    (request,) = policy.requests
    prompt = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
    assert spell(request.prompt) == prompt + "<|im_start|>assistant\n"
    assert (request.n, request.max_tokens, request.stop) == (2, 512, ("!",))
    assert (group.row, group.prompt, rewards(group)) == (0, "Hi", [1, 0])
    assert [episode.completion for episode in group.episodes] == ["4", "5!"]
    assert [(e.version, e.truncated) for e in group.episodes] == [(3, False), (3, True)]
    (sample,) = group.episodes[0].samples
    assert sample.tokens.tolist() == [*request.prompt, ord("4"), END]
    assert sample.trained.tolist() == [False] * len(request.prompt) + [True, True]
    assert sample.logprobs[-3:].tolist() == pytest.approx([0, -0.53, -2.59])


async def test_an_over_long_prompt_is_skipped_without_a_request(start):
    data = [{"prompt": "x" * length, "answer": "4"} for length in (16, 15)]
    task = await start({"data.jsonl": data}, model={"maxLength": 16}, dataset={"format": "Raw"})
    policy = Says("4", "4")
    with pytest.raises(SkipRow, match=r"data.jsonl, line 1: the prompt has 16 tokens") as caught:
        await task.rollout(0, policy)
    assert (caught.value.reason, policy.requests) == ("PromptTooLong", [])
    await task.rollout(1, policy)
    assert policy.requests[0].max_tokens == 1


async def test_a_job_whose_every_prompt_is_too_long_is_refused(start):
    with pytest.raises(JobError, match=r"model.maxLength is 16; no other row"):
        await start(model={"maxLength": 16})


async def test_a_begun_assistant_turn_is_continued(start):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is"}]
    task = await start({"data.jsonl": [{"prompt": chat, "answer": "4"}]})
    await task.rollout(0, policy := Says("4", "4"))
    assert spell(policy.requests[0].prompt).endswith("<|im_start|>assistant\nIt is")


async def test_a_transform_adds_columns_and_drops_rows(start):
    code = """
        def reshape(row):
            return {"prompt": row["q"].upper(), "answer": 4} if row["q"] else None
        def fails(row):
            return {"prompt": row["question"]}
    """
    files = {"m.py": code, "data.jsonl": [{"q": ""}, {"q": "hi"}]}
    task = await start(files, dataset={"transform": "m:reshape"})
    group = await task.rollout(0, Says("4", "5"))
    assert (task.rows, group.prompt, rewards(group)) == (1, "HI", [1, 0])
    with pytest.raises(JobError, match=r"line 1: .*KeyError: 'question' \(m.py, line 5\).* has q"):
        await start(files, dataset={"transform": "m:fails"})


async def test_a_held_out_set_inherits_what_it_leaves_out(start):
    held_out = {"name": "t", "source": "t.csv", "promptColumn": "q", "maxPrompts": 2}
    task = await start(
        {"t.csv": "q,answer\na,1\nb,2\nc,3\n"},
        dataset={"format": "Raw"},
        evaluation={"datasets": [held_out]},
    )
    group = await task.evaluate("t", 1, policy := Says("2"))
    (request,) = policy.requests
    assert (task.evaluation_rows("t"), rewards(group)) == (2, [1])
    assert (spell(request.prompt), request.n, request.temperature) == ("b", 1, 0)


async def test_the_training_file_is_never_passed_off_as_its_test_split(start):
    with pytest.raises(JobError, match="one file, with no split test"):
        await start(evaluation={"datasets": [{"name": "t", "split": "test"}]})


async def test_evaluating_on_the_training_rows_is_warned_of(start):
    sets = [{"name": "same", "maxPrompts": 1}, {"name": "other", "source": "t.csv"}]
    task = await start({"t.csv": "prompt,answer\na,1\n"}, evaluation={"datasets": sets})
    assert task.notes == ["an evaluation set has the training rows; give it a source or a split"]
    assert task.held_out["same"].rows.summary.notes


async def test_the_policys_errors_pass_through(start):
    class Refusing:
        async def generate(self, request):
            raise JobError("GenerationRefused", "no")

    with pytest.raises(JobError, match=r"^no$"):
        await (await start()).rollout(0, Refusing())


@pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")
async def test_a_stalled_or_killed_tokenizer_stops_no_other_group(start, tmp_path):
    task = await start(all_processes=True)
    (tokenizer,) = workers("rljob.task.text.tokenizer")
    assert "libtorch" not in Path(f"/proc/{tokenizer}/maps").read_text()

    os.kill(tokenizer, signal.SIGSTOP)
    stalled = asyncio.create_task(task.rollout(0, Says("4", "5")))
    await asyncio.sleep(0)
    assert rewards(await task.rollout(0, Says("5", "4"))) == [0, 1]
    assert not stalled.done()
    os.kill(tokenizer, signal.SIGKILL)
    assert rewards(await stalled) == [1, 0]

    left = workers("rljob.task")
    await task.close()
    assert left and not any(map(is_running, left))
    assert not list((tmp_path / "scratch").iterdir())
