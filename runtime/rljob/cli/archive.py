"""The manifest's folder, as the archive that `submit` ships."""

import gzip
import hashlib
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob.api import limits
from rljob.api.manifest import ARCHIVE
from rljob.api.spec import Spec
from rljob.cli.selection import IGNORE_FILE, Selection, Shipment
from rljob.core.bundle import adapter_folder, datasets, functions, write_tar
from rljob.core.errors import JobError, Reason
from rljob.core.text import size
from rljob.store.layout import ADAPTER_FILES, ADAPTER_WEIGHTS
from rljob.task.data.files import SUFFIXES, suffix

MOST_BYTES = limits.SUBMIT_PACKED_BYTES - len(ARCHIVE)


@dataclass(frozen=True)
class Archive:
    """A gzipped tar archive of the selected files."""

    data: bytes
    digest: str
    """A hash of the files' names, modes and contents, whatever compressed them."""
    selection: Selection


def brings_code(spec: Spec, others: Sequence[Mapping[str, Any]]) -> bool:
    """Whether the job's files are at a URL, or in a ConfigMap among the manifest's `others`."""
    named = [(one.get("kind"), (one.get("metadata") or {}).get("name")) for one in others]
    return bool(spec.code and (spec.code.url or ("ConfigMap", spec.code.config_map) in named))


def pack(spec: Spec, manifest: Path, elsewhere: Collection[str] = ()) -> Archive | None:
    """Pack the manifest's folder. None means that the job uses nothing in it.

    `elsewhere` names datasets that the caller adds.
    """
    folder = manifest.absolute().parent
    data, adapter = [name for name in data_paths(spec) if name not in elsewhere], _adapter(spec)
    wanted = _wanted(spec, folder, data)
    if wanted or not (spec.code and spec.code.config_map):
        for name in data:
            if suffix(name) in SUFFIXES and not (folder / name).exists():
                raise JobError(Reason.INVALID_DATASET, f"there is no file {name} in {folder}")
        for name in adapter:
            if not (folder / name).is_file():
                message = f"lora.initFrom: there is no file {name} in {folder}"
                raise JobError(Reason.INVALID_LORA, message)
    if not wanted:
        return None
    selection = Selection(folder, manifest.name, data + adapter)
    _require(wanted, selection, IGNORE_FILE)
    files = selection.files
    if packed := compress(files):
        return Archive(*packed, selection)
    sizes = sorted((path.stat().st_size, name) for name, path in files.items())
    largest = ", ".join(f"{name} ({size(count)})" for count, name in sizes[:-6:-1])
    raise JobError(
        Reason.INVALID_CODE,
        f"{folder} is too big for a ConfigMap, which holds 1 MiB after compression. Its largest "
        f"files are {largest}. {_remedy(spec, manifest, sizes[-1][1])}",
    )


def select_recorded(
    spec: Spec, copy: Path, project: Path | None, vetted: Mapping[str, Path]
) -> Shipment:
    """What to ship of a run's copy of its files, over those of its project and by its rules.

    `vetted` are the files that a ConfigMap holds already.
    """
    data = data_paths(spec) + _adapter(spec)
    shipment = Selection(project, "", data) if project else Shipment()
    shipment |= Selection(copy, "", data, rules=project) | Shipment(dict(vetted))
    rules = f"the {IGNORE_FILE} of a folder that you name with --files"
    _require(_wanted(spec, copy, data), shipment, str(project / IGNORE_FILE) if project else rules)
    return shipment


def compress(files: Mapping[str, Path]) -> tuple[bytes, str] | None:
    """The data and the digest of these files' archive, or None if no ConfigMap would hold it."""
    if sum(path.stat().st_size for path in files.values()) > limits.SUBMIT_BYTES:
        return None
    plain = write_tar(
        (name, path.read_bytes(), bool(path.stat().st_mode & 0o100)) for name, path in files.items()
    )
    packed = gzip.compress(plain, mtime=0)
    return (packed, hashlib.sha256(plain).hexdigest()[:12]) if len(packed) <= MOST_BYTES else None


def _remedy(spec: Spec, manifest: Path, largest: str) -> str:
    """What to do about a folder that is too big, given its largest file."""
    if (adapter := adapter_folder(spec)) and Path(largest) == Path(adapter, ADAPTER_WEIGHTS):
        upload = f"kubectl rljob upload {shlex.quote(str(manifest.parent / adapter))}"
        return (
            f"Put the adapter on a claim with `{upload} pvc://my-adapter/adapter --create`, and "
            "name that place in lora.initFrom"
        )
    return (
        "Upload an archive and name it in code.url, or list what the job does not need in "
        f"{IGNORE_FILE}"
    )


def _wanted(spec: Spec, folder: Path, data: list[str]) -> list[str]:
    """What the spec names in the folder."""
    named = (*data, *_adapter(spec), *_requirements(spec))
    return [name for name in named if (folder / name).exists()] + _modules(spec, folder)


def _require(wanted: list[str], shipment: Shipment, rules: str) -> None:
    for name in wanted:
        if name == "." or any(f"{file}/".startswith(f"{name}/") for file in shipment.files):
            continue
        why = "looks like it holds a secret" if name in shipment.secrets else "is left out"
        why += f". To ship it all the same, put `!{name}` in {rules}"
        if name.startswith(".."):
            why = "lies outside the manifest's folder"
        raise JobError(Reason.INVALID_CODE, f"the job needs {name}, but it {why}")


def data_paths(spec: Spec) -> list[str]:
    """The sources that could be paths in the folder."""
    sources = dict.fromkeys(dataset.source for dataset in datasets(spec) if dataset.source)
    return [os.path.normpath(one) for one in sources if "://" not in one and one[0] not in "/~"]


def _adapter(spec: Spec) -> list[str]:
    """The files of the adapter that the job starts from, if that is among its own."""
    folder = adapter_folder(spec)
    return [str(Path(folder, name)) for name in ADAPTER_FILES] if folder else []


def _requirements(spec: Spec) -> list[str]:
    given = [one for part in (spec.code, spec.agent) if part for one in part.requirements]
    return [os.path.normpath(one) for one in given if one[0] == "." or one.endswith(".whl")]


def _modules(spec: Spec, folder: Path) -> list[str]:
    """The files in the folder that the spec's functions come from, or that its command names."""
    paths = (one.partition(":")[0].replace(".", "/") for one in functions(spec))
    files = [file for path in paths for file in (f"{path}.py", f"{path}/__init__.py")]
    words = (spec.agent and spec.agent.command) or []
    files += [os.path.normpath(word) for word in words if not word.startswith("/")]
    return [file for file in files if os.path.isfile(folder / file)]  # noqa: PTH113
