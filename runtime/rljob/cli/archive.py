"""The manifest's folder, as the archive that `submit` ships."""

import gzip
import hashlib
import io
import os
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from rljob.api.errors import JobError
from rljob.api.manifest import ARCHIVE
from rljob.api.spec import Spec
from rljob.task.formats import SUFFIXES, suffix

IGNORE_FILE = ".rljobignore"
MOST_BYTES = (1 << 20) - len(ARCHIVE)
"""A ConfigMap's limit."""
MOST_UNPACKED_BYTES = 64 << 20
CLUTTER = GitIgnoreSpec.from_lines(
    """.* *~ *.log *.pyc nohup.out __pycache__/ *.egg-info/ node_modules/ wandb/ mlruns/""".split()  # noqa: SIM905
)
OUTPUTS = ("run.json", ".lock", "pyvenv.cfg", "conda-meta", "adapter_config.json")
"""What marks the folder of a run, an installed Python or an adapter."""
OURS = re.compile(rb"^\W*kind\W+RLJob\b|name=\"generator\" content=\"rljob", re.MULTILINE)
"""Manifests and reports. They change while a job's code does not."""
SECRET_NAMES = GitIgnoreSpec.from_lines(
    """*.env *.key *.p12 *.pem *.pfx *kubeconfig* id_rsa* id_ecdsa* id_ed25519* credentials*
    secret secrets secret.* secrets.* token token.* *_token *_token.* *api_key* !*.py""".split()  # noqa: SIM905
)
SECRET_TEXT = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----|^kind: (Secret|Config)\s*$|\bhf_[A-Za-z0-9]{34}\b"
    rb"|\bAKIA[A-Z0-9]{16}\b|\bgh[pos]_[A-Za-z0-9]{36}\b|\bsk-(proj-|ant-)[\w-]{40}",
    re.MULTILINE,
)


@dataclass
class Archive:
    data: bytes = b""
    digest: str = ""
    """Of the files' names, modes and contents, whatever compressed them."""
    files: dict[str, Path] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    """What was left out as a likely secret."""


def pack(spec: Spec, manifest: Path) -> Archive | None:
    """None if the job uses nothing that is in its folder."""
    folder = manifest.absolute().parent
    data, modules = _data(spec), _modules(spec, folder)
    wanted = [name for name in (*data, *_requirements(spec)) if (folder / name).exists()] + modules
    if wanted or not (spec.code and spec.code.config_map):
        for name in data:
            if suffix(name) in SUFFIXES and not (folder / name).exists():
                raise JobError("InvalidDataset", f"there is no file {name} in {folder}")
    if not wanted:
        return None
    archive = Archive()
    for name, path in _Chooser(folder, manifest.name, data, archive.secrets).walk():
        archive.files[name] = path
    for name in wanted:
        if name != "." and not any(f"{file}/".startswith(f"{name}/") for file in archive.files):
            raise JobError("InvalidCode", f"the job needs {name}, but {_why_not(name, archive)}")
    if sum(path.stat().st_size for path in archive.files.values()) <= MOST_UNPACKED_BYTES:
        plain = _tar(archive.files)
        archive.data = gzip.compress(plain, mtime=0)
        archive.digest = hashlib.sha256(plain).hexdigest()[:12]
    if not 0 < len(archive.data) <= MOST_BYTES:
        sizes = sorted((path.stat().st_size, name) for name, path in archive.files.items())
        largest = ", ".join(f"{name} ({size(count)})" for count, name in sizes[:-6:-1])
        raise JobError(
            "InvalidCode",
            f"{folder} is too big for a ConfigMap, which holds 1 MiB after compression. Its "
            f"largest files are {largest}. Upload an archive and name it in code.url, or list "
            f"what the job does not need in {IGNORE_FILE}",
        )
    return archive


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'bytes' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def _why_not(name: str, archive: Archive) -> str:
    if name.startswith(".."):
        return "it lies outside the manifest's folder"
    why = "looks like it holds a secret" if name in archive.secrets else "is left out"
    return f"it {why}. To ship it all the same, put `!{name}` in {IGNORE_FILE}"


def _data(spec: Spec) -> list[str]:
    """The sources that could be paths in the folder."""
    held_out = spec.evaluation.datasets if spec.evaluation else []
    sources = (spec.dataset.source, *(one.source for one in held_out if one.source))
    return [os.path.normpath(one) for one in sources if "://" not in one and one[0] not in "/~"]


def _requirements(spec: Spec) -> list[str]:
    given = spec.code.requirements if spec.code else []
    return [os.path.normpath(one) for one in given if one[0] == "." or one.endswith(".whl")]


def _modules(spec: Spec, folder: Path) -> list[str]:
    """The files in the folder that the spec's functions come from."""
    functions = [
        spec.dataset.transform,
        spec.environment and spec.environment.factory,
        *(reward.function for reward in spec.rewards),
        *(one.transform for one in (spec.evaluation.datasets if spec.evaluation else ())),
    ]
    paths = (one.partition(":")[0].replace(".", "/") for one in functions if one)
    files = (file for path in paths for file in (f"{path}.py", f"{path}/__init__.py"))
    return [file for file in files if (folder / file).is_file()]


class _Chooser:
    def __init__(self, root: Path, manifest: str, data: list[str], secrets: list[str]) -> None:
        self._root, self._manifest, self._data, self._secrets = root, manifest, data, secrets
        own = root / IGNORE_FILE
        try:
            self._own = GitIgnoreSpec.from_lines(
                own.read_text().splitlines() if own.exists() else ()
            )
        except ValueError as problem:
            raise JobError("InvalidCode", f"{own}: {problem}") from None

    def walk(self, prefix: str = "") -> Iterator[tuple[str, Path]]:
        """Links are followed, as a local run would follow them, but never in a circle."""
        folder = self._root / prefix
        for path in sorted(folder.iterdir()):
            name = prefix + path.name + ("/" if path.is_dir() else "")
            if not (path.is_dir() or path.is_file()) or not self._takes(name, path):
                continue
            if path.is_file():
                yield name, path
            elif path.resolve() not in {above.resolve() for above in path.parents}:
                yield from self.walk(name)

    def _takes(self, name: str, path: Path) -> bool:
        if (ignored := self._own.check_file(name).include) is not None:
            return not ignored
        if any(f"{source}/".startswith(f"{name.rstrip('/')}/") for source in self._data):
            return True
        if name == self._manifest or CLUTTER.match_file(name):
            return False
        if path.is_dir():
            is_model = (path / "config.json").exists() and any(path.glob("*.safetensors"))
            return not is_model and not any((path / mark).exists() for mark in OUTPUTS)
        with path.open("rb") as file:
            head = file.read(1 << 16)
        if path.suffix in (".yaml", ".yml", ".json", ".html") and OURS.search(head):
            return False
        is_data = any(name.startswith(f"{source}/") for source in self._data)
        if not is_data and (SECRET_NAMES.match_file(name.lower()) or SECRET_TEXT.search(head)):
            self._secrets.append(name)
            return False
        return True


def _tar(files: dict[str, Path]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, path in files.items():
            content, entry = path.read_bytes(), tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755 if path.stat().st_mode & 0o100 else 0o644
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
