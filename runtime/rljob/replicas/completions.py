"""vLLM's answers, and completions put together from one or more of them."""

import io
from operator import contains
from typing import Literal

import msgspec
import numpy as np

from rljob.core.errors import JobError, Reason, SkipRow
from rljob.core.inputs import Candidates
from rljob.core.types import Request, Routing, Tokens, Transition

IMPOSSIBLE = -9999.0
"""What vLLM sends for minus infinity, NaN and a missing entry."""


class TokenLogprob(msgspec.Struct, gc=False):
    logprob: float | None


class ChoiceLogprobs(msgspec.Struct, gc=False):
    content: list[TokenLogprob] | None = None


class VersionSpan(msgspec.Struct, gc=False):
    """Names the weights that sampled a run of tokens."""

    version: str


class Choice(msgspec.Struct, gc=False):
    index: int
    finish_reason: str
    token_ids: list[int]
    logprobs: ChoiceLogprobs | None = None
    routed_experts: bytes | None = None  # msgspec undoes the base64
    sampling_mask: list[list[int]] | None = None
    weight_versions: list[VersionSpan] | None = None


class Answer(msgspec.Struct, gc=False):
    choices: list[Choice]
    prompt_token_ids: list[int] | None = None
    """Only if the request had pictures."""


_decoder = msgspec.json.Decoder(Answer)


def parse(body: bytes, expanded: Tokens | None = None) -> list[Choice]:
    """The choices in order. `expanded` is what vLLM must have made of a prompt with pictures."""
    answer = _decoder.decode(body)
    if expanded is not None and (theirs := answer.prompt_token_ids or []) != expanded.tolist():
        raise SkipRow(
            Reason.IMAGE_FAILED,
            f"with its pictures, the prompt is other tokens for vLLM ({len(theirs)}) than for the "
            f"trainer ({len(expanded)}); set the processor's options in model.processorArgs only",
        )
    return sorted(answer.choices, key=lambda choice: choice.index)


class Completion:
    """One turn in the making. It takes several answers if it is interrupted."""

    def __init__(self, request: Request, budget: int, routing_from: int) -> None:
        self.request, self.budget = request, budget
        """`budget` is the tokens that it may still generate."""
        self.context: Tokens = request.prompt
        self.routed = routing_from
        """The position of the first token whose routing is still wanted."""
        self.finish: Literal["stop", "length"] | None = None
        self._logprobs = np.empty(0, np.float32)
        self._rows: list[Routing] = []
        self._candidates: list[Candidates] = []
        self._version: int | None = None

    def extend(self, choice: Choice, version: int, *, routing: bool, candidates: bool) -> None:
        """Add an answer. The last two say what it must have beside its tokens."""
        interrupted = choice.finish_reason not in ("stop", "length")
        # vLLM would miss a stop string that straddles the interruption, so such a turn restarts.
        if interrupted and (self.request.stop or not choice.token_ids):
            return
        entries = choice.logprobs.content if choice.logprobs else None
        logprobs = np.fromiter([entry.logprob for entry in entries or ()], np.float32)
        if len(logprobs) != len(choice.token_ids) or not (logprobs > IMPOSSIBLE).all():
            raise SkipRow(Reason.INVALID_LOGPROBS, "vLLM gave no valid logprob for a sampled token")
        if candidates:
            self._candidates.append(_candidates(choice))
        self.context = np.concatenate([self.context, np.fromiter(choice.token_ids, np.int32)])
        self._logprobs = np.concatenate([self._logprobs, logprobs])
        self._version = version if self._version is None else min(version, self._version)
        self.budget -= len(logprobs)
        if routing and choice.routed_experts:
            rows = np.load(io.BytesIO(choice.routed_experts))
            self._rows.append(rows[: len(self.context) - 1 - self.routed])
            self.routed += len(self._rows[-1])
        if choice.finish_reason == "stop":
            self.finish = "stop"
        elif not interrupted or self.budget <= 0:
            self.finish = "length"

    @property
    def fully_routed(self) -> bool:
        return self.routed >= len(self.context) - 1

    def transition(self, prompt_rows: Routing | None = None) -> Transition:
        """The finished turn. `prompt_rows` is the prompt's routing, if another fetched that."""
        assert self.finish is not None and self._version is not None
        prompt = self.request.prompt
        rows = self._rows if prompt_rows is None else [prompt_rows, *self._rows]
        whole = sum(map(len, rows)) == len(self.context) - 1 - self.request.routing_from
        return Transition(
            prompt=prompt,
            tokens=self.context[len(prompt) :].copy(),  # a view would keep the whole context alive
            logprobs=self._logprobs,
            version=self._version,
            finish=self.finish,
            routing=np.concatenate(rows) if rows and whole else None,
            candidates=Candidates.join(self._candidates),
        )


def _candidates(choice: Choice) -> Candidates:
    kept = choice.sampling_mask or []
    if len(kept) != len(choice.token_ids) or not all(map(contains, kept, choice.token_ids)):
        raise JobError(
            Reason.GENERATION_FAILED,
            "vLLM did not say which tokens rollout.topP and topK kept, so the trainer cannot "
            "normalise over them. Use vLLM 0.35 or later, and leave --return-sampling-mask on",
        )
    return Candidates.of(kept)
