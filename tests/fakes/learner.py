"""A learner whose weights are the record of which rows it has trained on."""

import asyncio
import json

from rljob.api.engine import engine_flags
from rljob.api.wire import Probe
from rljob.core.learner import GpuSplit, Update
from rljob.learner.weights.export import Export
from tests.fakes import model

TOKENS = list(range(1, 12))


class FakeLearner:
    def __init__(self):
        self.steps, self.pending = [], []
        """The rows of each step. A sample's first token is its row."""
        self.samples, self.rates = [], []
        self.finite = True
        self.splits = False
        self._step = []

    def share_gpu(self, spec, commit):
        options = {"kv-cache-memory-bytes": 4000}
        return GpuSplit(0.3, options, engine_flags(spec)) if self.splits else None

    def use_code(self, workspaces):
        pass

    def start(self, spec, commit, checkpoint):
        if checkpoint:
            self.steps = json.loads((checkpoint / "adapter/adapter_model.safetensors").read_text())

    def verification(self, folder):
        adapters = [{"kind": kind} for kind in model.KINDS]
        exports = [Export({}, model.weights(**a), _probe(a["kind"], a, TOKENS)) for a in adapters]
        return _probe("base weights", None, TOKENS), [export.write(folder) for export in exports]

    def accumulate(self, samples):
        self.pending += samples

    def update(self, training, step, last):
        assert step == len(self.steps) + 1
        samples, self.pending = self.pending, []
        self.samples.append(samples)
        self.rates.append(training.learning_rate)
        self._step += [int(sample.tokens[0]) for sample in samples]
        if last:
            self.steps.append(sorted(self._step))
            self._step = []
        metrics = {"mismatchKL": 0.0}
        if any(sample.routing is not None for sample in samples):
            metrics["routingAgreement"] = 1.0
        return Update(self.finite, len(samples), metrics)

    def export(self, folder, check):
        return self.serialise(check).write(folder)

    def serialise(self, check):
        adapter = {"version": len(self.steps), "state": self.steps[-3:]}
        probe = _probe("the trained adapter", adapter, check) if check else None
        return Export({}, model.weights(**adapter), probe)

    def save(self, folder):
        (folder / "adapter").mkdir()
        (folder / "adapter/adapter_config.json").write_text("{}")
        (folder / "adapter/adapter_model.safetensors").write_text(json.dumps(self.steps))


class InProcess:
    """In place of a child process. Clear `awake` to hold its updates back."""

    def __init__(self, target):
        self.target = target
        self.awake = asyncio.Event()
        self.awake.set()

    async def call(self, method, *args):
        await (self.awake.wait() if method.__name__ == "update" else asyncio.sleep(0))
        return getattr(self.target, method.__name__)(*args)

    async def lost(self):
        await asyncio.Event().wait()

    async def close(self):
        pass


def _probe(subject, adapter, tokens):
    logprobs = model.logprobs("right", adapter, tokens)
    return Probe(subject=subject, tokens=tokens, logprobs=logprobs, tolerance=1e-3)
