"""What the trainer is told: the spec, and the job's tokens."""

import contextlib
import json

from rljob_operator.builders import storage
from rljob_operator.builders.merge import merge
from rljob_operator.job import ManagedJob
from rljob_operator.objects import Object, dig

FILE = "settings.json"
RESUME_FROM = "/resume-from"
INIT_FROM = "/init-from"
LAYOUT_FIELDS = ("replicas", "gpus", "shardModel")


def layout(job: ManagedJob) -> Object:
    given = job.given.get("trainer", {})
    return {field: given[field] for field in LAYOUT_FIELDS if field in given}


def for_layout(told: Object, pods: Object) -> Object:
    """A trainer is told of the pods and GPUs that it has, and not of those of its successor."""
    fields = {field: pods.get(field) for field in LAYOUT_FIELDS}
    return merge(told, {"spec": {"trainer": fields}}, "settings")


def settings(job: ManagedJob) -> Object:
    """Defaults are left out, so that a trainer of an older release meets no field it lacks."""
    for_pods = {"podTemplate": None}
    changes: Object = {"env": None, "inference": for_pods, "trainer": for_pods, **for_pods}
    if place := job.spec.checkpoint.resume_from:
        changes["checkpoint"] = {"resumeFrom": storage.path(place, RESUME_FROM)}
    if place := job.spec.lora.init_from:
        changes["lora"] = {"initFrom": storage.path(place, INIT_FROM)}
    spec = merge(job.given, changes, "spec")
    return {"generation": job.generation, "spec": spec}


def name(job: ManagedJob) -> str:
    return f"{job.name}-settings"


def config_map(job: ManagedJob, pods: Object, keep: Object | None = None) -> Object:
    """`keep` is the ConfigMap as it is, if the spec's settings are to be held back."""
    told = settings(job)
    with contextlib.suppress(TypeError, ValueError):  # there is none, or it has been damaged
        told = dict(json.loads(dig(keep, "data", FILE)))
    return job.child("ConfigMap", name(job), data={FILE: json.dumps(for_layout(told, pods))})


def secret(job: ManagedJob) -> Object:
    tokens = {purpose: job.token(purpose) for purpose in ("job", "chat", "group")}
    return job.child("Secret", job.secret, immutable=True, stringData=tokens)
