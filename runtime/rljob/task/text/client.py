"""The tokenizer: the event loop's side. `tokenizer.py` is the other."""

from collections.abc import Callable
from typing import Concatenate

from rljob.api.training import Model
from rljob.core.errors import Reason, SkipRow
from rljob.core.pool import WorkerPool
from rljob.core.rpc import P, ProcessLost, R
from rljob.core.types import Tokens
from rljob.task.code.sites import Site
from rljob.task.data.rows import Prompt
from rljob.task.text.tokenizer import Tokenizer, ToolSchemas, lean_tokenizer

PROCESSES = 4
SECONDS = 300


class TokenizerPool:
    """The processes that hold the model's tokenizer."""

    def __init__(self, model: Model, commit: str | None) -> None:
        self.max_length = model.max_length
        self._model, self._commit = model, commit
        self._pool = WorkerPool[Tokenizer](PROCESSES, call_seconds=SECONDS)

    async def start(self, site: Site) -> None:
        await self._pool.start([lambda: site.start(lean_tokenizer, self._model, self._commit)])

    async def close(self) -> None:
        await self._pool.close()

    async def render(self, prompt: Prompt, tools: ToolSchemas = None) -> Tokens:
        return await self.call(Tokenizer.render, prompt, tools)

    async def first_prompt(self, prompt: Prompt, tools: ToolSchemas = None) -> Tokens:
        """Render a prompt that must leave room for an answer."""
        tokens = await self.render(prompt, tools)
        if (count := len(tokens)) >= self.max_length:
            problem = f"the prompt has {count} tokens, and model.maxLength is {self.max_length}"
            raise SkipRow(Reason.PROMPT_TOO_LONG, problem)
        if not count:
            raise SkipRow(Reason.EMPTY_PROMPT, "the prompt has no tokens")
        return tokens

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
