"""The tokenizer, as the event loop sees it."""

from functools import partial
from typing import Any

from rljob.api.training import Model
from rljob.core.pool import WorkerLost, WorkerPool, load_worker
from rljob.core.types import SkipRow, Tokens
from rljob.task.data.rows import Prompt
from rljob.task.text.tokenizer import ToolSchemas

PROCESSES = 4
SECONDS = 300


class TokenizerPool:
    def __init__(self, model: Model, commit: str | None) -> None:
        self.max_length = model.max_length
        self._load = partial(load_worker, "rljob.task.text.tokenizer", model, commit)
        self._pool = WorkerPool(PROCESSES)

    async def start(self) -> None:
        await self._pool.start([self._load])

    async def close(self) -> None:
        await self._pool.close()

    async def render(self, prompt: Prompt, tools: ToolSchemas = None) -> Tokens:
        tokens: Tokens = await self._call("render", prompt, tools)
        return tokens

    async def first_prompt(self, prompt: Prompt, tools: ToolSchemas = None) -> Tokens:
        """Renders a prompt that must leave room for an answer."""
        tokens = await self.render(prompt, tools)
        if len(tokens) >= self.max_length:
            problem = (
                f"the prompt has {len(tokens)} tokens, and model.maxLength is {self.max_length}"
            )
            raise SkipRow("PromptTooLong", problem)
        if not len(tokens):
            raise SkipRow("EmptyPrompt", "the prompt has no tokens")
        return tokens

    async def follow(
        self, history: Prompt, turn: Tokens, reply: Prompt, tools: ToolSchemas
    ) -> Tokens:
        last = int(turn[-1]) if len(turn) else None
        tokens: Tokens = await self._call("follow", history, last, reply, tools)
        return tokens

    async def decode(self, completions: list[Tokens], stop: tuple[str, ...]) -> list[str]:
        return list(await self._call("decode", completions, stop))

    async def show(self, tokens: Tokens) -> str:
        """The text with its special tokens."""
        return str(await self._call("show", tokens.tolist()))

    async def _call(self, method: str, *args: Any) -> Any:
        # Every idle process may have been killed. If a new one fails too, the row is to blame.
        for _ in range(PROCESSES + 1):
            try:
                return await self._pool.call(method, *args, seconds=SECONDS)
            except WorkerLost as loss:
                problem = f"the tokenizer failed: {loss}"
        raise SkipRow("TokenizerFailed", problem)
