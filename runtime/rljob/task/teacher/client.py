"""Has a teacher score the tokens that the policy sampled, and waits out its outages."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rljob.api.spec import Spec
from rljob.core.concurrency import together
from rljob.core.errors import Reason, SkipRow, TransientError
from rljob.core.notices import Notices
from rljob.core.retry import retrying
from rljob.core.types import Group, Logprobs, Sample
from rljob.task.service import BadStatus, Service, api_key
from rljob.task.teacher.checks import NO_PICTURES, check_server
from rljob.task.teacher.server import TeacherServer, invalid
from rljob.task.text.client import TokenizerPool
from rljob.task.trajectory import NO_LOGPROB

AWAY = Reason.TEACHER_UNAVAILABLE
SECONDS = 120
"""For an answer. A request that has timed out gets as much again with each further try."""
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8.0
MOST_OWN_FAULTS = 3
"""A sample on which the teacher fails this often, while it scores others, is to blame."""
REFUSALS = (400, 413, 422)


class TeacherClient:
    def __init__(
        self, spec: Spec, text: TokenizerPool, notices: Notices, urls: Sequence[str], token: str
    ) -> None:
        """`urls` and `token` are for a teacher that the job runs."""
        assert spec.teacher
        self._spec, self._text, self._notices = spec, text, notices
        outside = spec.teacher.base_url
        try:
            key = api_key(spec.teacher.api_key_env) if outside else token
            service = Service(key, AWAY, inside=not outside)
        except ValueError as problem:
            raise invalid(str(problem)) from None
        self._server = TeacherServer([outside] if outside else urls, service)
        self._model: str | None = None
        self._slots, self._slot_count = asyncio.Semaphore(0), 0
        self._probing, self._recoveries = asyncio.Lock(), 0
        self.follow(spec)

    def follow(self, spec: Spec) -> None:
        """Allow more requests at once, if the spec now has room for more."""
        assert spec.teacher
        wanted = spec.teacher.concurrency * (spec.teacher.replicas if spec.own_teacher else 1)
        for _ in range(self._slot_count, wanted):
            self._slots.release()
        self._slot_count = max(self._slot_count, wanted)

    async def close(self) -> None:
        await self._server.close()

    async def probe(self) -> None:
        """Check the teacher once. Raises a TransientError if it is away."""
        try:
            if self._model:
                await self._server.score(self._model, [0, 0], SECONDS)
            else:
                self._model = (await check_server(self._spec, self._server, self._text, SECONDS)).id
        except BadStatus as error:
            if error.may_pass or self._model:  # one that has worked may be mended
                raise
            hint = ". It may have another vocabulary" if error.status in REFUSALS else ""
            raise invalid(f"{self._server.name} {error.message}{hint}") from None

    async def wait_until_up(self) -> None:
        """Return once the teacher has answered. One caller asks it, on behalf of all who wait."""

        def report(error: TransientError) -> None:
            message = f"waiting for the teacher, as {self._server.name} {error.message}"
            self._notices.hold(AWAY, message)

        before = self._recoveries
        patiently = retrying(pause=FIRST_PAUSE, longest=LONGEST_PAUSE, report=report)
        async with self._probing:
            if self._recoveries == before:
                await patiently(self.probe)()
                self._recoveries += 1
                self._notices.release(AWAY)

    async def score(self, group: Group) -> Group:
        """The group, with the teacher's logprobs in each episode that has no error."""
        episodes = [episode for episode in group.episodes if not episode.error]
        distinct = {_key(sample): sample for episode in episodes for sample in episode.samples}
        answers = await together(map(self._score, distinct.values()))
        scores = dict(zip(distinct, answers, strict=True))

        def scored(samples: list[Sample]) -> list[Sample]:
            return [replace(one, teacher_logprobs=scores[_key(one)]) for one in samples]

        episodes = [e if e.error else replace(e, samples=scored(e.samples)) for e in group.episodes]
        return replace(group, episodes=episodes)

    async def _score(self, sample: Sample) -> Logprobs:
        if sample.images:
            raise invalid(NO_PICTURES)
        # vLLM scores a prompt only if a token fits after it.
        tokens = sample.tokens[: self._spec.model.max_length - 1].tolist()
        logprobs = np.full(len(sample.tokens), np.nan, np.float32)
        async with self._slots:
            logprobs[1 : len(tokens)] = await self._ask(tokens)
        logprobs[logprobs <= NO_LOGPROB] = np.nan
        return logprobs

    async def _ask(self, tokens: list[int]) -> Logprobs:
        own_faults, seconds = 0, SECONDS
        while True:
            try:
                if self._model:
                    scores = await self._server.score(self._model, tokens, seconds)
                    return np.array([scored.logprob for scored in scores], np.float32)
            except BadStatus as error:
                own_faults += error.status in (*REFUSALS, 500)
                if own_faults == MOST_OWN_FAULTS:
                    problem = f"the teacher fails on one of its samples: it {error.message}"
                    raise SkipRow(Reason.TEACHER_FAILED, problem) from None
                await asyncio.sleep(min(max(error.retry_after, FIRST_PAUSE), LONGEST_PAUSE))
            except TransientError:
                seconds += SECONDS
            await self.wait_until_up()


def _key(sample: Sample) -> bytes:
    return sample.tokens.tobytes()
