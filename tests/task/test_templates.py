"""What a message says reaches the model, under every chat template that trl ships."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import processors

from rljob.api.training import Model
from rljob.core.errors import SkipRow
from rljob.task.text.tokenizer import Tokenizer
from tests.models import CHAT_TEMPLATE, byte_tokenizer
from tests.task.helpers import END, Says

TEMPLATES = sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
FUNCTION = {"name": "weather", "description": "Tells the weather", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(*arguments, content=""):
    calls = [{"function": {"name": "weather", "arguments": one}} for one in arguments]
    return message("assistant", content, tool_calls=calls)


def answer(content):
    return message("tool", content, name="weather")


OLD_CALL = {"name": "weather", "arguments": '{"city": "WORD5"}'}
HITS = [{"title": "WORD2", "text": "WORD3"}]
ASKED = message("user", "WORD1")
CHATS = {
    "text": [message("system", "WORD0"), ASKED],
    "parts": [message("system", parts("WORD0")), message("user", parts("WORD1", "WORD2"))],
    "turns": [ASKED, message("assistant", parts("WORD2")), message("user", "WORD3")],
    "begun": [ASKED, message("assistant", "WORD2")],
    "a call": [ASKED, calling({"city": "WORD3"}, content="WORD2"), answer("WORD4")],
    "JSON arguments": [ASKED, calling('{"city": "WORD2"}'), answer(parts("WORD3"))],
    "old call": [ASKED, message("assistant", "", function_call=OLD_CALL), answer(HITS)],
    "data": [ASKED, calling({"city": "WORD2"}), answer({"sky": "WORD3"})],
}
REPLIES = {
    "user": [message("user", parts("WORD2", "WORD3"))],
    "tool": [answer("WORD2")],
    "tool without a name": [message("tool", "WORD2")],
    "hits": [answer(HITS)],
    "files": [answer([{"type": "file", "path": "WORD2"}, {"text": "WORD3"}])],
    "tools": [answer("WORD2"), answer("WORD3")],
    "tool and user": [answer("WORD2"), message("user", "WORD3")],
}


def words(value):
    return set(re.findall(r"WORD\d", json.dumps(value)))


@pytest.fixture
def under(tmp_path):
    def make(template):
        made = byte_tokenizer()
        made.chat_template, made.bos_token = template, "<|endoftext|>"
        made.save_pretrained(tmp_path)
        return Tokenizer(Model(name=str(tmp_path), max_length=100_000), None)

    return make


def test_trl_has_the_templates():
    assert {"qwen3", "gemma4", "llama3_1", "mistral"} <= {path.stem for path in TEMPLATES}


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_every_message_and_reply_is_in_the_prompt(under, path):
    tokenizer = under(path.read_text())
    for name, chat in CHATS.items():
        text = tokenizer.show(tokenizer.render(chat, TOOLS).tokens.tolist())
        assert words(text) == words(chat), name
        assert "RLJob" not in text and "'type': 'text'" not in text, name
    for name, reply in REPLIES.items():
        text = tokenizer.show(tokenizer.between_turns([ASKED], END, reply, TOOLS).tokens.tolist())
        assert sorted(re.findall(r"WORD\d", text)) == sorted(words(reply)), name
        assert "RLJob" not in text, name


@pytest.mark.parametrize(
    ("template", "chat", "said"),
    [
        (CHAT_TEMPLATE.replace("in messages", "in messages[-1:]"), CHATS["turns"], "message 1"),
        (CHAT_TEMPLATE.replace("content", "content[:20]"), [message("user", "ab " * 9)], "part of"),
        (CHAT_TEMPLATE, [message("user", [{"type": "audio"}])], "only text and pictures"),
        (CHAT_TEMPLATE, [ASKED, calling("{city"), answer("a")], "write a JSON object"),
    ],
)
def test_what_cannot_be_shown_is_refused_by_name(under, template, chat, said):
    with pytest.raises(SkipRow, match=said):
        under(template).render(chat)


def test_a_raw_prompt_has_one_mark_of_its_beginning(tmp_path):
    made, bos = byte_tokenizer(), "<|endoftext|>"
    framing = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 256)])
    made.backend_tokenizer.post_processor = framing
    made.save_pretrained(tmp_path)
    tokenizer = Tokenizer(Model(name=str(tmp_path)), None)
    assert [tokenizer.render(text).tokens.tolist() for text in ("a", f"{bos}a")] == [[256, 97]] * 2


async def test_a_special_token_ends_the_text_if_it_is_a_stop_string(start):
    task = await start(rollout={"stop": ["<|unused|>"]})
    group = await task.rollout(0, Says([[*b"4", 259, *b"5"]], "45"))
    assert [episode.reward for episode in group.episodes] == [1, 0]


async def test_a_huge_prompt_is_skipped_before_it_is_tokenised(start, monkeypatch):
    rows = [{"prompt": "a" * size, "answer": "1"} for size in (1, 200_000, 5_000_000)]
    task = await start({"data.jsonl": rows}, model={"maxLength": 64})
    sizes, ids = [], Tokenizer._ids
    monkeypatch.setattr(Tokenizer, "_ids", lambda *a: sizes.append(len(a[1])) or ids(*a))
    for row in 1, 2:
        with pytest.raises(SkipRow, match="maxLength is 64"):
            await task.rollout(row, Says())
    assert 0 < sum(sizes) < 50_000
