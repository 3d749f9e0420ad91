"""One attempt's hold on the run's folder. Every call blocks: use a thread."""

import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from rljob.api.errors import JobError
from rljob.api.spec import Spec
from rljob.api.status import Status
from rljob.coordinator.context import Superseded
from rljob.core.redact import redact_spec
from rljob.models import hub
from rljob.store.backends import DRAFTS, Backend, open_backend
from rljob.store.checkpoints import Checkpoints, CheckpointState
from rljob.store.identity import ModelOrigin
from rljob.telemetry import highlights

METRICS, OUTCOMES = HISTORY = ("metrics.jsonl", "outcomes.jsonl")
ROLLOUTS, EVALUATION = "rollouts", "evaluation"
ORIGIN, CODE = "run.json", "code.tar"
SPEC, SAMPLES = "spec.json", "samples.jsonl"
EVALUATIONS = "evaluations.jsonl"
"""In the scratch folder only, for trackers."""


def last_attempt(storage: Backend) -> int:
    return max((int(name) for name in storage.names("attempts") if name.isdigit()), default=0)


class RunFolder:
    def __init__(self, location: str, attempt: int, scratch: Path) -> None:
        self.storage = open_backend(location, "storage.url")
        self.checkpoints = Checkpoints(self.storage)
        self._location, self._attempt, self._scratch = location, attempt, scratch
        self.restored = scratch / "restored"
        """The files of the checkpoint that this attempt starts from."""

    def claim(self) -> None:
        try:
            self.check_fence()
            self.storage.write(f"attempts/{self._attempt}", b"")
        except (PermissionError, FileNotFoundError, NotADirectoryError) as problem:
            message = f"cannot write to {self._location}: {problem}"
            raise JobError("InvalidStorage", message) from None
        self.storage.remove(DRAFTS)

    def check_fence(self) -> None:
        if (newest := last_attempt(self.storage)) > self._attempt:
            raise Superseded(f"attempt {newest} has taken over {self._location}")

    def origin(self, spec: Spec, state: CheckpointState | None) -> ModelOrigin:
        """The commit that the run, or the one that it continues, already uses; else today's."""
        recorded = self.storage.read(ORIGIN)
        known = [state.identity.origin] if state else []
        known += [ModelOrigin.model_validate_json(recorded)] if recorded else []
        return next((origin for origin in known if origin.names(spec)), None) or ModelOrigin(
            model=spec.model.name, revision=spec.model.revision, commit=hub.resolve(spec.model)
        )

    def rewind(self, step: int) -> None:
        """Make the history that of the restored checkpoint: later steps will happen again."""
        for name in (*HISTORY, SAMPLES):
            file = self.restored / name
            text = file.read_bytes() if step and file.exists() else b""
            (self._scratch / name).write_bytes(text)
            self.storage.write(name, text)
        (self._scratch / EVALUATIONS).write_bytes(b"")
        for folder in (ROLLOUTS, EVALUATION):
            for name in self.storage.names(folder):
                if (match := re.match(r"step-(\d+)\.", name)) and (
                    not step or int(match[1]) > step
                ):
                    self.storage.remove(f"{folder}/{name}")

    def append(self, lines: dict[str, bytes]) -> None:
        """Add to our own copy of the history, which `flush` and checkpoints are made from."""
        for name, line in lines.items():
            with (self._scratch / name).open("ab") as file:
                file.write(line + b"\n")

    def add_samples(self, step: int, lines: bytes) -> None:
        file = self._scratch / SAMPLES
        file.write_bytes(highlights.recent(file.read_bytes(), step) + lines)

    def flush(self, files: dict[str, bytes]) -> None:
        self.check_fence()
        for name in HISTORY:
            self.storage.extend(name, self._scratch / name)
        self.storage.write(SAMPLES, (self._scratch / SAMPLES).read_bytes())
        for name, data in files.items():
            self.storage.write(name, data)

    def write(self, name: str, data: bytes) -> None:
        self.check_fence()
        self.storage.write(name, data)

    def begin_copy(self, name: str) -> None:
        """Make room for a growing file, which replaces all that is in its top folder."""
        self.check_fence()
        self.storage.remove(name.partition("/")[0])
        self.storage.write(name, b"")

    def extend_copy(self, name: str, file: Path) -> None:
        self.check_fence()
        self.storage.extend(name, file)

    def write_status(self, status: Status) -> None:
        self.write("status.json", status.model_dump_json(exclude_none=True, indent=1).encode())

    def write_spec(self, spec: Spec) -> None:
        self.write(SPEC, json.dumps(redact_spec(spec), indent=1).encode())

    def save(self, folder: Path, state: CheckpointState) -> None:
        """Complete the learner's files in `folder` to a checkpoint."""
        self.check_fence()
        for name in (*HISTORY, SAMPLES):
            shutil.copyfile(self._scratch / name, folder / name)
        self.checkpoints.save(folder, state, self._attempt)

    def prune(self, keep: int, also_steps: Collection[int]) -> None:
        self.check_fence()
        self.checkpoints.prune(keep, also_steps, self._attempt)

    def finish(self, folder: Path) -> None:
        """Publish the adapter among the learner's files as the run's result."""
        self.flush({})
        self.storage.put_folder("adapter", folder / "adapter", last="adapter_config.json")


def step_file(folder: str, step: int, suffix: str) -> str:
    return f"{folder}/step-{step:06}.{suffix}"
