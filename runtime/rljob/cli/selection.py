"""Which files of a folder are shipped to the cluster."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from pathspec import GitIgnoreSpec, PathSpec

from rljob.core.errors import Reason, fail_as
from rljob.core.text import plain, size
from rljob.store.layout import ADAPTER_CONFIG, LOCK, ORIGIN

IGNORE_FILE = ".rljobignore"
MOST_LISTED = 40
GLOB = re.compile(r"[*?[]")
CLUTTER = re.compile(r"\..*|.*(~|\.log|\.pyc|\.egg-info)|nohup\.out|__pycache__")
MADE_BY_TOOLS = ("node_modules", "wandb", "mlruns")
MARKS = (ORIGIN, LOCK, "pyvenv.cfg", "conda-meta", ADAPTER_CONFIG)
"""Files that mark the folder of a run, an installed Python or an adapter."""
REPORT = b'name="generator" content="rljob'
KINDS = re.compile(rb"\bkind[\"']?: *[\"']?(\w+)")
SECRET_NAME = re.compile(
    r".*\.(env|key|p12|pem|pfx)|.*(kubeconfig|api_key).*|(id_(rsa|ecdsa|ed25519)|credentials).*"
    r"|(secrets?|(.*_)?token)(\..*)?"
)
SECRET_TEXT = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----|\bhf_[A-Za-z0-9]{34}\b|\bAKIA[A-Z0-9]{16}\b"
    rb"|\bgh[pos]_[A-Za-z0-9]{36}\b|\bsk-(proj-|ant-)[\w-]{40}"
    rb"|(API_KEY|SECRET|TOKEN|PASSWORD)=[\"']?[A-Za-z0-9]{24}"
)


@dataclass
class Shipment:
    """The files to ship by name, and the names of those that stay behind."""

    files: dict[str, Path] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """The others, but for clutter, which nobody would look for."""

    def __or__(self, other: "Shipment") -> "Shipment":
        """Both together. The other's file of a name counts, and so does its being a secret."""
        files = {name: file for name, file in self.files.items() if name not in other.secrets}
        files |= other.files
        secrets = {*self.secrets, *other.secrets} - files.keys()
        left_out = {*self.left_out, *other.left_out} - files.keys() - secrets
        return Shipment(files, sorted(secrets), sorted(left_out))

    def under(self, folder: str) -> "Shipment":
        return Shipment(
            {f"{folder}/{name}": file for name, file in self.files.items()},
            [f"{folder}/{name}" for name in self.secrets],
            [f"{folder}/{name}" for name in self.left_out],
        )

    def describe(self, packed_bytes: int) -> str:
        lists = {
            f"Shipped ({size(packed_bytes)})": [*self.files],
            "Left out": self.left_out,
            "Left out, as likely secrets": self.secrets,
        }
        return "\n".join(f"{title}: {_some(names)}" for title, names in lists.items() if names)


class Selection(Shipment):
    """A folder's files, sorted into those to ship, secrets, and others left out."""

    def __init__(
        self,
        root: Path,
        manifest: str,
        data: list[str],
        *,
        is_data: bool = False,
        rules: Path | None = None,
    ) -> None:
        """`data` lists the spec's datasets and its adapter's files, which are always shipped.

        `is_data` says that all of `root` is a dataset. If it is a copy, `rules` is the folder that
        has its ignore files.
        """
        super().__init__()
        self._root, self._manifest, self._data, self._is_data = root, manifest, data, is_data
        self._git, _ = _rules((rules or root) / ".gitignore")
        self._own, lines = _rules((rules or root) / IGNORE_FILE)
        taken_in = [line.strip()[1:].strip("/") for line in lines if line.startswith("!")]
        self._taken_in = [name for name in taken_in if "/" in name or not GLOB.search(name)]
        """The rules that name a place, and so reach into a folder that is left out."""
        self._named = GitIgnoreSpec.from_lines(f"/{name}" for name in self._taken_in)
        self._walk("")

    def _walk(self, prefix: str, passing: bool = False) -> None:
        """Collect the files below `prefix`, following links as a local run would, but no cycle.

        `passing` means that the folder is left out, but for what is named within it.
        """
        for path in sorted((self._root / prefix).iterdir()):
            if not (path.is_file() or (path.is_dir() and not _is_cycle(path))):
                continue
            name = prefix + path.name + ("/" if path.is_dir() else "")
            named = self._named.match_file(name)
            taken = self._is_forced(name) or ((named or not passing) and self._takes(name, path))
            if path.is_file() and taken:
                self.files[name] = path
            elif path.is_dir() and (taken or self._leads_on(name)):
                if name in self.left_out:
                    self.left_out.remove(name)
                self._walk(name, passing=not taken)
            elif passing and not named and not CLUTTER.fullmatch(path.name):
                self.left_out.append(name)

    def _is_forced(self, name: str) -> bool:
        """Whether it is asked for by its name. `!lib/` or `!*.json` lets no secret through."""
        taken_in = name.rstrip("/") in self._taken_in and not self._own.check_file(name).include
        return taken_in or name.rstrip("/") in self._data

    def _leads_on(self, folder: str) -> bool:
        """Whether something that is asked for may lie within."""
        parts = folder.rstrip("/").split("/")
        wanted = (one.split("/") for one in self._taken_in + self._data)
        return any(
            one[0] == parts[0]
            and (len(one) > len(parts) or "**" in one)
            and all(map(_fits, parts, takewhile("**".__ne__, one)))
            for one in wanted
        )

    def _takes(self, name: str, path: Path) -> bool:
        if name == self._manifest or CLUTTER.fullmatch(path.name):
            return False
        is_data = self._is_data or any(name.startswith(f"{source}/") for source in self._data)
        # For a folder the last rule counts, as `!*/` after `*` does in git.
        own = PathSpec(self._own.patterns) if path.is_dir() else self._own
        if (ignored := own.check_file(name).include) is None:
            ignored = not is_data and self._git.match_file(name)
        if not ignored and path.is_dir():
            ignored = _is_output(path)
        elif not ignored and not is_data:
            with path.open("rb") as file:
                head = file.read(1 << 16)
            kinds = KINDS.findall(head) if path.suffix in ("", ".yaml", ".yml", ".json") else []
            # Manifests and reports change while a job's code does not.
            ignored = b"RLJob" in kinds or (path.suffix == ".html" and REPORT in head)
            parts = name.lower().split("/")
            named = path.suffix != ".py" and any(map(SECRET_NAME.fullmatch, parts))
            secret = named or {b"Secret", b"Config"} & {*kinds} or SECRET_TEXT.search(head)
            if secret and not ignored:
                self.secrets.append(name)
                return False
        if ignored:
            self.left_out.append(name)
        return not ignored


def _some(names: list[str]) -> str:
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return plain(", ".join(names[:MOST_LISTED]) + more)


def _rules(file: Path) -> tuple[GitIgnoreSpec, list[str]]:
    with fail_as(Reason.INVALID_CODE, str(file), ValueError):
        lines = file.read_text().splitlines() if file.exists() else []
        return GitIgnoreSpec.from_lines(lines), lines


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _is_cycle(folder: Path) -> bool:
    return folder.resolve() in {above.resolve() for above in folder.parents}


def _is_output(folder: Path) -> bool:
    if (folder / "__init__.py").exists():
        return False
    is_model = (folder / "config.json").exists() and any(folder.glob("*.safetensors"))
    return is_model or folder.name in MADE_BY_TOOLS or any((folder / m).exists() for m in MARKS)
