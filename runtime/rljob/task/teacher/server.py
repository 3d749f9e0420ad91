"""The two requests that a teacher's vLLM answers."""

import itertools
from collections.abc import Sequence
from typing import Annotated, TypeVar

import msgspec

from rljob.core.errors import JobError, Reason
from rljob.core.redact import public_name
from rljob.task.service import MOST_BYTES, Service

BYTES_A_TOKEN = 2048
"""Far more than its entry in an answer takes."""
T = TypeVar("T")


class ServedModel(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class Models(msgspec.Struct):
    data: Annotated[list[ServedModel], msgspec.Meta(min_length=1)]


class Scored(msgspec.Struct, gc=False):
    logprob: float | None
    decoded_token: str | None = None


class ScoredPrompt(msgspec.Struct):
    prompt_logprobs: list[dict[int, Scored] | None]


class ScoringAnswer(msgspec.Struct):
    choices: tuple[ScoredPrompt]


def invalid(problem: str) -> JobError:
    return JobError(Reason.INVALID_TEACHER, f"teacher: {problem}")


class TeacherServer:
    """One or more addresses of the same model, asked in turn."""

    def __init__(self, urls: Sequence[str], service: Service) -> None:
        self._urls, self._service = itertools.cycle(url.rstrip("/") for url in urls), service
        self.name = ", ".join(map(public_name, urls))

    async def close(self) -> None:
        await self._service.close()

    async def models(self, seconds: float) -> list[ServedModel]:
        text = await self._service.ask(f"{next(self._urls)}/models", None, seconds)
        return self._parse(text, Models).data

    async def score(self, model: str, tokens: list[int], seconds: float) -> list[Scored]:
        """The model's view of each token but the first, at temperature 1."""
        body = {"model": model, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
        url, most = f"{next(self._urls)}/completions", MOST_BYTES + BYTES_A_TOKEN * len(tokens)
        text = await self._service.ask(url, msgspec.json.encode(body), seconds, most)
        rows = self._parse(text, ScoringAnswer).choices[0].prompt_logprobs
        pairs = zip(tokens[1:], rows[1:], strict=False)
        scores = [row[token] for token, row in pairs if row and token in row]
        if not len(scores) + 1 == len(rows) == len(tokens):
            raise invalid(f"{self.name} scored other tokens than it was sent")
        return scores

    def _parse(self, text: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(text, type=kind)
        except msgspec.DecodeError as error:
            raise invalid(
                f"{self.name} does not answer as vLLM does ({error}): "
                f"{self._service.quote(text):.200}"
            ) from None
