"""A demonstration is the sequence that a rollout would make, under the templates that trl ships."""

import json
import re
from itertools import groupby
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rljob.core.errors import SkipRow
from rljob.task.text import tokenizer as text
from tests.models import CHAT_TEMPLATE, byte_tokenizer
from tests.task.helpers import Says
from tests.task.test_templates import ASKED, TEMPLATES, TOOLS, answer, calling, message, words

SOURCES = {path.stem: path for path in TEMPLATES}
FAMILIES = [name for name in SOURCES if not re.search(r"_training$|_v\d+$", name)] + ["gemma4_v10"]
STOPS = [
    *("<|END_OF_TURN_TOKEN|>", "<\uff5cend▁of▁sentence\uff5c>", "<turn|>", "<|tool_response>"),
    *("<end_of_turn>", "<|observation|>", "<|return|>", "<|call|>", "<end_of_utterance>"),
    *("<|content_model_end_sampling|>", "</assistant>", "<|eot_id|>", "<|eot|>"),
]
"""The families' own tokens that stop the sampling."""
OWN_STOPS = {"glm": "<|user|>", "phi": "<|end|>"}
"""Those that mean something else to other families."""
SAID = message("assistant", "WORD2")
THOUGHT = SAID | {"reasoning_content": "WORD3"}
CALL = calling({"city": "WORD2"})
AGAIN = message("user", "WORD4")
TOOL_CHAT = [ASKED, CALL, answer("WORD3"), message("assistant", "WORD4")]
LONG_CHAT = [*TOOL_CHAT, message("user", "WORD5"), message("assistant", "WORD6")]
QWEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "WORD2"}}\n</tool_call>'


@pytest.fixture
def under(start, tmp_path):
    """Starts a task whose demonstrations are these chats, under a template or its name."""

    async def under(template, *chats, made=None, args=None, files=None, tools=TOOLS, **fields):
        made, folder = made or byte_tokenizer(), tmp_path / "model"
        stops = STOPS + [token for name, token in OWN_STOPS.items() if template.startswith(name)]
        made.add_tokens(stops, special_tokens=True)
        made.chat_template = SOURCES[template].read_text() if template in SOURCES else template
        made.bos_token = "<|endoftext|>"
        made.save_pretrained(folder)
        (folder / "config.json").write_text('{"model_type": "qwen3"}')
        settings = {"eos_token_id": made.convert_tokens_to_ids(stops)}
        (folder / "generation_config.json").write_text(json.dumps(settings))
        task = await start(
            {"demos.jsonl": [{"messages": chat, "tools": tools} for chat in chats]} | (files or {}),
            model={"name": str(folder), "maxLength": 20_000, "chatTemplateArgs": args or {}},
            warmStart={"dataset": {"source": "demos.jsonl"}, "steps": 1},
            **fields,
        )

        async def stretches(row=0):
            """By turns, context and trained tokens."""
            (datum,) = await task.demonstrations.data(row)
            pairs = groupby(zip(datum.tokens.tolist(), datum.trained, strict=True), lambda p: p[1])
            return [[token for token, _ in group] for _, group in pairs]

        async def texts(row=0):
            return list(map(made.decode, await stretches(row)))

        stops.append(made.eos_token)
        return SimpleNamespace(task=task, made=made, stops=stops, stretches=stretches, texts=texts)

    return under


@pytest.mark.parametrize("family", FAMILIES)
async def test_each_turn_is_trained_once_and_ends_where_sampling_would(under, family):
    job = await under(family, LONG_CHAT)
    texts = await job.texts()
    assert [re.findall(r"WORD\d", text) for text in texts] == [[f"WORD{n}"] for n in range(1, 7)]
    assert "RLJob" not in "".join(texts)
    for context, turn in zip(texts[::2], texts[1::2], strict=True):
        (stop,) = [token for token in job.stops if token in turn]
        assert turn.partition(stop)[1:] == (stop, "")
        opened = context.rstrip().endswith("<think>")
        assert opened + turn.count("<think>") == turn.count("</think>")


@pytest.mark.parametrize(
    ("family", "args"),
    [
        ("qwen3", {}),
        ("qwen3", {"enable_thinking": False}),
        ("qwen3_5_think", {}),
        ("glm4moe", {}),
        ("gptoss", {}),
        ("gemma4_v10", {}),
        ("llama3_1", {}),
    ],
)
async def test_a_policy_that_samples_the_turns_gets_the_same_sequence(under, family, args):
    replay = f"""
    from rljob.task.environment import Environment, Step

    class Replay(Environment):
        tools = {TOOLS!r}

        def __init__(self):
            self.replies = {[LONG_CHAT[2:3], LONG_CHAT[4:5]]!r}

        def step(self, text):
            return Step(self.replies.pop(0)) if self.replies else Step([], done=True)
    """
    job = await under(
        family,
        LONG_CHAT,
        args=args,
        files={"replay.py": replay, "data.jsonl": [{"prompt": "WORD1"}]},
        dataset={"systemPrompt": "WORD0"},
        environment={"factory": "replay:Replay"},
    )
    turns = (await job.stretches())[1::2]
    group = await job.task.rollout(0, Says(turns, turns))
    (sample,), (datum,) = group.episodes[0].samples, await job.task.demonstrations.data(0)
    assert "WORD0" in words(job.made.decode(datum.tokens))
    assert datum.tokens.tolist() == sample.tokens.tolist()
    assert datum.trained.tolist() == sample.trained.tolist()


@pytest.mark.parametrize(
    ("family", "chat"),
    [
        ("qwen2_5", LONG_CHAT),
        ("qwen3_instruct_2507", LONG_CHAT),
        ("llama3_1", LONG_CHAT),
        ("mistral_medium_3_5", LONG_CHAT),
        ("qwen3", [ASKED, THOUGHT]),
        *((name, [ASKED, SAID, AGAIN, SAID]) for name in ("llama3", "gemma3", "smollm2", "phi4")),
    ],
)
async def test_transformers_agrees_where_a_template_keeps_its_history(under, family, chat):
    job = await under(family, chat)
    (datum,) = await job.task.demonstrations.data(0)
    theirs = job.made.apply_chat_template(
        chat,
        tools=TOOLS,
        chat_template=SOURCES[f"{family}_training"].read_text(),
        return_assistant_tokens_mask=True,
    )
    tokens, mask = theirs["input_ids"], theirs["assistant_masks"]
    # trl also trains the line break after a turn's end, which no policy samples.
    ends = job.made.convert_tokens_to_ids(job.stops)
    mask = [bool(one) and tokens[at - 1] not in ends for at, one in enumerate(mask)]
    length = len(datum.tokens)
    assert datum.tokens.tolist() == tokens[:length]
    assert datum.trained.tolist() == mask[:length] and not any(mask[length:])


INLINE = message("assistant", "<think>WORD3</think>WORD2")
IN_PARTS = [{"type": "thinking", "thinking": "WORD3"}, {"type": "text", "text": "WORD2"}]
QWEN_THOUGHT = "<think>\nWORD3\n</think>\n\nWORD2<|im_end|>"
OFF = {"enable_thinking": False}


@pytest.mark.parametrize(
    ("family", "args", "turn", "prompt_ends", "trained"),
    [
        ("qwen3", {}, THOUGHT, "assistant\n", QWEN_THOUGHT),
        ("qwen3", {}, INLINE, "assistant\n", QWEN_THOUGHT),
        ("qwen3", {}, SAID | {"thinking": "WORD3"}, "assistant\n", QWEN_THOUGHT),
        ("qwen3", {}, message("assistant", IN_PARTS), "assistant\n", QWEN_THOUGHT),
        ("qwen3", OFF, SAID, "<think>\n\n</think>\n\n", "WORD2<|im_end|>"),
        ("qwen3", OFF, calling('{"city": "WORD2"}'), "</think>\n\n", f"{QWEN_CALL}<|im_end|>"),
        ("smollm2", {}, CALL, "assistant\n", f"{QWEN_CALL}<|im_end|>"),
        ("qwen2_5", {}, INLINE, "assistant\n", "<think>WORD3</think>WORD2<|im_end|>"),
        ("qwen3_5_think", {}, THOUGHT, "<think>\n", "WORD3\n</think>\n\nWORD2<|im_end|>"),
        ("deepseek_r1_distill", {}, INLINE, "<think>\n", f"WORD3\n</think>\n\nWORD2{STOPS[1]}"),
        ("deepseek_r1_distill_v2", {}, INLINE, "\uff5c>", INLINE["content"] + STOPS[1]),
        ("deepseekv4_1_flash", {}, INLINE, "<think>", f"WORD3</think>WORD2{STOPS[1]}"),
        ("glm4_7", {}, SAID, "<think>", "</think>WORD2<|user|>"),
        ("gemma4_v10", {}, SAID, "thought\n<channel|>", "WORD2<turn|>"),
        ("gemma4_v10", {}, INLINE, "<channel|>", "<think>WORD3</think>WORD2<turn|>"),
        ("phi3", {}, SAID, "<|assistant|>\n", "WORD2<|end|>"),
        ("llama3_1_v2", {}, SAID, "<|end_header_id|>\n\n", "WORD2<|eot_id|>"),
    ],
)
async def test_a_turn_is_what_follows_the_generation_prompt(
    under, family, args, turn, prompt_ends, trained
):
    texts = await (await under(family, [ASKED, turn, AGAIN, turn], args=args)).texts()
    assert texts[0].endswith(prompt_ends) and texts[2].endswith(prompt_ends)
    assert texts[1::2] == [trained] * 2


@pytest.mark.parametrize(
    ("template", "turn", "problem"),
    [
        ("qwen2_5", THOUGHT, "leaves out its reasoning"),
        ("qwen3_5_nothink", THOUGHT, "turns thinking off; turn it on in model.chatTemplateArgs"),
        ("qwen3", message("assistant", "a</think>lost</think>b"), "leaves out part of its text"),
        ("llama3_1", calling({"city": "a"}, {"city": "b"}), "so many in one turn"),
        ("gptoss", calling({"city": "a"}, {"city": "b"}), "so many in one turn"),
        ("llama3_1", calling({"city": "a"}, content="b"), "no place for text beside a tool call"),
        ("qwen3", message("assistant", "<think>\ncut off"), "reasoning, but no answer"),
        ("qwen3", message("assistant", IN_PARTS[:1]), "reasoning, but no answer"),
        ("qwen2_5", calling("{city"), "write a JSON object"),
        ("qwen2_5", message("assistant", "a<|im_end|>!"), "would end it too early"),
        (CHAT_TEMPLATE.replace("content", "content[:25]"), SAID | {"content": "ab " * 9}, "part"),
    ],
    ids=lambda value: str(value)[:16],
)
async def test_a_turn_that_would_be_mangled_is_skipped_by_name(under, template, turn, problem):
    job = await under(template, [ASKED, SAID], [ASKED, SAID, AGAIN, turn])
    with pytest.raises(SkipRow, match=f"demos.jsonl, line 2: the assistant's turn 2: .*{problem}"):
        await job.texts(1)


async def test_a_template_with_no_token_for_a_turns_end_gets_the_tokenizers(under):
    plain = CHAT_TEMPLATE.replace("<|im_start|>", "# ").replace("<|im_end|>", "")
    assert (await (await under(plain, [ASKED, SAID])).texts())[1] == "WORD2<|im_end|>"


@pytest.mark.parametrize("stop", [[], ["<|im_end|>"]])
async def test_a_base_model_learns_the_templates_token_and_must_be_told_to_stop(under, stop):
    made = byte_tokenizer()
    made.eos_token = "<|endoftext|>"
    job = await under("qwen2_5_base", [ASKED, SAID], made=made, rollout={"stop": stop})
    assert (await job.texts())[1] == "WORD2<|im_end|>"
    note = "the demonstrations' turns end in <|im_end|>, at which the model does not stop"
    assert job.task.notes == ([] if stop else [f"{note}; add it to rollout.stop"])


async def test_a_turn_gets_no_space_from_a_tokenizer_that_puts_one_before_a_text(under):
    vocabulary = {character: id for id, character in enumerate("▁\nWORD12userait")}
    vocabulary |= {"n": len(vocabulary)}
    pieces = Tokenizer(models.BPE(vocabulary, merges=[]))
    pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    pieces.decoder = decoders.Fuse()
    made = PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="<|im_end|>")
    made.add_tokens(["<|im_start|>"], special_tokens=True)
    assert made.tokenize("WORD2")[0] == "▁"
    job = await under(CHAT_TEMPLATE, [ASKED, SAID], made=made)
    assert (await job.texts())[1] == "WORD2<|im_end|>"
    raw = await job.task.demonstrations._text.call(text.Tokenizer.write_text, "WORD2", ())
    assert made.decode(raw) == "WORD2<|im_end|>"


@pytest.mark.parametrize(
    ("family", "between"),
    [
        ("cohere2", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|>"),
        ("gptoss", "<|return|><|start|>user"),
        ("olmo3_instruct", "<|endoftext|>\n<|im_start|>user"),
        ("qwen2_5", "<|im_end|>\n<|im_start|>user"),
        ("phi3", "<|end|>\n<|user|>"),
    ],
)
async def test_a_turn_is_ended_once(under, family, between):
    made = byte_tokenizer()
    made.eos_token = "<|endoftext|>" if "olmo" in family else made.eos_token
    job = await under(family, [ASKED, SAID, AGAIN, SAID], made=made)
    assert "".join(await job.texts()).partition("WORD2")[2].startswith(between)


@pytest.mark.parametrize("family", ["gptoss", "gemma4_v10"])
async def test_a_tools_reply_has_the_name_of_its_call(under, family):
    call = CALL | {"tool_calls": [CALL["tool_calls"][0] | {"id": "one"}]}
    unnamed = message("tool", "WORD3")
    replies = answer("WORD3"), unnamed, unnamed | {"tool_call_id": "one"}
    job = await under(family, *([ASKED, call, reply, SAID] for reply in replies))
    named, *others = [await job.texts(row) for row in range(3)]
    assert "weather" in named[2] and others == [named, named]
