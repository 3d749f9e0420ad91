"""The process that turns prompts into tokens, and sampled tokens into text."""

import os
import sys
from typing import Any

import numpy as np

from rljob.api.training import Model
from rljob.core.errors import JobError, Reason, SkipRow, classify
from rljob.core.types import Tokens
from rljob.task.data.rows import Messages, Prompt

ToolSchemas = list[dict[str, Any]] | None
TURN = "RLJobSampledTurn7f3a"
"""Stands for the sampled text while the template renders what follows it."""
TOOL_MARKS = ("<tool_call>", "</tool_call>")
"""Some tokenizers count these as special, but the text must keep them."""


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
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                model.name, revision=commit, trust_remote_code=model.trust_remote_code
            )
        except Exception as error:
            problem = f"model.name: cannot load the tokenizer of {model.name}: {error}"
            raise classify(error, Reason.INVALID_MODEL, problem) from None
        added = self._tokenizer.added_tokens_decoder
        self._added: dict[int | None, str] = {id: token.content for id, token in added.items()}
        self._hidden = {id for id, t in added.items() if t.special and t.content not in TOOL_MARKS}
        self._tools_seen = False

    def render(self, prompt: Prompt, tools: ToolSchemas = None) -> Tokens:
        if isinstance(prompt, str):
            return self._encode(prompt, special=True)
        text = self._template(prompt, tools)
        if tools and not self._tools_seen:
            self._tools_seen, name = True, self._model.name
            if text == self._template(prompt, None):
                problem = f"the chat template of {name} does not show the model its tools"
                print(f"warning: {problem}; describe them in the prompt", file=sys.stderr)
        return self._encode(text)

    def between_turns(
        self, history: Prompt, last: int | None, reply: Prompt, tools: ToolSchemas
    ) -> Tokens:
        """The tokens that go between a sampled turn, which ended in `last`, and the next.

        The turn itself is never rendered: a template may trim it or drop its reasoning, and its
        text may not encode to the tokens that were sampled.
        """
        if isinstance(history, str) or isinstance(reply, str):
            return self._encode(str(reply))
        turn = {"role": "assistant", "content": TURN}
        # With no reply, a turn that was cut off goes on, and one that ended is followed by another.
        ended = not reply and last in self._hidden
        _, found, text = self._template([*history, turn, *reply], tools, ended).partition(TURN)
        if not found:
            raise _template_fault("leaves out the assistant's turn")
        ending = self._added.get(last, "").strip()
        if ending and text.lstrip().startswith(ending):
            text = text.lstrip().removeprefix(ending)
        return self._encode(text)

    def decode(self, completions: list[Tokens], stop: tuple[str, ...] = ()) -> list[str]:
        """The text of each completion, up to and with its first stop string."""
        texts = []
        for tokens in completions:
            text = self.show([token for token in tokens.tolist() if token not in self._hidden])
            ends = [text.index(string) + len(string) for string in stop if string in text]
            texts.append(text[: min(ends, default=len(text))])
        return texts

    def show(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _encode(self, text: str, special: bool = False) -> Tokens:
        # Half a surrogate pair, which JSON allows, would be refused by the tokenizer.
        text = text.encode(errors="replace").decode()
        ids = self._tokenizer.encode(text, add_special_tokens=special, verbose=False)
        return np.array(ids, np.int32)

    def _template(self, messages: Messages, tools: ToolSchemas, ended: bool = False) -> str:
        if not self._tokenizer.chat_template:
            problem = f"{self._model.name} has no chat template: set dataset.format to Raw"
            raise JobError(Reason.INVALID_MODEL, problem)
        begun = messages[-1]["role"] == "assistant" and not ended
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages,
                    tools=tools,
                    tokenize=False,
                    add_generation_prompt=not begun,
                    continue_final_message=begun,
                    **self._model.chat_template_args,
                )
            )
        except Exception as error:
            raise _template_fault(f"failed: {error}") from None


def _template_fault(problem: str) -> SkipRow:
    return SkipRow(Reason.TEMPLATE_FAILED, f"the chat template {problem}"[:400])
