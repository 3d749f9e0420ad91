"""The arguments and options that commands share."""

import re
from enum import StrEnum
from inspect import Parameter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

CLUSTER = "Cluster"


def not_empty(given: str | list[str] | None) -> str | list[str] | None:
    """Refuse an empty name, as from a shell's variable that is not set."""
    if not all(text.strip() for text in ([given] if isinstance(given, str) else given or [])):
        raise typer.BadParameter("it is empty. Is a variable not set?")
    return given


def to_folder(text: str) -> Path:
    not_empty(text)  # which would be the current folder
    return Path(text)


ManifestPath = Annotated[Path, Argument(metavar="JOB.yaml", help="An RLJob manifest.")]
JobName = Annotated[str, Argument(metavar="JOB", callback=not_empty, help="An RLJob's name.")]
RunName = Annotated[
    str,
    Argument(metavar="RUN", callback=not_empty, help="An RLJob's name, or a run's folder or URL."),
]
RunNames = Annotated[
    list[str],
    Argument(
        metavar="RUN...",
        callback=not_empty,
        help="Each an RLJob's or a sweep's name, or a run's folder or URL.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="PATH=VALUE", help="Override a field of spec. May be repeated."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, for programs.")]
Namespace = Annotated[
    str | None, Option("--namespace", "-n", help="As for kubectl.", rich_help_panel=CLUSTER)
]
Context = Annotated[str | None, Option(help="As for kubectl.", rich_help_panel=CLUSTER)]
Kubeconfig = Annotated[Path | None, Option(help="As for kubectl.", rich_help_panel=CLUSTER)]
CLUSTER_OPTIONS = [
    Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind)
    for name, kind in (("namespace", Namespace), ("context", Context), ("kubeconfig", Kubeconfig))
]
ReaderImage = Annotated[
    str | None, Option(help="An image with Python, for a temporary pod.", rich_help_panel=CLUSTER)
]
NodeSelector = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="A label of the trainer's nodes.", rich_help_panel=CLUSTER),
]
PodRole = StrEnum("PodRole", ["trainer", "worker", "inference", "teacher", "sandbox"])
Template = StrEnum("Template", ["digits", "chat", "agent", "tools", "math"])
Dtype = StrEnum("Dtype", ["bfloat16", "float16", "float32"])


def to_labels(pairs: list[str]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise typer.BadParameter("--node-selector takes KEY=VALUE")
    return {key: value for key, _, value in (pair.partition("=") for pair in pairs)}


def to_seconds(text: str) -> float:
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1}
    parts = re.findall(r"(\d+(?:\.\d+)?)([dhms]?)", text)
    seconds = sum(float(count) * units[unit] for count, unit in parts)
    if "".join(map("".join, parts)) != text or not 0 < seconds < 1e8:
        raise typer.BadParameter("give a time such as 90s, 10m or 1h30m")
    return seconds
