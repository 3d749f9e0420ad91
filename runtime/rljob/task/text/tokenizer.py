"""The process that turns prompts into tokens, and sampled tokens into text."""

import os
import sys
from bisect import bisect_left
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np

from rljob.api.training import Model
from rljob.core.errors import Reason, SkipRow, classify
from rljob.core.inputs import ModelInput, Tokens
from rljob.models import hub
from rljob.task.data.parts import image_parts
from rljob.task.data.rows import Messages, Prompt
from rljob.task.text.messages import Message, standard
from rljob.task.text.placeholders import place_images
from rljob.task.text.reasoning import THINK
from rljob.task.text.reasoning import THOUGHT as THOUGHT
from rljob.task.text.template import ChatTemplate
from rljob.task.text.template import ToolSchemas as ToolSchemas
from rljob.task.text.turns import TurnWriter

TOOL_MARKS = ("<tool_call>", "</tool_call>")
"""Some tokenizers count these as special, but the text must keep them."""
PIECE = 1 << 15
"""The characters encoded at a time to find that a text is too long. Each takes some 250 bytes."""
TAIL = 64
"""The tokens at the end of a prompt or turn that may hold the template's marks."""
Gap = tuple[Prompt, list[int] | None, Prompt, ToolSchemas]
"""The arguments of `Tokenizer.between_turns`."""


@dataclass(frozen=True)
class Said:
    """A sampled turn, up to and with its first stop string."""

    text: str
    """Without special tokens."""
    tagged: str
    """The same with all tags around its thinking, even one that the prompt opened."""
    parsed: Message | None
    """As the tokenizer's own response template reads it, if it has one."""

    @property
    def message(self) -> Message:
        return self.parsed or {"role": "assistant", "content": self.text}


def most_tokens(max_length: int) -> int:
    """Where a text that can never fit is cut off, since encoding all of it may take gigabytes."""
    return 2 * max_length + 4096


def lean_tokenizer(model: Model, commit: str | None) -> "Tokenizer":
    """Make the tokenizer of a process that has no other use for torch."""
    if not model.trust_remote_code:
        # transformers uses these whenever it can. torch makes the start six times as long,
        # and mistral_common's tokenizers have no chat template.
        for name in ("torch", "mistral_common"):
            sys.modules[name] = None  # type: ignore[assignment]
    return Tokenizer(model, commit)


class Tokenizer:
    def __init__(self, model: Model, commit: str | None) -> None:
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        from transformers import AutoTokenizer

        self._model = model
        hub.fetch_tokenizer(model, commit)
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                model.name, revision=commit, trust_remote_code=model.trust_remote_code
            )
        except Exception as error:
            problem = f"model.name: cannot load the tokenizer of {model.name}: {error}"
            raise classify(error, Reason.INVALID_MODEL, problem) from None
        self._template = self._picture_template = ChatTemplate(self._tokenizer, model)
        if source := hub.processor_template(model, commit):
            self._picture_template = ChatTemplate(self._tokenizer, model, source)
            if not self._tokenizer.chat_template:
                self._template = self._picture_template
        added = self._tokenizer.added_tokens_decoder
        self._added: dict[int, str] = {id: token.content for id, token in added.items()}
        self._hidden = {id for id, t in added.items() if t.special and t.content not in TOOL_MARKS}
        self._untagged = {id for id in self._hidden if self._added[id] not in (THINK, THOUGHT)}
        bare, framed = self._encode("a").tolist(), self._encode("a", special=True).tolist()
        self._bos = framed[: framed.index(bare[0])] if bare and bare[0] in framed else []
        """What the tokenizer puts before a text."""

    def render(self, prompt: Prompt, tools: ToolSchemas = None) -> ModelInput:
        """The prompt's tokens, or the first `most_tokens` of them."""
        if not isinstance(prompt, str):
            return self._input(self._template_for(prompt).render(prompt, tools), prompt)
        tokens, count = self._encode(prompt, special=True), len(self._bos)
        has_own = count and prompt.lstrip().startswith(self.show(self._bos))
        return ModelInput(tokens[count:] if has_own and len(tokens) < self._most_tokens else tokens)

    def between_turns(
        self, history: Prompt, last: int | list[int] | None, reply: Prompt, tools: ToolSchemas
    ) -> ModelInput:
        """The tokens that go between a sampled turn, which ended in `last`, and the next.

        The turn itself is never rendered: a template may trim it or drop its reasoning, and its
        text may not encode to the tokens that were sampled.
        """
        if isinstance(history, str) or isinstance(reply, str):
            return ModelInput(self._encode(str(reply)))
        tail = [last] if isinstance(last, int) else last or []
        # The last added token, and any space that a stop string took with it.
        at = max((at for at, token in enumerate(tail) if token in self._added), default=len(tail))
        space = self.show(tail[at + 1 :])
        ending = tail[at] if at < len(tail) and not space.strip() else -1
        template = self._template_for(history + reply)
        text = template.after_turn(history, reply, tools, ended=ending in self._hidden)
        if mark := self._added.get(ending, "").strip():
            sampled = mark if text.lstrip().startswith(mark) else template.other_ending(mark)
            if text.lstrip().startswith(sampled):
                text = text.lstrip().removeprefix(sampled).removeprefix(space)
        return self._input(text, reply)

    def between_all(self, gaps: list[Gap]) -> list[ModelInput | Exception]:
        """`between_turns` for several episodes. A row that is to be skipped gets its error."""

        def between(gap: Gap) -> ModelInput | Exception:
            try:
                return self.between_turns(*gap)
            except SkipRow as skip:
                return skip

        return list(map(between, gaps))

    def write_text(self, text: str, stop: tuple[str, ...]) -> Tokens:
        """The tokens that a policy would sample to complete a raw prompt with this text."""
        eos = self._tokenizer.eos_token or ""
        return self._encode_after("", text if text.endswith((*stop, eos)) else text + eos)

    def write_turn(
        self, prompt: Messages, last: Messages, turn: Message, tools: ToolSchemas, stops: list[int]
    ) -> Tokens:
        """The same for a turn of a chat, which began with `prompt` and so far ends in `last`."""
        system = [standard(m) for m in prompt[:1] if m["role"] == "system" and not image_parts([m])]
        special, eos = [self._added[id] for id in self._hidden], self._tokenizer.eos_token or ""
        ends = [*filter(None, [eos, *map(self._added.get, stops)])]
        writer = TurnWriter(self._template_for(prompt + last), system, tools, ends, special, eos)
        written = writer.write(last, turn)
        return self._encode_after(written.head, written.text)

    def stops(self, token: int, stops: list[int]) -> bool:
        """Whether sampling stops at this token. `stops` are those of the model's settings."""
        return token in stops or token == self._tokenizer.eos_token_id

    def read(
        self,
        prompt: Tokens,
        completions: list[Tokens],
        stop: tuple[str, ...] = (),
        tools: ToolSchemas = None,
    ) -> list[Said]:
        """Read the completions of a prompt."""
        parses = getattr(self._tokenizer, "response_template", None)
        before = self.show((prompt if parses else prompt[-TAIL:]).tolist())
        opened = THINK if before.rstrip().endswith(THINK) else ""
        said = []
        for completion in completions:
            tokens, excess = self._until_stop(completion.tolist(), stop)
            text = self._text(tokens, self._hidden, excess)
            same = self._untagged == self._hidden
            tagged = opened + (text if same else self._text(tokens, self._untagged, excess))
            parsed = self._parse(before, self._text(tokens, (), excess), tools) if parses else None
            said.append(Said(text, tagged, parsed))
        return said

    def show(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def vocabulary(self) -> dict[int, str]:
        return {id: token for token, id in self._tokenizer.get_vocab().items()}

    def _template_for(self, messages: Messages) -> ChatTemplate:
        """Some tokenizers have a template without pictures, and their processor one with."""
        return self._picture_template if image_parts(messages) else self._template

    def _input(self, text: str, messages: Messages) -> ModelInput:
        """Encode the text that these messages became, with room for their pictures."""
        parts = image_parts(messages)
        return place_images(text, parts, self._encode) if parts else ModelInput(self._encode(text))

    def _until_stop(self, tokens: list[int], stop: tuple[str, ...]) -> tuple[list[int], str]:
        """The tokens up to the one that completes a stop string, and its text beyond that."""

        def excess(count: int) -> str | None:
            text = self.show(tokens[:count])
            ends = [text.index(string) + len(string) for string in stop if string in text]
            return text[min(ends) :] if ends else None

        count = len(tokens)
        if stop and excess(count - 1) is not None:
            count = bisect_left(range(count), True, key=lambda count: excess(count) is not None)
        return tokens[:count], (stop and excess(count)) or ""

    def _text(self, tokens: list[int], without: Container[int], excess: str) -> str:
        return self.show([token for token in tokens if token not in without]).removesuffix(excess)

    def _parse(self, before: str, text: str, tools: ToolSchemas) -> Message | None:
        try:
            message: Message = self._tokenizer.parse_response(text, prefix=before, tools=tools)
        except (ValueError, TypeError, RecursionError):  # such as a malformed tool call
            return None
        content = message.get("content") or ""
        if isinstance(content, str):
            content = content.removesuffix(self._tokenizer.eos_token or "")
        return message | {"content": content}

    @property
    def _most_tokens(self) -> int:
        return most_tokens(self._model.max_length)

    def _encode_after(self, before: str, text: str) -> Tokens:
        """Encode a text that goes on from another, or else from a line break.

        Alone, it may get a space before it. Together, a token may span the two.
        """
        before = before or "\n"
        head, both = self._encode(before), self._encode(before + text)
        apart = len(both) < self._most_tokens and np.array_equal(both[: len(head)], head)
        return both[len(head) :] if apart else self._encode(text)

    def _encode(self, text: str, special: bool = False) -> Tokens:
        most = self._most_tokens
        if len(text) > max(PIECE, 4 * most):
            ids: list[int] = []
            for start in range(0, len(text), PIECE):
                ids += self._ids(text[start : start + PIECE], special and not start)
                if len(ids) >= most:
                    return np.array(ids[:most], np.int32)
        return np.array(self._ids(text, special)[:most], np.int32)

    def _ids(self, text: str, special: bool) -> list[int]:
        # Half a surrogate pair, which JSON allows, would be refused by the tokenizer.
        text = text.encode(errors="replace").decode()
        return list(self._tokenizer.encode(text, add_special_tokens=special, verbose=False))
