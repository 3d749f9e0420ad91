"""What the trainer is told: the spec, and the job's tokens."""

import json

from rljob_operator.builders import storage
from rljob_operator.builders.merge import merge
from rljob_operator.job import Job
from rljob_operator.objects import Object

FILE = "settings.json"
RESUME_FROM = "/resume-from"
INIT_FROM = "/init-from"


def settings(job: Job) -> Object:
    """Defaults are left out, so that a trainer of an older release meets no field it lacks."""
    for_pods = {"podTemplate": None}
    changes: Object = {"env": None, "inference": for_pods, "trainer": for_pods, **for_pods}
    if place := job.spec.checkpoint.resume_from:
        changes["checkpoint"] = {"resumeFrom": storage.path(place, RESUME_FROM)}
    if place := job.spec.lora.init_from:
        changes["lora"] = {"initFrom": storage.path(place, INIT_FROM)}
    spec = merge(job.given, changes, "spec")
    return {"generation": job.generation, "spec": spec}


def name(job: Job) -> str:
    return f"{job.name}-settings"


def config_map(job: Job) -> Object:
    return job.child("ConfigMap", name(job), data={FILE: json.dumps(settings(job))})


def secret(job: Job) -> Object:
    tokens = {purpose: job.token(purpose) for purpose in ("job", "chat")}
    return job.child("Secret", job.secret, immutable=True, stringData=tokens)
