"""The warm start's rows, as sequences in which only the assistant's tokens are trained."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Self

import numpy as np

from rljob.api.spec import Spec
from rljob.core.digest import digest
from rljob.core.errors import Reason, SkipRow
from rljob.core.inputs import ModelInput
from rljob.core.processes.process import Process
from rljob.core.types import Datum
from rljob.task.data.demonstrations import Continuation, is_trained
from rljob.task.data.files import invalid
from rljob.task.data.loader import DatasetLoader
from rljob.task.data.parts import image_parts
from rljob.task.data.rows import Messages, Row, Rows
from rljob.task.episodes import Sampling
from rljob.task.text.client import TokenizerPool, too_many_bytes
from rljob.task.text.messages import Message, characters, standard, with_tool_names
from rljob.task.text.tokenizer import Tokenizer

TRIAL_ROWS = 32
Piece = tuple[ModelInput, bool]
"""A stretch of a sequence, and whether it is trained."""


class DemonstrationSet:
    """Renders each row with the calls that a rollout makes, so the policy sees the same tokens."""

    def __init__(self, spec: Spec, rows: Rows, text: TokenizerPool, stop_ids: list[int]) -> None:
        assert spec.warm_start
        self.table, self.rows = rows, len(rows)
        self.notes = rows.summary.notes
        """What was guessed or skipped while reading them."""
        self._sampling = Sampling(spec.warm_start.dataset.over(spec.dataset), spec.rollout, 1, 0)
        self._text, self._stop_ids, self._samples = text, stop_ids, spec.samples

    @classmethod
    async def read(
        cls, spec: Spec, loader: Process[DatasetLoader], path: Path, text: TokenizerPool
    ) -> Self:
        """Load the rows to `path`. `text` may not have started yet."""
        assert spec.warm_start
        settings = spec.warm_start.dataset
        summary = await loader.call(DatasetLoader.read_demonstrations, settings, spec.dataset, path)
        return cls(spec, Rows(summary), text, await text.stop_ids())

    async def check(self) -> None:
        """Refuse now what would fail on every row."""
        problems = []
        for row in self._trial_rows:
            try:
                (datum,) = await self.data(row)
            except SkipRow as skip:
                problems.append(skip.message)
            else:
                return await self._check_ending(datum)
        raise invalid("warmStart.dataset", f"no row that was tried works. {problems[0]}")

    async def digest(self) -> str:
        """Of the rows, and of some rows' tokens."""
        seen: list[object] = [self.table.summary.fingerprint]
        for row in self._trial_rows:
            try:
                (datum,) = await self.data(row)
            except SkipRow:
                seen.append(None)
            else:
                pictures = [one.image.digest for one in datum.images]
                seen.append([datum.tokens.tolist(), datum.trained.tolist(), pictures])
        return digest(seen)

    async def data(self, row: int) -> list[Datum]:
        """What a row teaches. It raises SkipRow if the row cannot be used."""
        found, pieces, length = self.table[row], [], 0
        try:
            async for piece in self._pieces(found):
                pieces.append(piece)
                if (length := length + len(piece[0])) > self._text.max_length:
                    raise self._too_long(f"at least {length} tokens")
            whole = ModelInput.join([part for part, _ in pieces])
            if problem := too_many_bytes(whole):
                raise SkipRow(Reason.IMAGE_FAILED, problem)
        except SkipRow as skip:
            raise SkipRow(Reason.DEMONSTRATION_SKIPPED, f"{found.where}: {skip.message}") from None
        weights = np.concatenate([np.full(len(part), trained) for part, trained in pieces])
        ones, zeros = np.ones(length, np.float32), np.zeros(length, np.float32)
        return [Datum(whole.tokens, weights, ones, zeros, images=whole.images, supervised=True)]

    def has_pictures(self, row: int) -> bool:
        found = self.table[row]
        return bool(image_parts(found.prompt) or image_parts(found.answer.said))

    async def _pieces(self, row: Row) -> AsyncIterator[Piece]:
        """The prompt, and then each turn with what lies between it and the next."""
        text, completion = self._text, row.answer
        assert isinstance(completion, Continuation)
        if text.is_huge(completion.said):
            raise self._too_long(f"{characters(completion.said)} characters")
        prompt, said = await text.images.load(self._sampling.wrap(row.prompt), completion.said)
        yield await text.first_prompt(prompt, completion.tools), False
        if isinstance(said, str):
            tokens = await text.call(Tokenizer.write_text, said, self._sampling.stop)
            yield ModelInput(tokens), True
            return
        before, tools, exchanges = prompt, completion.tools, _exchanges(said)
        for number, (turn, reply) in enumerate(exchanges, 1):
            place = f"the assistant's turn {number}"
            try:
                tokens = await text.call(
                    Tokenizer.write_turn, prompt, before[-1:], turn, tools, self._stop_ids
                )
                yield ModelInput(tokens), is_trained(turn)
                if number < len(exchanges):
                    place = f"after {place}"
                    named = with_tool_names([standard(turn), *reply])[1:]
                    yield await text.between_turns(prompt, tokens, named, tools), False
            except SkipRow as skip:
                raise SkipRow(skip.reason, f"{place}: {skip.message}") from None
            before = reply

    async def _check_ending(self, datum: Datum) -> None:
        """Warn if the policy would learn to end its turns with a token that stops nothing."""
        last, stop = datum.tokens[-1:], self._sampling.stop
        if not self._samples or await self._text.call(
            Tokenizer.stops, int(last[0]), self._stop_ids
        ):
            return
        turn = await self._text.show(datum.tokens[datum.trained])
        if not any(string in turn for string in stop):
            token = await self._text.show(last)
            problem = f"the demonstrations' turns end in {token}, at which the model does not stop"
            self.notes += (f"{problem}; add it to rollout.stop",)

    def _too_long(self, size: str) -> SkipRow:
        problem = f"the demonstration has {size}, and model.maxLength is {self._text.max_length}"
        return SkipRow(Reason.PROMPT_TOO_LONG, problem)

    @property
    def _trial_rows(self) -> range:
        """Some rows from all over the set."""
        return range(0, self.rows, max(1, self.rows // TRIAL_ROWS))


def _exchanges(messages: Messages) -> list[tuple[Message, Messages]]:
    """Each of the assistant's turns, with the messages between it and the next."""
    exchanges: list[tuple[Message, Messages]] = []
    for message in messages:
        if message["role"] == "assistant":
            exchanges.append((message, []))
        else:
            exchanges[-1][1].append(message)
    return exchanges
