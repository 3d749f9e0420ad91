"""The rows of a warm start: their forms, their errors, and what `validate` says of them."""

import asyncio
import json

import numpy as np
import pytest

from rljob.cli.checks.demonstrations import try_demonstrations
from rljob.core.errors import JobError, Reason, SkipRow
from tests.models import tiny_model
from tests.task.helpers import Says, spell
from tests.task.test_pictures import URL, parquet
from tests.task.test_templates import TOOLS, calling, message

HI, FOUR = message("user", "Hi"), message("assistant", "4")
PAIR = {"prompt": "Hi", "completion": "4"}
PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
RAW = {"format": "Raw"}


@pytest.fixture
def warm(start):
    async def warm(content, name="demos.jsonl", own=None, files=None, **fields):
        settings = {"dataset": {"source": name} | (own or {}), "steps": 3, "batchSize": 2}
        return await start({name: content} | (files or {}), warmStart=settings, **fields)

    return warm


async def shown(task, row=0):
    """The row's text, with what is trained in braces."""
    (datum,) = await task.demonstrations.data(row)
    texts = map(spell, np.split(datum.tokens, np.flatnonzero(np.diff(datum.trained)) + 1))
    return "".join(f"{{{text}}}" if at % 2 else text for at, text in enumerate(texts))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", [PAIR]),
        ("a.jsonl", [PAIR | {"completion": 4}]),
        ("a.jsonl", [PAIR | {"completion": "4<|im_end|>"}]),
        ("a.jsonl", [PAIR | {"completion": [FOUR]}]),
        ("a.jsonl", [{"prompt": [HI], "completion": FOUR}]),
        ("a.jsonl", [{"prompt": [HI], "completion": "4", "messages": [HI], "tools": None}]),
        ("a.jsonl", [{"prompt": "Other", "completion": "", "messages": [HI, FOUR, HI]}]),
        ("a.csv", "My rows\n Prompt ;COMPLETION\nHi;4\n"),
        ("a.csv", 'messages\n"{}"\n'.format(json.dumps([HI, FOUR]).replace('"', '""'))),
        ("a.parquet", parquet({"messages": [HI, FOUR | {"name": "me"}], "tools": "[]"})),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
async def test_every_form_of_a_row_gives_the_same_sequence(warm, name, content):
    assert await shown(await warm(content, name)) == PROMPT + "{4<|im_end|>}"


async def test_a_datum_is_supervised_and_the_same_from_any_process(warm):
    task = await warm([{"messages": [HI, FOUR] * 2}], all_processes=True)
    data = await asyncio.gather(*(task.demonstrations.data(0) for _ in range(8)))
    assert len({(one.tokens.tobytes(), one.weights.tobytes()) for (one,) in data}) == 1
    (datum,), length = data[0], len(data[0][0].tokens)
    assert datum.supervised and datum.weights.dtype == np.bool_ and datum.weights.sum() == 4
    assert datum.advantages.tolist() == [1] * length and datum.logprobs.tolist() == [0] * length


async def test_only_the_completion_and_turns_with_weight_are_trained(warm):
    rows = [
        {"prompt": [HI, FOUR, HI], "completion": [FOUR, HI, FOUR]},
        {"messages": [HI, FOUR, HI, FOUR | {"weight": 0}, HI, FOUR]},
        {"prompt": [HI, message("assistant", "It is")], "completion": " 4"},
        {"messages": [HI, FOUR, FOUR]},
    ]
    task, trained, given = await warm(rows), PROMPT + "{4<|im_end|>}", PROMPT + "4<|im_end|>"
    assert await shown(task, 0) == "\n".join([given, trained, trained])
    assert await shown(task, 1) == "\n".join([trained, given, trained])
    assert await shown(task, 2) == PROMPT + "It is{ 4<|im_end|>}"
    assert await shown(task, 3) == trained + "\n<|im_start|>assistant\n{4<|im_end|>}"


async def test_a_raw_completion_ends_with_a_stop_string_or_the_end_of_sequence(warm):
    rows = [PAIR | {"completion": text} for text in (" 4", " 4\n", "4<|im_end|>", 0)]
    task = await warm(rows, dataset=RAW, rollout={"stop": ["\n"]})
    texts = [await shown(task, row) for row in range(4)]
    assert texts == ["Hi{ 4<|im_end|>}", "Hi{ 4\n}", "Hi{4<|im_end|>}", "Hi{0<|im_end|>}"]


async def test_it_inherits_the_system_prompt_and_has_its_own_columns_and_transform(warm):
    code = "def keep(row):\n    return {'a': {'text': row['a'] * 2}} if row['a'] else None"
    task = await warm(
        [{"q": "Ho", "a": ""}, {"q": "Hi", "a": "4"}],
        own={"promptColumn": "q", "completionColumn": "a.text", "transform": "m:keep"},
        files={"m.py": code},
        dataset={"systemPrompt": "Be"},
    )
    assert task.demonstrations.rows == 1
    assert await shown(task) == f"<|im_start|>system\nBe<|im_end|>\n{PROMPT}{{44<|im_end|>}}"


async def test_tools_are_as_they_were_written_however_they_were_saved(warm):
    def tool(**properties):
        function = {"name": "f", "parameters": {"properties": properties}}
        return [{"type": "function", "function": function}]

    chat, optional = [HI, calling({"city": "a"})], tool(day={"type": "string", "default": None})
    saved = [optional, json.dumps(optional), list(map(json.dumps, optional))]
    table = (await warm([{"messages": chat, "tools": one} for one in saved])).demonstrations.table
    assert [row.answer.tools for row in table] == [optional] * 3
    saved = [tool(a={"type": "string"}), tool(b={"type": "string"})]
    padded = parquet(*({"messages": chat, "tools": one} for one in saved))
    table = (await warm(padded, "a.parquet")).demonstrations.table
    assert [row.answer.tools for row in table] == saved


@pytest.mark.parametrize(
    ("row", "own", "problem"),
    [
        ({"text": "a"}, {}, r"~completionColumn\), or in 'messages' \(~messagesColumn.* 'text'"),
        ({"completion": "4"}, {}, r"column 'prompt' \(~promptColumn"),
        (PAIR | {"completion": " "}, {}, r"the completion is empty \(~completionColumn"),
        (PAIR | {"completion": []}, {}, "the completion is empty"),
        (PAIR | {"completion": {"a": 1}}, {}, "a completion is text, or a list of messages"),
        (PAIR | {"completion": [HI]}, {}, "no message of the role 'assistant'.*~completionColumn"),
        ({"messages": [HI, message("gpt", "4")]}, {}, r"~messagesColumn.*'user', 'gpt'"),
        ({"messages": [HI, message("assistant", "")]}, {}, r"message 2 \(~messagesC.* is empty"),
        ({"messages": [{"from": "human", "value": "Hi"}]}, {}, "other form in ~transform"),
        ({"messages": "Hi"}, {}, r"a chat \(~messagesColumn\) is a list of messages"),
        ({"messages": [HI, FOUR]}, RAW, "needs ~format: Chat"),
        (PAIR | {"tools": "weather"}, {}, "~toolsColumn"),
        (PAIR | {"prompt": "<image>", "image": URL}, {}, "the model would not see"),
    ],
)
async def test_a_bad_row_is_refused_with_its_line_and_field(warm, row, own, problem):
    pattern = "demos.jsonl, line 2: .*" + problem.replace("~", r"warmStart\.dataset\.")
    with pytest.raises(JobError, match=pattern) as caught:
        await warm([PAIR, row], own=own)
    assert caught.value.reason == Reason.INVALID_DATASET


@pytest.mark.parametrize("field", ["toolsColumn", "imageColumn"])
async def test_a_column_that_is_named_must_exist(warm, field):
    with pytest.raises(JobError, match=rf"'other' \(warmStart.dataset.{field}\)"):
        await warm([PAIR], own={field: "other"})


async def test_what_the_model_may_not_see_as_meant_is_noted(warm):
    task = await warm([PAIR | {"completion": json.dumps([FOUR]), "tools": TOOLS}], own=RAW)
    messages, tools = task.notes
    assert "completion looks like messages, but is text; parse it in warmStart.dataset" in messages
    assert "line 1: the model does not see the column tools" in tools


async def test_a_row_that_is_too_long_is_skipped_and_never_cut(warm):
    sizes = (42, 43, 50_000, 5_000_000)
    rows = [PAIR | {"completion": "a" * size} for size in sizes] + [PAIR | {"prompt": "a" * 64}]
    task = await warm(rows, model={"maxLength": 64})
    assert len((await task.demonstrations.data(0))[0].tokens) == 64
    for row in range(1, 5):
        with pytest.raises(SkipRow, match=f"demos.jsonl, line {row + 1}: .*maxLength is 64"):
            await task.demonstrations.data(row)
    with pytest.raises(JobError, match=r"warmStart.dataset: no row that was tried works.*line 1"):
        await warm(rows[1:], model={"maxLength": 64})


async def test_the_digest_moves_with_the_rows_and_their_rendering(warm):
    tasks = [
        await warm([PAIR]),
        await warm([PAIR]),
        await warm([PAIR | {"completion": "5"}]),
        await warm([PAIR], own={"systemPrompt": "Be"}),
    ]
    first, same, *others = [(await task.digests())["the demonstrations"] for task in tasks]
    assert first == same and first not in others


async def test_pictures_are_placed_as_in_a_rollout(warm, tmp_path):
    model = {"name": str(tiny_model(tmp_path / "model", "gemma3"))}
    later = message("user", [{"type": "image_url", "image_url": {"url": URL}}])
    rows = [PAIR | {"image": URL}, {"messages": [HI, FOUR, later, FOUR]}]
    files = {"data.jsonl": [{"prompt": "Hi", "image": URL, "answer": "4"}]}
    task = await warm(rows, files=files, model=model)
    (sample,) = (await task.rollout(0, Says("4", "4"))).episodes[0].samples
    (first,), (second,) = [await task.demonstrations.data(row) for row in (0, 1)]
    assert first.tokens.tolist() == sample.tokens.tolist() and first.images == sample.images
    (early,), (late,) = first.images, second.images
    assert late.start > second.trained.argmax() and not second.trained[late.start : late.end].any()
    assert np.array_equal(
        second.tokens[late.start : late.end], first.tokens[early.start : early.end]
    )
    with pytest.raises(JobError, match="has a picture, which the assistant cannot write"):
        await warm([{"messages": [HI, later | {"role": "assistant"}]}], model=model)


async def test_validate_shows_lengths_epochs_and_the_trained_part(warm, capsys):
    data = f"Title\nprompt,completion\nHi,{'a' * 99}\nHi,4\nHi,123\nHi,12345\n"
    task = await warm(data, "a.csv", model={"maxLength": 64})
    await try_demonstrations(task._spec, task)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "warmStart.dataset: 4 rows; prompt, completion",
        "  warning: a.csv, line 1 is above the header: skipped",
        "  tokens, over all rows: median 25, longest that fits 27; model.maxLength is 64",
        "  trained tokens: median 4, most 6",
        "  warning: 1 of these rows will be skipped, such as a.csv, line 3: "
        "the demonstration has at least 121 tokens, and model.maxLength is 64",
        "  3 steps of 2 rows make 1.5 epochs",
        "  a.csv, line 4, with what is trained in [[ ]]:",
        "    | <|im_start|>user",
        "    | Hi<|im_end|>",
        "    | <|im_start|>assistant",
        "    | [[4<|im_end|>]]",
    ]
