"""Plays the episodes of one row against a sampler, and totals their rewards."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rljob.api.task import Dataset
from rljob.api.training import Rollout
from rljob.core.inputs import ModelInput
from rljob.core.types import Episode, Request, Sample, Sampler
from rljob.task.code.sites import Site
from rljob.task.data.parts import for_people, images_in
from rljob.task.data.rows import Prompt, Row
from rljob.task.rewards.scores import Score, Transcript
from rljob.task.text.client import TokenizerPool
from rljob.task.trajectory import BrokenTurn, Trajectory


@dataclass(frozen=True)
class Sampling:
    """How the rows of one dataset are sampled."""

    dataset: Dataset
    rollout: Rollout
    n: int
    temperature: float

    @property
    def stop(self) -> tuple[str, ...]:
        return tuple(self.rollout.stop)

    def wrap(self, prompt: Prompt) -> Prompt:
        """The prompt as the model gets it: text if the format is Raw, else messages."""
        if self.dataset.format == "Raw":
            return prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.dataset.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.dataset.system_prompt}, *messages]
        return messages

    def request(
        self,
        prompt: ModelInput,
        max_length: int,
        n: int,
        stream: tuple[int, ...] = (),
        routed: int = 0,
    ) -> Request:
        room = min(self.rollout.max_tokens, max_length - len(prompt))
        rest = prompt.images, prompt.unexpanded, self.rollout.top_p, self.rollout.top_k
        return Request(prompt.tokens, n, room, self.temperature, self.stop, stream, routed, *rest)


@dataclass
class PlayedEpisode:
    """An episode that waits for its rewards."""

    transcript: Transcript
    samples: list[Sample]
    truncated: bool
    error: str | None = None
    """Why it cannot be scored."""
    scores: dict[str, Score] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    unreachable: bool = False
    """Whether `error` is that the environment's server gave it no session."""

    def scored(self, weights: Mapping[str, float]) -> Episode:
        """The episode with the weighted sum of its scores, or with no reward if one failed."""
        parts: dict[str, float] = {}
        reward, error, unreachable = None, self.error, self.unreachable
        for name, score in self.scores.items():
            parts |= {f"{name}/{metric}": value for metric, value in score.metrics.items()}
            if score.error and not error:
                error, unreachable = f"reward {name}: {score.error}", score.unreachable
            elif score.value is not None:
                parts[name] = score.value
                reward = (reward or 0.0) + weights.get(name, 1.0) * score.value
        if reward is not None and not math.isfinite(reward):
            error = error or "the weighted sum of the rewards is not a finite number"
        version, completion = self.transcript.version, for_people(self.transcript.completion)
        reward = None if error else reward
        scores = reward, parts, error, unreachable
        extra = {name: cell for one in self.scores.values() for name, cell in one.extra.items()}
        details = self.details | ({"extra": extra} if extra else {})
        return Episode(self.samples, version, self.truncated, completion, *scores, details)


@dataclass
class EpisodeRunner:
    """A way to play a row's episodes: in one turn, with an environment or by an agent."""

    text: TokenizerPool

    async def start(self, sites: list[Site]) -> None:
        """Start any processes that it needs. The first site is this computer."""

    async def check(self, row: Row, sampling: Sampling) -> None:
        """Raise SkipRow if it can tell, without sampling, that the row cannot be played."""

    async def run(self, row: Row, sampling: Sampling, sampler: Sampler) -> list[PlayedEpisode]:
        raise NotImplementedError

    async def close(self) -> None:
        """End those processes."""


class SingleTurn(EpisodeRunner):
    """Plays episodes that are one completion each."""

    async def check(self, row: Row, sampling: Sampling) -> None:
        await self.text.first_prompt(sampling.wrap(row.prompt))

    async def run(self, row: Row, sampling: Sampling, sampler: Sampler) -> list[PlayedEpisode]:
        wrapped = sampling.wrap(row.prompt)
        tokens = await self.text.first_prompt(wrapped)
        turns = await sampler.generate(sampling.request(tokens, self.text.max_length, sampling.n))
        texts = await self.text.read(turns, sampling.stop)
        # As in TRL, rewards get strings where the dataset holds text, and else messages.
        written = row.text or row.prompt
        chat, images = not isinstance(written, str), images_in(row.prompt)
        played = []
        for turn, said in zip(turns, texts, strict=True):
            trajectory, error = Trajectory(), None
            try:
                trajectory.add(turn, tokens)
            except BrokenTurn as broken:
                error = str(broken)
            prompt = wrapped if chat else written
            completion: Prompt = [said.message] if chat else said.text
            transcript = Transcript(
                prompt, completion, said.text, turn.tokens, turn.version, images=images
            )
            played.append(
                PlayedEpisode(transcript, trajectory.samples(), turn.finish == "length", error)
            )
        return played
