"""A job's sets of prompts: its dataset or those of its mix, and the held-out ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rljob.api.datasets import Dataset
from rljob.api.spec import Spec
from rljob.core.digest import digest
from rljob.core.errors import JobError, SkipRow
from rljob.core.processes.process import Process
from rljob.core.redact import public_name
from rljob.task.data.files import SUFFIXES, invalid, suffix
from rljob.task.data.loader import Answers, DatasetLoader
from rljob.task.data.rows import Row, Rows
from rljob.task.episodes import EpisodeRunner, Sampling
from rljob.task.rewards.builtin import NEED_ANSWER
from rljob.task.rewards.runner import RewardRunner
from rljob.task.text.client import TokenizerPool

TRIAL_ROWS = 32
ONLY_DATASET = "dataset"
"""The title of the training set of a job without a mix."""
PROMPT_FIELDS = {"source", "config", "revision", "split", "transform", "prompt_column"}
"""The fields of a dataset that say which prompts it has."""


@dataclass(frozen=True)
class Split:
    """A training set or a held-out one, and how it is sampled and scored."""

    title: str
    """What messages call it."""
    rows: Rows
    sampling: Sampling
    rewards: frozenset[str]
    """Those of the spec's that score it. An environment's or an agent's own always does."""
    name: str | None = None
    """Its name in the mix, if it is in one."""

    @property
    def notes(self) -> list[str]:
        return [f"{self.title}: {note}" if self.name else note for note in self.rows.summary.notes]

    def sampled(self, n: int) -> "Split":
        return replace(self, sampling=replace(self.sampling, n=n))

    def scorers(self, runners: Sequence[RewardRunner]) -> list[RewardRunner]:
        return [runner for runner in runners if runner.reward.name in self.rewards]

    async def rendered(self, text: TokenizerPool) -> str:
        """The digest of some rows' tokens, which any change of template would move."""
        seen: list[object] = []
        for row in self.trial_rows():
            try:
                prompt = await text.first_prompt(self.sampling.wrap(row.prompt))
                seen.append([*prompt.tokens.tolist(), *(one.image.digest for one in prompt.images)])
            except SkipRow as skip:
                seen.append(skip.reason)
        return digest(seen)

    async def check(self, episodes: EpisodeRunner, rewards: Sequence[RewardRunner]) -> None:
        """Refuse now what would fail on every row."""
        for runner in self.scorers(rewards):
            try:
                await runner.check(self.rows.summary.names)
            except JobError as error:
                if self.title == ONLY_DATASET:
                    raise
                remedy = f"If this reward is not for the {self.title}, set that set's `rewards`"
                raise JobError(error.reason, f"{error.message}. {remedy}") from None
        for row in self.trial_rows():
            try:
                return await episodes.check(row, self.sampling)
            except SkipRow as skip:
                problem = f"{skip.message}; no other row that was tried works either"
        raise invalid(row.where, problem)

    def trial_rows(self) -> list[Row]:
        """Some rows from all over the set."""
        count = len(self.rows)
        return [self.rows[index] for index in range(0, count, max(1, count // TRIAL_ROWS))]


@dataclass(frozen=True)
class SplitReader:
    """Has the loader write a spec's sets to `folder`."""

    spec: Spec
    loader: Process[DatasetLoader]
    folder: Path

    async def training(self) -> list[Split]:
        """The job's dataset, or those of its mix. A job with no steps may have none."""
        dataset, rollout = self.spec.dataset, self.spec.rollout
        sampling = Sampling(dataset, rollout, rollout.samples_per_prompt, rollout.temperature)
        splits = [await self._read(ONLY_DATASET, sampling)] if dataset.source else []
        for part in dataset.mix or ():
            title, own = f"dataset {part.name}", replace(sampling, dataset=part.over(dataset))
            _refuse_split_of_file(title, own.dataset, splits)
            splits.append(replace(await self._read(title, own, part.rewards), name=part.name))
        return splits

    async def held_out(self, training: list[Split]) -> dict[str, Split]:
        splits = {}
        for one in self.spec.held_out:
            title, dataset = f"evaluation set {one.name}", one.over(self.spec.dataset)
            _refuse_split_of_file(title, dataset, training)
            rollout = self.spec.rollout_of(one)
            sampling = Sampling(dataset, rollout, one.samples_per_prompt, one.temperature)
            splits[one.name] = await self._read(title, sampling, one.rewards, one.max_prompts)
            if any(_same_prompts(dataset, other.sampling.dataset) for other in training):
                rows = splits[one.name].rows
                note = "an evaluation set has the training rows; give it a source or a split"
                rows.summary = replace(rows.summary, notes=(*rows.summary.notes, note))
        return splits

    async def _read(
        self,
        title: str,
        sampling: Sampling,
        rewards: list[str] | None = None,
        limit: int | None = None,
    ) -> Split:
        spec = self.spec
        chosen = [one for one in spec.rewards if rewards is None or one.name in rewards]
        need = [reward.builtin in NEED_ANSWER for reward in chosen]
        only = all(need) and not (spec.environment or spec.agent)
        answers: Answers = "none" if not any(need) else "all" if only else "some"
        path = self.folder / f"rows-{title.replace(' ', '-')}"
        summary = await self.loader.call(DatasetLoader.read, sampling.dataset, path, answers, limit)
        return Split(title, Rows(summary), sampling, frozenset(one.name for one in chosen))


def _same_prompts(one: Dataset, other: Dataset) -> bool:
    return all(getattr(one, name) == getattr(other, name) for name in PROMPT_FIELDS)


def _refuse_split_of_file(title: str, dataset: Dataset, training: list[Split]) -> None:
    """Refuse a set that would read a training file whole, and call it another split."""
    source = public_name(dataset.source or "")
    for other in (split.sampling.dataset for split in training):
        one_file = dataset.source == other.source and suffix(source) in SUFFIXES
        if one_file and dataset.split != other.split:
            problem = f"{source} is one file, with no split {dataset.split}; set its source"
            raise invalid(title, problem)
