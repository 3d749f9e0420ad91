"""Numbered prompts with no tokenizer. Tests replace `reward` and `before_scoring`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from rljob.core.bundle import write_tar
from rljob.core.types import Episode, Group, Request, Sample
from rljob.core.workspace import Workspace
from rljob.task.code.archive import RecordedCode

ARCHIVE = write_tar([("rewards.py", b"# the user's code\n" * 100, False)])


class FakeTask:
    def __init__(self, rows=20):
        self.rows, self.code = rows, RecordedCode(ARCHIVE, [], {})
        self.stop, self.notes, self.agent = (), [], None
        self.started_with = self.demonstrations = None
        self.workspaces = [Workspace(Path("/code"), Path("/packages"))]
        self.mix = {}

    def set_mix(self, **sizes):
        """Give it several datasets. `prompt` and `reward` get a row's number among all of them."""
        self.mix, self.rows = {}, 0
        for name, size in sizes.items():
            self.mix[name] = range(self.rows, self.rows + size)
            self.rows += size

    def rows_like(self, row):
        return self._find(row)[1]

    def _find(self, row):
        found = ((name, rows) for name, rows in self.mix.items() if row in rows)
        return next(found, (None, range(self.rows)))

    @property
    def fingerprint(self):
        return f"{self.mix or self.rows} rows"

    async def digests(self):
        return {"the dataset": self.fingerprint} | self.code.digests

    async def start(self, spec, *, archive, **_):
        self.spec, self.started_with = spec, archive
        names = [part.name for part in spec.dataset.mix or ()]
        if not names:
            self.mix = {}
        elif set(names) != self.mix.keys():
            self.set_mix(**dict.fromkeys(names, 10))
        return self

    def prompt(self, row):
        return [row, 1, 2]

    def reward(self, row, tokens):
        return int(tokens[0]) % 1000 / 1000

    async def before_scoring(self, row):
        pass

    async def rollout(self, row, policy):
        rollout = self.spec.rollout
        group = await self._group(row, policy, rollout.samples_per_prompt, rollout.temperature)
        name, rows = self._find(row)
        return replace(group, row=row - rows.start, dataset=name)

    def evaluation_rows(self, name):
        return 5

    async def evaluate(self, name, row, policy):
        (one,) = (one for one in self.spec.evaluation.datasets if one.name == name)
        return await self._group(500 + row, policy, one.samples_per_prompt, one.temperature)

    async def close(self):
        pass

    async def _group(self, row, policy, n, temperature):
        prompt = np.array(self.prompt(row), np.int32)
        request = Request(prompt, n, self.spec.rollout.max_tokens, temperature, self.stop)
        turns = await policy.generate(request)
        await self.before_scoring(row)
        return Group(row, f"prompt {row}", [self._episode(row, turn) for turn in turns])

    def _episode(self, row, turn):
        tokens = np.concatenate([turn.prompt, turn.tokens])
        logprobs = np.concatenate([np.zeros(len(turn.prompt), np.float32), turn.logprobs])
        sample = Sample(tokens, np.arange(len(tokens)) >= len(turn.prompt), logprobs, turn.routing)
        try:
            reward, error = self.reward(row, turn.tokens), None
        except RuntimeError as problem:
            reward, error = None, str(problem)
        truncated = turn.finish == "length"
        return Episode([sample], turn.version, truncated, turn.tokens.tolist(), reward, error=error)
