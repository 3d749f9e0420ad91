"""What `eval` and `continue` make a new job from: a run, or a manifest."""

import base64
import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from rljob.api import manifest as manifests
from rljob.api.base import ADMITTED
from rljob.api.manifest import ARCHIVE, GROUP
from rljob.api.spec import Spec
from rljob.cli import archive as archives
from rljob.cli.checks.origins import check_origins
from rljob.cli.cluster import inventory
from rljob.cli.cluster.kubectl import Cluster, Object
from rljob.cli.overrides import override_job
from rljob.cli.results.weights import best_step
from rljob.cli.selection import Shipment
from rljob.cli.sources import ClaimSource, RunSource, find_run, source_of
from rljob.cli.train.submit import in_namespace
from rljob.core.errors import JobError, Reason
from rljob.core.retry import retrying
from rljob.store import layout
from rljob.store.identity import ModelOrigin, no_checkpoint
from rljob.store.mirror import FETCH_CHECKPOINTS, is_fetched
from rljob.task.code.unpack import unpack
from rljob.task.data.files import SUFFIXES, suffix

OF_ONE_JOB = (f"{GROUP}/", "app.kubernetes.io/", "argocd.argoproj.io/", "helm.sh/")
"""Labels that say who manages a job. A new job gets the others, such as that of its queue."""


class Origin(Protocol):
    name: str
    cluster: Cluster
    metadata: Object
    """That of the new job, but for its name."""
    others: list[Object]
    """The objects that are applied with it."""
    is_redacted: bool
    """Whether `spec` lacks its secrets."""

    @property
    def spec(self) -> Spec: ...

    @property
    def project(self) -> Path | None:
        """The manifest's folder, if it is on this computer."""

    def code_here(self, spec: Spec) -> Path:
        """A folder with the files that this new spec needs, to run on this computer."""

    def code_to_ship(self, spec: Spec, added: Collection[str]) -> Shipment | None:
        """The same files by name, apart from those `added`. None leaves `spec.code` as it is."""


class ManifestOrigin:
    is_redacted = False

    def __init__(self, path: Path, cluster: Cluster) -> None:
        body, self.others = manifests.read_unchecked(path)
        job, _ = override_job(body, [], path)
        self.name, self.spec, self.metadata = job.metadata.name, job.spec, body["metadata"]
        self.project, self._path = path.absolute().parent, path
        self.cluster = in_namespace(cluster, job.metadata.namespace)

    def code_here(self, spec: Spec) -> Path:
        return self.project

    def code_to_ship(self, spec: Spec, added: Collection[str]) -> Shipment | None:
        code, brings_code = spec.code, archives.brings_code(spec, self.others)
        archive = None if brings_code else archives.pack(spec, self._path, added)
        check_origins(spec, self.project, self.cluster, shipped=bool(archive))
        if archive:
            return archive.selection
        return None if code and (code.url or code.config_map) else Shipment()


class RunOrigin:
    """A run. If it has an RLJob or a record of one, its folder is read only for the rest."""

    def __init__(
        self, source: RunSource, cluster: Cluster, files: Path | None, scratch: Path
    ) -> None:
        self.source, self.cluster, self.status = source, cluster, source.status()
        self.job = source.job if isinstance(source, ClaimSource) else None
        self.location = source.location
        if self.job and self.status.output:
            self.location = self.status.output.location
        self.is_local = not self.job and "://" not in self.location
        self.is_redacted, self.name = not self.job or self.job.gone, source.name
        if not (self.job or self.is_local):  # its folder is named for the job and its UID
            self.name = re.sub(r"-[0-9a-f]{8}$", "", source.name)
        labels = self.job.metadata.get("labels", {}) if self.job else {}
        own = {key: value for key, value in labels.items() if not key.startswith(OF_ONE_JOB)}
        self.metadata: Object = {"labels": own} if own else {}
        self.others: list[Object] = []
        self._files, self._scratch = files, scratch

    @cached_property
    def spec(self) -> Spec:
        try:
            if self.job:
                return Spec.model_validate(self.job.body["spec"], context=ADMITTED)
            if text := self._read(layout.SPEC):
                return Spec.model_validate_json(text, context=ADMITTED)
            problem = "is missing"
        except ValidationError as error:
            at = ".".join(map(str, (first := error.errors()[0])["loc"]))
            problem = f"is damaged, or needs a newer rljob command ({at}: {first['msg']})"
        raise JobError(Reason.INVALID_RUN, f"the spec of {self.name} {problem}")

    @cached_property
    def project(self) -> Path | None:
        if self._files or not self.is_local:
            return self._files
        recorded = Path(os.fsdecode(self._read(layout.PROJECT) or b""))
        return recorded if recorded.is_absolute() and recorded.is_dir() else None

    def step_of(self, checkpoint: str) -> int:
        """The step of the `newest` or `best` checkpoint, or a step that is known to have one."""
        saved = self.status.checkpoint
        step = None if checkpoint in ("newest", "best") else int(checkpoint)
        step = best_step(self.status) if checkpoint == "best" else step
        if self.job and saved and step in (None, saved.step, saved.best_step):
            return saved.step if step is None else step
        steps = self._steps() if saved or not self.job else []
        if saved and self.is_local and is_fetched(Path(self.location)):
            wanted = saved.step if step is None else step
            is_stale = not steps or steps[-1] < saved.step
            if wanted not in steps and (is_stale or wanted == saved.best_step):
                problem = f"{self.name} is a copy that lacks the checkpoint of step {wanted}"
                raise JobError(Reason.INVALID_CHECKPOINT, f"{problem}. {FETCH_CHECKPOINTS}")
        if not steps:
            message = f"{self.name} has no checkpoint{'' if self.status.finished else ' yet'}"
            raise JobError(Reason.NO_RESULTS, message)
        if step is None:
            return steps[-1]
        if step not in steps:
            raise JobError(Reason.INVALID_CHECKPOINT, no_checkpoint(step, set(steps)))
        return step

    def resumed(self, checkpoint: str) -> Spec:
        """Its spec for a new job that starts from this checkpoint, and so needs no other start."""
        step, spec = self.step_of(checkpoint), self.spec
        # The newest is left for the trainer to find, as a live run may prune it meanwhile.
        start = {"resume_from": self.location, "resume_step": step}
        start |= {"resume_step": None} if checkpoint == "newest" else {}
        lora = spec.lora.model_copy(update={"init_from": None})
        saving = spec.checkpoint.model_copy(update=start)
        return spec.model_copy(update={"checkpoint": saving, "lora": lora, "suspend": False})

    def commit(self) -> str | None:
        """That of its base model, once it has started."""
        if self.job and not self.status.checkpoint:
            return None
        with contextlib.suppress(ValidationError):
            return ModelOrigin.model_validate_json(self._read(layout.ORIGIN) or "").commit
        return None

    def code_here(self, spec: Spec) -> Path:
        from rljob.task.code.archive import link_the_rest

        folder, _ = self._own_code()
        if self.project:
            link_the_rest(self.project, folder)
        self._require(spec, lambda name: (folder / name).exists())
        return folder

    def code_to_ship(self, spec: Spec, added: Collection[str]) -> Shipment | None:
        if spec.code and (spec.code.url or spec.code.config_map not in (None, self._config_map)):
            return None
        folder, vetted = self._own_code()
        shipment = archives.select_recorded(spec, folder, self.project, vetted)
        self._require(spec, lambda name: name in shipment.files or name in added)
        return shipment

    @property
    def _config_map(self) -> str | None:
        return self.spec.code.config_map if self.spec.code else None

    def _own_code(self) -> tuple[Path, dict[str, Path]]:
        """Unpack the files that it began with. `code.tar` has them, but for large ones.

        Returns their folder, and by name those that its ConfigMap has.
        """
        folder, name = self._scratch / "code", self._config_map
        shipped = self.cluster.get("configmaps", name) if self.job and name else None
        folder.mkdir()
        if shipped:
            _unpack_config_map(shipped, folder)
        vetted = {
            str(one.relative_to(folder)): one for one in sorted(folder.rglob("*")) if one.is_file()
        }
        is_whole = self.job and (not name or (shipped and shipped.get("immutable")))
        has_started = not self.job or self.status.attempt
        if not is_whole and has_started and (recorded := self._read(layout.CODE)):
            _unpack_over(recorded, folder, f"{layout.CODE} of {self.name}")
        return folder, vetted

    def _require(self, spec: Spec, has: Callable[[str], bool]) -> None:
        for name in () if spec.code and spec.code.url else archives.data_paths(spec):
            if suffix(name) not in SUFFIXES or has(name):
                continue
            problem = f"there is no file {name}, here or among the files of {self.name}"
            if name in archives.data_paths(self.spec):
                problem = (
                    f"{self.name} has no copy of {name}, as a run keeps no data file over 1 MiB. "
                    "Name the folder that has it with --files"
                )
            raise JobError(Reason.INVALID_DATASET, problem)

    @retrying(tries=2)  # its trainer may have ended just now
    def _read(self, name: str) -> bytes | None:
        with self.source.reading() as folder:
            return folder.read(name)

    @retrying(tries=2)
    def _steps(self) -> list[int]:
        """Those of its whole checkpoints, of which the last is the one that a resume takes."""
        with self.source.reading() as folder:
            entries = layout.CheckpointId.among(folder.stamps(layout.CHECKPOINTS))
            return [one.step for one in entries if layout.MANIFEST in folder.stamps(one.path)]


@contextlib.contextmanager
def open_origin(
    run: str, cluster: Cluster, image: str | None, files: Path | None, *, here: bool
) -> Iterator[RunOrigin]:
    """Open the run that the user named. A folder is taken for its RLJob, if that still exists.

    `here` says that the new run is to be on this computer.
    """
    if files and not files.is_dir():
        raise JobError(Reason.INVALID_CODE, f"--files: there is no folder {files}")
    source = find_run(run, cluster, image)
    if here and isinstance(source, ClaimSource):
        raise JobError(
            Reason.INVALID_OUTPUT,
            f"--output runs on this computer, which cannot open {source.name} on the cluster. "
            "Leave it out, or first copy the run with `fetch --with checkpoints`",
        )
    if "://" in source.location and not here:
        jobs = (one for one in inventory.cluster_runs(cluster) if one.job)
        if own := next((one for one in jobs if one.location == source.location), None):
            source = source_of(own, cluster, image)
    with contextlib.closing(source), tempfile.TemporaryDirectory(prefix="rljob-") as scratch:
        yield RunOrigin(source, cluster, files and files.absolute(), Path(scratch))


def _unpack_config_map(config_map: Object, folder: Path) -> None:
    files = {key: text.encode() for key, text in config_map.get("data", {}).items()}
    files |= {key: base64.b64decode(data) for key, data in config_map.get("binaryData", {}).items()}
    if ARCHIVE in files:
        _unpack_over(files[ARCHIVE], folder, f"code.configMap: {ARCHIVE}")
    else:
        for name, content in files.items():
            (folder / name).write_bytes(content)


def _unpack_over(archive: bytes, folder: Path, subject: str) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (file := Path(scratch, "archive")).write_bytes(archive)
        shutil.copytree(unpack(file, Path(scratch, "files"), subject), folder, dirs_exist_ok=True)
