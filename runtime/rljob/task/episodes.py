"""Plays the episodes of one row: prompts out, tokens back."""

from dataclasses import dataclass, field
from typing import Protocol

from rljob.api.task import Dataset
from rljob.api.training import Rollout
from rljob.core.types import Request, Sample, Sampler, Tokens
from rljob.task.code.sites import Site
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
        self, prompt: Tokens, max_length: int, n: int, stream: tuple[int, ...] = (), known: int = 0
    ) -> Request:
        room = min(self.rollout.max_tokens, max_length - len(prompt))
        return Request(prompt, n, room, self.temperature, self.stop, stream, routing_from=known)


@dataclass
class PlayedEpisode:
    """An episode that waits for its rewards."""

    transcript: Transcript
    samples: list[Sample]
    truncated: bool
    error: str | None = None
    """Why it cannot be scored."""
    scores: dict[str, Score] = field(default_factory=dict)


class EpisodeRunner(Protocol):
    """A way to play a row's episodes against a sampler: in one turn, or with an environment."""

    async def start(self, sites: list[Site]) -> None:
        """Start any processes that it needs. The first site is this computer."""

    async def check(self, row: Row, sampling: Sampling) -> None:
        """Raise SkipRow if it can tell, without sampling, that the row cannot be played."""

    async def run(self, row: Row, sampling: Sampling, sampler: Sampler) -> list[PlayedEpisode]: ...

    async def close(self) -> None: ...


@dataclass(frozen=True)
class SingleTurn:
    """An `EpisodeRunner` whose episodes are one completion each."""

    text: TokenizerPool

    async def start(self, sites: list[Site]) -> None:
        pass

    async def close(self) -> None:
        pass

    async def check(self, row: Row, sampling: Sampling) -> None:
        await self.text.first_prompt(sampling.wrap(row.prompt))

    async def run(self, row: Row, sampling: Sampling, sampler: Sampler) -> list[PlayedEpisode]:
        wrapped = sampling.wrap(row.prompt)
        tokens = await self.text.first_prompt(wrapped)
        turns = await sampler.generate(sampling.request(tokens, self.text.max_length, sampling.n))
        texts = await self.text.decode([turn.tokens for turn in turns], sampling.stop)
        # As in TRL, rewards get strings where the dataset holds text, and else messages.
        chat = not isinstance(row.prompt, str)
        played = []
        for turn, said in zip(turns, texts, strict=True):
            trajectory, error = Trajectory(), None
            try:
                trajectory.add(turn)
            except BrokenTurn as broken:
                error = str(broken)
            completion: Prompt = [{"role": "assistant", "content": said}] if chat else said
            prompt = wrapped if chat else row.prompt
            transcript = Transcript(prompt, completion, said, turn.tokens, turn.version)
            played.append(
                PlayedEpisode(transcript, trajectory.samples(), turn.finish == "length", error)
            )
        return played
