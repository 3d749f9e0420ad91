"""The tokenizer: the event loop's side. `tokenizer.py` is the other."""

import asyncio
from collections.abc import Callable
from typing import Concatenate

from rljob.api import limits
from rljob.api.training import Model
from rljob.core.concurrency import Batcher
from rljob.core.errors import Reason, SkipRow
from rljob.core.inputs import ModelInput
from rljob.core.processes.pool import WorkerPool
from rljob.core.processes.rpc import P, ProcessLost, R
from rljob.core.types import Tokens, Transition
from rljob.task.code.sites import Site
from rljob.task.data.parts import image_parts
from rljob.task.data.rows import Prompt
from rljob.task.images.client import ImagePool
from rljob.task.text.messages import characters
from rljob.task.text.stops import stop_ids
from rljob.task.text.tokenizer import (
    TAIL,
    Gap,
    Said,
    Tokenizer,
    ToolSchemas,
    lean_tokenizer,
    most_tokens,
)

PROCESSES = 4
SECONDS = 300
CHARACTERS_A_TOKEN = 64
"""Far more than any text averages."""


def too_many_bytes(prompt: ModelInput) -> str | None:
    """Say that a prompt's pictures are more than a replica takes at once, if they are."""
    if sum(len(placed.image.data) for placed in prompt.images) <= limits.PROMPT_IMAGE_BYTES:
        return None
    limit = limits.in_mib(limits.PROMPT_IMAGE_BYTES)
    return f"the prompt's pictures are larger than {limit} in all, which is the limit"


class TokenizerPool:
    """The processes that hold the model's tokenizer."""

    def __init__(self, model: Model, commit: str | None, images: ImagePool) -> None:
        self.max_length, self.images = model.max_length, images
        self._model, self._commit = model, commit
        self._pool = WorkerPool[Tokenizer](PROCESSES, call_seconds=SECONDS)
        self._gaps = Batcher[Gap, ModelInput](lambda gaps: self.call(Tokenizer.between_all, gaps))

    async def start(self, site: Site) -> None:
        await self._pool.start([lambda: site.start(lean_tokenizer, self._model, self._commit)])

    async def close(self) -> None:
        await asyncio.gather(self._gaps.close(), self._pool.close(), self.images.close())

    async def stop_ids(self) -> list[int]:
        """The tokens at which the model's settings stop the sampling. It needs no process."""
        return await asyncio.to_thread(stop_ids, self._model, self._commit)

    async def render(self, prompt: Prompt, tools: ToolSchemas = None) -> ModelInput:
        """The prompt's tokens. Those of one that is far too long for the model are cut short."""
        (prompt,) = await self.images.load(prompt)
        return await self.call(Tokenizer.render, prompt, tools)

    async def between_turns(
        self, history: Prompt, turn: Tokens | None, reply: Prompt, tools: ToolSchemas
    ) -> ModelInput:
        """The tokens that go between a sampled turn and the next."""
        last = None if turn is None else turn[-TAIL:].tolist()
        return await self._gaps((history, last, reply, tools))

    def is_huge(self, prompt: Prompt) -> bool:
        """Whether its size alone shows that it cannot fit, so that it need not be copied."""
        return characters(prompt) > CHARACTERS_A_TOKEN * most_tokens(self.max_length)

    async def first_prompt(self, prompt: Prompt, tools: ToolSchemas = None) -> ModelInput:
        """Render a prompt that must leave room for an answer."""
        if self.is_huge(prompt):
            raise self._too_long(f"{characters(prompt)} characters")
        tokens = await self.render(prompt, tools)
        if (count := len(tokens)) >= self.max_length:
            cut = count == most_tokens(self.max_length)
            size = f"at least {count} tokens" if cut else f"{count} tokens"
            if image_parts(prompt):
                size += " with its pictures (model.processorArgs can make those smaller)"
            raise self._too_long(size)
        if problem := too_many_bytes(tokens):
            raise SkipRow(Reason.IMAGE_FAILED, problem)
        if not count:
            raise SkipRow(Reason.EMPTY_PROMPT, "the prompt has no tokens")
        return tokens

    def _too_long(self, size: str) -> SkipRow:
        problem = f"the prompt has {size}, and model.maxLength is {self.max_length}"
        return SkipRow(Reason.PROMPT_TOO_LONG, problem)

    async def read(
        self, turns: list[Transition], stop: tuple[str, ...], tools: ToolSchemas = None
    ) -> list[Said]:
        """Read turns that have the same prompt."""
        completions = [turn.tokens for turn in turns]
        return await self.call(Tokenizer.read, turns[0].prompt, completions, stop, tools)

    async def show(self, tokens: Tokens) -> str:
        """The text with its special tokens."""
        return await self.call(Tokenizer.show, tokens.tolist())

    async def call(
        self, method: Callable[Concatenate[Tokenizer, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        # Every idle process may have been killed. If a new one fails too, the row is to blame.
        for _ in range(PROCESSES + 1):
            try:
                return await self._pool.call(method, *args, **kwargs)
            except ProcessLost as loss:
                problem = f"the tokenizer failed: {loss}"
        raise SkipRow(Reason.TOKENIZER_FAILED, problem)
