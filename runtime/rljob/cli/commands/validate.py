"""`rljob validate`: tries a job's data and code the way a run would, with no model weights."""

import asyncio
import os
import statistics
import tempfile
import textwrap
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rljob.api.manifest import load
from rljob.api.spec import Spec
from rljob.core.errors import JobError, Reason, SkipRow
from rljob.core.text import plain
from rljob.core.types import Episode, Request, Tokens, Transition
from rljob.models import families, hub
from rljob.task.task import Split, Task

ROWS_MEASURED = 2000
ROWS_SCORED = 3
WRONG_ANSWER = "I do not know."


class ScriptedSampler:
    """A sampler that gives these completions in turn."""

    def __init__(self, completions: list[Tokens]) -> None:
        self._completions = completions
        self.prompts: list[Tokens] = []

    async def generate(self, request: Request) -> list[Transition]:
        self.prompts.append(request.prompt)
        first = request.stream[0] if request.stream else 0
        chosen = [self._completions[(first + i) % len(self._completions)] for i in range(request.n)]
        return [
            Transition(request.prompt, tokens, np.zeros(len(tokens), np.float32), 0, "stop")
            for tokens in chosen
        ]


def validate(manifest: Path) -> None:
    job = load(manifest)
    spec = job.spec
    _say(f"manifest: {job.metadata.name} is a valid RLJob")
    _check_tracker(spec)
    os.environ.update({item.name: item.value for item in spec.env if item.value is not None})
    commit = hub.resolve(spec.model)
    families.check(spec, hub.read_config(spec.model, commit))
    _say(f"model: {spec.model.name}" + (f" at {commit[:12]}" if commit else ""))
    with tempfile.TemporaryDirectory(prefix="rljob-") as scratch:
        asyncio.run(
            _try_task(_without_secret_rewards(spec), manifest.parent, commit, Path(scratch))
        )
    _say("OK")


def _check_tracker(spec: Spec) -> None:
    """Warn if MLflow has no address, which a pod template, the chart or the shell may yet set."""
    mlflow = spec.output.trackers.mlflow
    in_env = any(item.name == "MLFLOW_TRACKING_URI" for item in spec.env)
    if mlflow and not (mlflow.tracking_uri or in_env):
        _say("warning: output.trackers.mlflow needs trackingURI, or MLFLOW_TRACKING_URI in env")


def _without_secret_rewards(spec: Spec) -> Spec:
    """Drop the rewards whose key comes from a Secret, which only the cluster has."""
    away = {item.name for item in spec.env} - os.environ.keys()
    for reward in spec.rewards:
        if reward.key_variable in away:
            _say(f"warning: reward {reward.name} is not tried, as {reward.key_variable} is not set")
    kept = [r.model_copy(update={"retries": 0}) for r in spec.rewards if r.key_variable not in away]
    return spec.model_copy(update={"rewards": kept})


async def _try_task(spec: Spec, folder: Path, commit: str | None, scratch: Path) -> None:
    task = await Task.start(spec, folder=folder, archive=None, commit=commit, scratch=scratch)
    try:
        held_out = {f"evaluation set {name}": split for name, split in task.held_out.items()}
        for title, split in {"dataset": task.training, **held_out}.items():
            _say(f"\n{title}: {len(split.rows)} rows; {', '.join(split.rows.summary.names)}")
            for note in split.rows.summary.notes:
                _say(f"  warning: {note}")
            usable = await _measure(spec, task, split)
            indices = usable[: ROWS_SCORED if split is task.training else 1]
            trials = await _score(task, split, indices, extracted=False)
            if any(reward.extract for reward in spec.rewards):
                _say("  and as if `extract` had found these texts:")
                trials = await _score(task, split, indices, extracted=True)
            _review(trials)
    finally:
        await task.close()


async def _measure(spec: Spec, task: Task, split: Split) -> list[int]:
    """Report the lengths of the prompts. Returns rows that fit."""
    count = len(split.rows)
    indices = range(0, count, -(-count // ROWS_MEASURED))
    lengths, skipped = {}, []
    for index in indices:
        row = split.rows[index]
        try:
            lengths[index] = len(await task.text.first_prompt(split.sampling.wrap(row.prompt)))
        except SkipRow as skip:
            skipped.append(f"{row.where}: {skip.message}")
    if not lengths:
        raise JobError(Reason.INVALID_DATASET, f"no row that was tried works. {skipped[0]}")
    limit, wanted = spec.model.max_length, spec.rollout.max_tokens
    among = "all rows" if len(indices) == count else f"{len(indices)} evenly spread rows"
    _say(
        f"  prompt tokens, over {among}: median {statistics.median_low(lengths.values())}, "
        f"longest that fits {max(lengths.values())}; model.maxLength is {limit}"
    )
    if skipped:
        _say(f"  warning: {len(skipped)} of them will be skipped, such as {skipped[0]}")
    if tight := [index for index, length in lengths.items() if length + wanted > limit]:
        _say(
            f"  warning: {len(tight)} of them leave less room than rollout.maxTokens ({wanted}), "
            f"such as {split.rows[tight[0]].where}"
        )
    return list(lengths)


async def _score(
    task: Task, split: Split, indices: Iterable[int], *, extracted: bool
) -> list[list[Episode]]:
    """Run the rewards on each row's own answer, and on a wrong one."""
    trials, faults = [], []
    for index in indices:
        row = split.rows[index]
        answer = row.answer[0] if isinstance(row.answer, list) else row.answer
        texts = ["42" if answer is None else str(answer), WRONG_ANSWER]
        sampler = ScriptedSampler([await task.text.render(text) for text in texts])
        try:
            group = await task.play(split.sampled(2), index, sampler, extracted=extracted)
        except SkipRow as skip:
            _say(f"  warning: this row will be skipped: {skip.message}")
            continue
        _say(f"  {row.where}:")
        if sampler.prompts and not extracted:
            _say(textwrap.indent(_clip(await task.text.show(sampler.prompts[0]), 800), "    | "))
        for text, episode in zip(texts, group.episodes, strict=True):
            if episode.unreachable:
                _say(f"    warning: from this computer, {episode.error}")
            elif episode.error:
                given = "the extracted text" if extracted else "the completion"
                faults.append(f"{row.where}, given {given} {_clip(text, 60)!r}: {episode.error}")
                if not extracted:
                    raise JobError(Reason.INVALID_REWARD, faults[0])
                _say(f"    warning: {episode.error}")
            parts = ", ".join(f"{name} {value:.3g}" for name, value in episode.rewards.items())
            reward = "nothing" if episode.reward is None else f"{episode.reward:.3g} ({parts})"
            _say(f"    {_clip(text, 60)!r} scores {reward}")
        trials.append(group.episodes)
    # A reward may count on the form that its pattern lets through, but must score something.
    if faults and len(faults) == sum(map(len, trials)):
        raise JobError(Reason.INVALID_REWARD, faults[0])
    return trials


def _review(trials: list[list[Episode]]) -> None:
    if all(right.reward is None and wrong.reward is None for right, wrong in trials):
        _say("  warning: no reward applied to any of these; such samples are not trained on")
    elif all(right.reward == wrong.reward for right, wrong in trials):
        _say("  warning: both texts score alike; a model learns only where rewards differ")


def _clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"


def _say(text: str) -> None:
    print(plain(text))
