"""Checkpoints of full weights: whole tensors in shards, so that any number of ranks reads them.

A tensor is named `master/NAME`, `exp_avg/NAME` or `exp_avg_sq/NAME`. The metadata has Adam's step.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rljob.core.errors import JobError, Reason
from rljob.learner import unfinished
from rljob.learner.collectives import Collectives
from rljob.learner.weights.full import FullWeights
from rljob.learner.weights.full_files import ModelShards, write_shard
from rljob.learner.weights.trainable import MASTER, MOMENTS, STEP, State
from rljob.store.layout import MODEL, RANDOM, TRAINING_STATE

log = logging.getLogger(__name__)


class FullCheckpoints:
    """Saves in the background, and restores. Only the rank `writer` touches the files."""

    def __init__(
        self, weights: FullWeights, shards: ModelShards, collectives: Collectives, writer: int
    ) -> None:
        self._weights, self._shards = weights, shards
        self._collectives, self._background = collectives, collectives.on_host()
        self._writer, self._writes = writer, writer == collectives.rank
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._copied = threading.Event()
        self._copied.set()
        self._host: State = {}
        self._thread.submit(self._reserve)

    def save(self, folder: Path, state: State) -> None:
        """Start to save. `state` must not change until `wait_for_copy` has returned."""
        # The host holds one copy at a time. A rank that has failed is out of step with the others.
        if self._saving and (error := self._saving.exception()) and self._collectives.size > 1:
            raise error
        if self._writes:
            folder.mkdir(exist_ok=True)
            unfinished.begin(folder)
        if state[MASTER].is_cuda:
            torch.cuda.synchronize()
        self._copied.clear()
        self._saving = self._thread.submit(self._save, folder, state, torch.get_rng_state())

    def wait_for_copy(self) -> None:
        self._copied.wait()

    def restore(self, folder: Path) -> State:
        """Load the master weights, and return the optimiser's state."""
        weights, problem, step = self._weights, None, 0.0
        files: dict[str, Any] = {}
        if self._writes:
            for path in (folder / TRAINING_STATE).glob("*.safetensors"):
                file: Any = safetensors.safe_open(path, "pt")
                files |= dict.fromkeys(file.keys(), file)
                step = float(file.metadata()[STEP])
            problem = self._difference(files)
        problem, step = self._collectives.broadcast_object((problem, step), self._writer)
        if problem:
            raise JobError(Reason.INVALID_CHECKPOINT, f"Cannot resume: the checkpoint {problem}.")
        state = {moment: torch.empty_like(weights.master) for moment in MOMENTS if step}
        for kind, flat in {MASTER: weights.master, **state}.items():
            for name, part in weights.split(flat).items():
                whole = flat.new_empty(weights.shapes[name])
                if self._writes:
                    whole.copy_(files[key := f"{kind}/{name}"].get_tensor(key))
                self._collectives.broadcast(whole, self._writer)
                part.copy_(weights.own_part(whole))
        weights.refresh()
        random = safetensors.torch.load_file(folder / RANDOM) if self._writes else {}
        torch.set_rng_state(self._collectives.broadcast_object(random, self._writer)["cpu"])
        return state and state | {STEP: torch.tensor(step)}

    def _difference(self, files: dict[str, Any]) -> str | None:
        stored = {
            key.removeprefix(f"{MASTER}/"): file.get_slice(key).get_shape()
            for key, file in files.items()
            if key.startswith(f"{MASTER}/")
        }
        wanted = {name: list(shape) for name, shape in self._weights.shapes.items()}
        for name in sorted(wanted | stored):
            if (theirs := stored.get(name, "absent")) != (ours := wanted.get(name, "absent")):
                return (
                    f"does not fit the model, as {name} is {theirs} there and {ours} here. "
                    "Use the trainer image that wrote it"
                )
        return None

    def _save(self, folder: Path, state: State, random: Tensor) -> None:
        problems: list[Exception] = []

        def on_disk(write: Callable[[], object]) -> None:
            """After a fault the writer goes on taking the others' parts, or they would wait."""
            try:
                if self._writes and not problems:
                    write()
            except Exception as problem:  # safetensors has its own error for a full disk
                problems.append(problem)

        try:
            self._write(folder, self._copy(state), on_disk)
            on_disk(partial(write_shard, {"cpu": random}, folder / RANDOM))
            on_disk(partial(self._shards.complete, folder / MODEL))
        except Exception as problem:
            problems.append(problem)
            raise
        finally:
            if problems:
                log.error("A checkpoint was not written", exc_info=problems[0])
            if self._writes:
                unfinished.end(folder, *problems[:1])

    def _reserve(self) -> None:
        """Take the memory for the state's copy, and keep it. Fresh pages are slow to fill."""
        for name in {MASTER, *MOMENTS} - self._host.keys():
            self._host[name] = torch.zeros(len(self._weights.master))

    def _copy(self, state: State) -> State:
        """Copy the state to the host, beside the next step's passes. The device's is let go."""
        try:
            if state[MASTER].is_cuda:  # Both settings are this thread's own.
                torch.cuda.set_device(state[MASTER].device)
                torch.cuda.set_stream(torch.cuda.Stream())
            self._reserve()
            host = self._host | {STEP: torch.zeros(())}
            return {name: host[name].copy_(state.pop(name)) for name in list(state)}
        finally:
            self._copied.set()

    def _write(
        self, folder: Path, state: State, on_disk: Callable[[Callable[[], object]], None]
    ) -> None:
        weights, shards, step = self._weights, self._shards, str(float(state.pop(STEP, 0)))
        parts = {kind: weights.split(flat) for kind, flat in state.items()}

        def write(number: int, whole: dict[str, Tensor]) -> None:
            names = shards.trained[number]
            served = {name: whole[f"{MASTER}/{name}"].to(weights.dtype) for name in names}
            for name in (TRAINING_STATE, MODEL):
                (folder / name).mkdir(exist_ok=True)
            write_shard(whole, shards.path(folder / TRAINING_STATE, number), step=step)
            write_shard(shards.stored(served), shards.path(folder / MODEL, number))

        for number, names in enumerate(shards.trained):
            whole = {
                f"{kind}/{name}": weights.whole(name, part[name], self._background, self._writer)
                for kind, part in parts.items()
                for name in names
            }
            on_disk(partial(write, number, whole))
