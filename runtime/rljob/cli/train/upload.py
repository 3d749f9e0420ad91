"""`rljob upload`: puts an adapter on a volume claim, whole and checked, or not at all."""

import contextlib
import json
import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import typer
import yaml

from rljob.api.manifest import GROUP
from rljob.api.sizing.resources import GPU_TOLERATION
from rljob.api.training import Lora
from rljob.cli.adapter import is_whole
from rljob.cli.cluster.kubectl import Cluster, Object
from rljob.cli.cluster.sender import Sender
from rljob.cli.cluster.temporary_pod import (
    LOCKED,
    START_SECONDS,
    USER,
    idle_pod,
    mount_claim,
    running,
)
from rljob.core.errors import JobError, Reason
from rljob.core.text import size
from rljob.learner.weights.peft_config import difference
from rljob.store.layout import ADAPTER_CONFIG, ADAPTER_FILES

ROLE = "upload"
CLAIMS = "persistentvolumeclaims"
LOCATION = re.compile(r"pvc://([a-z0-9](?:[-.a-z0-9]*[a-z0-9])?)(?:/\w[\w.-]*)+")
ROOM = 1.25
"""A new claim is this many times the adapter's size, for its file system's own needs."""


@dataclass(frozen=True)
class UploadOptions:
    create: bool
    storage_class: str | None
    nodes: dict[str, str]
    """Labels of the nodes that the pod may run on. A new volume is made where it runs."""
    image: str | None


def upload(folder: Path, location: str, cluster: Cluster, options: UploadOptions) -> None:
    location = location.rstrip("/")
    if not (place := LOCATION.fullmatch(location)):
        message = f"{location} is not a folder on a claim, such as pvc://my-adapter/adapter"
        raise JobError(Reason.INVALID_OUTPUT, message)
    lora = _read_settings(folder)
    sender = Sender(folder, ADAPTER_FILES)
    pod = _pod(cluster, _claim(cluster, place[1], sender.size, options), options)
    label = f"Uploading {size(sender.size)}"
    with (
        running(cluster, pod, "the pod that writes to the claim", START_SECONDS) as name,
        typer.progressbar(length=sender.size, label=label) as bar,
    ):
        is_new = sender.send(cluster.enter(name, ROLE), location, bar.update)
    settings = {"initFrom": location} | lora.model_dump(by_alias=True, exclude_unset=True)
    line = yaml.dump(settings, default_flow_style=True, sort_keys=False, width=math.inf).strip()
    if "targetModules" not in settings:
        print("The adapter's config does not list its modules, so name them in lora.targetModules.")
    print(f"The adapter is {'now' if is_new else 'already'} on the claim. Start from it with:")
    print(f"lora: {line}")


def _read_settings(folder: Path) -> Lora:
    """The settings that a job needs for the adapter. Refuse one that no job would take."""

    def invalid(fault: str) -> JobError:
        return JobError(Reason.INVALID_LORA, f"the adapter at {folder} {fault}")

    for name in ADAPTER_FILES:
        if not (folder / name).is_file():
            raise invalid(f"has no {name}")
    if not is_whole(folder):
        raise invalid("is damaged or cut short. If it is from Git, run `git lfs pull`")
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    try:
        lora = Lora(rank=config.get("r"), alpha=config.get("lora_alpha"))
    except ValueError:
        raise invalid("is not a LoRA adapter with a rank and alpha that a job can have") from None
    if fault := difference(config, lora):
        raise invalid(fault)
    if config.get("target_parameters"):
        lora = lora.model_copy(update={"experts": True})
    if isinstance(modules := config.get("target_modules"), list):  # else it is a pattern
        with contextlib.suppress(ValueError):  # there are too many to name
            given = lora.model_dump(by_alias=True, exclude_unset=True)
            lora = Lora.model_validate(given | {"targetModules": sorted(modules)})
    return lora


def _claim(cluster: Cluster, name: str, needed: int, options: UploadOptions) -> Object:
    """Find the claim, or make one with room for `needed` bytes."""
    if claim := cluster.get(CLAIMS, name):
        if options.storage_class not in (None, claim["spec"].get("storageClassName")):
            delete = shlex.join(["kubectl", "delete", "pvc", name, *cluster.flags])
            problem = f"the claim {name} exists, and its class is not {options.storage_class}"
            raise JobError(Reason.INVALID_STORAGE, f"{problem}. Name another, or first `{delete}`")
        return claim
    if not options.create:
        problem = f"there is no claim {name} in the namespace {cluster.namespace}"
        raise JobError(Reason.INVALID_STORAGE, f"{problem}. Add --create to make it")
    room = f"{math.ceil(ROOM * needed / 2**30)}Gi"
    spec: Object = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": room}}}
    if options.storage_class:
        spec["storageClassName"] = options.storage_class
    metadata = {"name": name, "labels": {f"{GROUP}/role": ROLE}}
    body = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}
    claim = cluster.call("create", "--raw", cluster.path(CLAIMS), "--filename=-", body=body)
    print(f"Created the claim {name} ({room})")
    return claim


def _pod(cluster: Cluster, claim: Object, options: UploadOptions) -> Object:
    pod = idle_pod("rljob", ROLE, options.image)
    # As the trainer has them. A new volume belongs to root, until `fsGroup` opens it to us.
    groups = {"runAsGroup": 0, "fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch"}
    pod["spec"] |= {
        "securityContext": LOCKED | groups,
        "nodeSelector": options.nodes,
        "tolerations": [GPU_TOLERATION],
    }
    mount_claim(cluster, pod, claim, read_only=False)
    return pod
