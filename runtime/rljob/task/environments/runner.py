"""Plays episodes of several turns against an environment."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rljob.core.concurrency import together
from rljob.core.errors import SkipRow
from rljob.core.inputs import ModelInput
from rljob.core.types import Sampler, Tokens, Transition
from rljob.task.code.sites import Site
from rljob.task.data.parts import image_parts, images_in
from rljob.task.data.rows import Prompt, Row
from rljob.task.environment import Step
from rljob.task.environments.client import EnvironmentPool, EpisodeClient
from rljob.task.environments.failures import EnvironmentFailed, NoSession
from rljob.task.environments.signals import NeedsMainThread
from rljob.task.environments.worker import HostedEpisode
from rljob.task.episodes import EpisodeRunner, PlayedEpisode, Sampling
from rljob.task.rewards.scores import Score, Transcript
from rljob.task.text.client import too_many_bytes
from rljob.task.trajectory import BrokenTurn, Trajectory

ENVIRONMENT = "environment"
"""The name of the environment's own reward."""
NO_TOKENS: Tokens = np.zeros(0, np.int32)


@dataclass
class MultiTurn(EpisodeRunner):
    """Plays episodes that are conversations with an environment."""

    pool: EnvironmentPool

    async def start(self, sites: list[Site]) -> None:
        await self.pool.start(sites)

    async def close(self) -> None:
        await self.pool.close()

    async def run(self, row: Row, sampling: Sampling, sampler: Sampler) -> list[PlayedEpisode]:
        try:
            return await self._play(row, sampling, sampler)
        except NeedsMainThread:
            self.pool.use_main_threads()
            return await self._play(row, sampling, sampler)

    async def _play(self, row: Row, sampling: Sampling, sampler: Sampler) -> list[PlayedEpisode]:
        plays = [Conversation(self, number, row, sampling, sampler) for number in range(sampling.n)]

        async def run_alike(plays: list[Conversation]) -> None:
            lead = plays[0]
            tokens = await self.text.first_prompt(lead.prompt, lead.tools)
            request = sampling.request(tokens, self.text.max_length, len(plays), (lead.number, 0))
            turns = await sampler.generate(request)
            await together(play.run(tokens, turn) for play, turn in zip(plays, turns, strict=True))

        try:
            rest = plays
            if self.text.is_huge(row.prompt):  # one copy shows whether the environment replaces it
                lead, *rest = plays
                await lead.start()
                await self.text.first_prompt(lead.prompt, lead.tools)
            await together(play.start() for play in rest)
            # Episodes that start alike share a request, and so a prefill and a copy of its routing.
            alike: dict[str, list[Conversation]] = defaultdict(list)
            for play in plays:
                if not play.error:
                    alike[repr((play.prompt, play.tools))].append(play)
            await together(map(run_alike, alike.values()))
        finally:
            for play in plays:
                play.environment.close()
        return results(plays)


class Conversation:
    """One episode in progress."""

    def __init__(
        self, runner: MultiTurn, number: int, row: Row, sampling: Sampling, sampler: Sampler
    ) -> None:
        self.number, self.environment = number, EpisodeClient(runner.pool)
        self._row, self._sampling, self._text, self._sampler = row, sampling, runner.text, sampler
        self._max_turns = runner.pool.settings.max_turns
        self.prompt = sampling.wrap(row.prompt)
        self.tools: Any = None
        self.error: str | None = None
        self._unreachable = False
        self._trajectory = Trajectory()
        self.turns: list[Transition] = []
        """Without their prompts, which would hold the episode's tokens once for each turn."""
        self._history: list[Prompt] = []
        self._said, self._full, self._score, self._copy = "", False, Score(), b""

    async def start(self) -> None:
        try:
            await self.begin()
        except EnvironmentFailed as failure:
            self.fail(failure)

    async def begin(self) -> None:
        """Like `start`, but a failure is raised, and it may be tried again."""
        try:
            first = await self.environment.call(HostedEpisode.start, self._row, self.prompt)
            (self.prompt,), self.tools = await self._load(first[0]), first[1]
        except EnvironmentFailed:
            self.environment.close()
            raise

    def fail(self, failure: EnvironmentFailed) -> None:
        self.error, self._unreachable = f"{ENVIRONMENT}: {failure}", isinstance(failure, NoSession)

    async def run(self, prompt: ModelInput, turn: Transition) -> None:
        try:
            await self._converse(prompt, turn)
            self._score, self._copy = await self.environment.call(HostedEpisode.finish)
        except EnvironmentFailed as failure:
            self.fail(failure)
        except BrokenTurn as broken:
            self.error = f"turn {len(self.turns)}: {broken}"
        self.environment.close()

    async def _converse(self, prompt: ModelInput, turn: Transition) -> None:
        opening, chat, stop = self.prompt, not isinstance(self.prompt, str), self._sampling.stop
        while True:
            self.turns.append(replace(turn, prompt=NO_TOKENS, routing=None))
            self._trajectory.add(turn, prompt)
            (said,) = await self._text.read([turn], stop, self.tools)
            self._said = said.text
            step, recorded = await self.environment.call(HostedEpisode.step, said)
            reply, recorded = await self._load(step.reply, recorded)
            step = replace(step, reply=reply)
            message = step.turn or {"role": "assistant", "content": said.text}
            self._history += [[message] if chat else said.text, recorded]
            if step.done or len(self.turns) == self._max_turns:
                return
            opening = step.reply if step.restart else opening
            grown = await self._next_prompt(opening, turn, step)
            if grown is None or len(grown) >= self._text.max_length or too_many_bytes(grown):
                self._history.pop()  # the policy never saw it
                self._full = True
                return
            prompt = grown
            stream, routed = (self.number, len(self.turns)), self._trajectory.routing_from(prompt)
            request = self._sampling.request(prompt, self._text.max_length, 1, stream, routed)
            (turn,) = await self._sampler.generate(request)

    async def _load(self, *prompts: Prompt) -> list[Prompt]:
        try:
            return await self._text.images.load(*prompts)
        except SkipRow as skip:
            raise EnvironmentFailed(skip.message) from None

    async def _next_prompt(
        self, opening: Prompt, turn: Transition, step: Step
    ) -> ModelInput | None:
        """None if the reply is too large to be worth rendering."""
        if self._text.is_huge(step.reply):
            return None
        try:
            if step.restart:
                return await self._text.render(step.reply, self.tools)
            _check_marks(self._trajectory.whole, step.reply)
            between = await self._text.between_turns(opening, turn.tokens, step.reply, self.tools)
        except SkipRow as skip:
            raise EnvironmentFailed(f"its reply cannot be rendered: {skip.message}") from None
        return self._trajectory.whole + between

    def result(self, newest: int) -> PlayedEpisode:
        """The finished episode. With no turns it has the version `newest` of its group."""
        completion: Prompt
        if isinstance(self.prompt, str):
            completion = "".join(map(str, self._history))
        else:
            completion = [m for part in self._history if not isinstance(part, str) for m in part]
        sampled = np.concatenate([NO_TOKENS, *(turn.tokens for turn in self.turns)])
        version = min((turn.version for turn in self.turns), default=newest)
        images = images_in(self.prompt, completion)
        transcript = Transcript(
            self.prompt, completion, self._said, sampled, version, self._copy, images=images
        )
        truncated = self._full or any(turn.finish == "length" for turn in self.turns[-1:])
        counts = {"turns": float(len(self.turns)), "contextFull": float(self._full)}
        score = replace(self._score, metrics=self._score.metrics | counts)
        samples, scores = self._trajectory.samples(), {ENVIRONMENT: score}
        return PlayedEpisode(
            transcript, samples, truncated, self.error, scores, unreachable=self._unreachable
        )


def results(plays: list[Conversation]) -> list[PlayedEpisode]:
    """A group's finished episodes."""
    newest = max((turn.version for play in plays for turn in play.turns), default=0)
    return [play.result(newest) for play in plays]


def _check_marks(before: ModelInput, reply: Prompt) -> None:
    """vLLM would put the reply's picture at an earlier mark, such as one that was sampled."""
    for part in image_parts(reply)[:1]:
        expansion = part["expansion"]
        if np.count_nonzero(before.for_vllm == expansion.mark_id) > len(before.images):
            problem = f"the text so far has the model's own token for a picture ({expansion.mark})"
            raise BrokenTurn(f"{problem}, so no picture can follow it")
