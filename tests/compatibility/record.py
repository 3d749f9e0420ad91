"""Records in released/ what a release does. The tests beside this file hold today's code to it.

Run it from this checkout with the Python of a checkout of the release, which needs vLLM:

    PATH=RELEASE/.venv/bin:$PATH python -m tests.compatibility.record [PART...]

By default it records all of `PARTS`, each of which needs those before it. The files in released/
are from 0.1.0 (commit 2197464). Never record again to make a test pass.
"""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import yaml

import rljob
from rljob.api.live import LIVE
from rljob.api.manifest import load
from rljob.api.wire import Settings
from rljob.local.runner import Runner
from tests.compatibility import interface, jobs, runs
from tests.compatibility.common import PROJECT, RELEASED, ROOT, recorded
from tests.compatibility.internals import control_plane, tiny_model

RELEASE = Path(rljob.__file__).parents[2]
CHART = RELEASE / "charts/rljob"
UID = "0123abcd-0000-0000-0000-000000000000"
WIDE = {
    "model": {"name": "org/model", "cache": {"claimName": "models"}},
    "lora": {"initFrom": "pvc://earlier/run/adapter"},
    "dataset": {"source": "org/data"},
    "code": {"configMap": "task"},
    "rewards": [
        {"name": "right", "builtin": "exact"},
        {"name": "grader", "url": "http://grader/score"},
        {"name": "judge", "judge": {"baseURL": "http://j", "model": "m", "prompt": "{completion}"}},
    ],
    "environment": {"factory": "game:Game"},
    "training": {"steps": 6, "loss": {"name": "GRPO"}},
    "sync": {"maxStaleness": 4},
    "routerReplay": {"enabled": True},
    "evaluation": {"datasets": [{"name": "test", "split": "test"}]},
    "checkpoint": {"resumeFrom": "pvc://earlier/run"},
    "output": {"trackers": {"wandb": {}, "mlflow": {}, "tensorboard": True}},
    "inference": {"replicas": 2, "args": ["--max-num-seqs=8"], "resources": {"limits": {"cpu": 4}}},
    "trainer": {"replicas": 2, "gpus": 2, "shardModel": True},
    "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}],
    "podTemplate": {"metadata": {"labels": {"team": "rl"}}},
}
SHARED = {key: WIDE[key] for key in ("dataset", "rewards", "training")} | {
    "model": {"name": "org/model"},
    "sharedGPU": {"mode": "TimeSlicing"},
    "storage": {"url": "s3://bucket/runs"},
}
VALUES = {
    "imagePullSecrets": ["registry"],
    "watchNamespaces": ["team"],
    "networkPolicy": False,
    "stallSeconds": 60,
    "monitoring": {part: {"enabled": True} for part in ("podMonitor", "rules", "dashboard")},
    "operator": {"replicas": 2, "leaseSeconds": 30},
}


def write(name, value):
    """One line for each entry, which keeps the files small and their diffs readable."""
    entries = (f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
    (RELEASED / f"{name}.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


def without_prose(schema):
    if isinstance(schema, list):
        return list(map(without_prose, schema))
    if not isinstance(schema, dict):
        return schema
    prose = {key for key in ("description", "title") if isinstance(schema.get(key), str)}
    left_out = prose | {"x-kubernetes-validations"}
    return {key: without_prose(value) for key, value in schema.items() if key not in left_out}


def record_runs(folder):
    shutil.rmtree(RELEASED, ignore_errors=True)
    tiny_model(RELEASED / "model", hidden_size=32, intermediate_size=32, tie_word_embeddings=True)
    desk = runs.Desk(folder)

    def keep(run):
        shutil.copytree(folder / run, RELEASED / run, ignore=shutil.ignore_patterns("logs"))

    with desk.train("finished") as process:
        assert process.wait() == 0
    keep("finished")
    desk.hold(runs.STOPPED_AT + 1)
    with desk.train("stopped") as process:
        desk.wait_for("stopped", runs.STOPPED_AT, process)
        metrics = runs.metrics_of(process)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 1
    keep("stopped")
    logs = sorted(path.name for path in (folder / "finished/logs").iterdir())
    write("training", {"logs": logs, "metrics": metrics})


def record_report(folder):
    """What a trainer tells the operator in the middle of its second attempt."""
    desk, stop = runs.Desk(folder), asyncio.Event()
    os.environ.update(desk.environment)
    desk.hold(runs.STOPPED_AT + 2)

    def show(report):
        if (report.state, report.progress.step) == ("Running", runs.STOPPED_AT + 1):
            write("report", report.model_dump(mode="json"))
            stop.set()

    runner = Runner(load(PROJECT / "job.yaml").spec, PROJECT, desk.copy("stopped"), folder)
    asyncio.run(runner.run(stop, show))


def record_trainer(folder):
    def fresh(name):
        desk = runs.Desk(folder / name)
        desk.copy("stopped")
        return desk

    servers, stopped = runs.servers(fresh("stopped"), "stopped", restored=True)
    endings = {
        "succeeded": runs.finish_without_steps(fresh("succeeded"), "stopped"),
        "refused": runs.refuse_another_rank(fresh("refused"), "stopped"),
        "stopped": stopped,
    }
    scores = runs.scores(fresh("validate"))
    write("trainer", {"servers": servers, "endings": endings, "scores": scores})


def record_interface(_):
    names = interface.defined_names()
    write("names", names)
    write("signatures", interface.signatures(names))
    write("commands", interface.commands())
    write("programs", {program: interface.flags(program) for program in interface.PROGRAMS})
    crd = yaml.safe_load((RELEASE / "crds/rljob.dev_rljobs.yaml").read_text())["spec"]
    schemas = {
        "crd": crd,
        "values": json.loads((CHART / "values.schema.json").read_text()),
        "settings": Settings.model_json_schema(),
    }
    write("schemas", without_prose(schemas))
    page = (RELEASE / "docs/troubleshooting.md").read_text()
    reasons = set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]+", page))))
    endings = {"Failing", "Incomplete"}  # each follows a tracker's name
    trackers = ("Wandb", "MLflow", "TensorBoard")
    reasons = reasons - endings | {name + ending for name in trackers for ending in endings}
    write("words", {"reasons": sorted(reasons), "liveFields": sorted(LIVE)})


def record_cluster(folder):
    shutil.rmtree(RELEASED / "examples", ignore_errors=True)
    (RELEASED / "examples").mkdir()
    for path in RELEASE.glob("examples/*/job.yaml"):
        shutil.copyfile(path, RELEASED / f"examples/{path.parent.name}.yaml")
    examples = {path.stem: path for path in sorted((RELEASED / "examples").iterdir())}
    plain = yaml.safe_load((PROJECT / "job.yaml").read_text())
    values = {"everything": VALUES}
    for name in ("values", "examples/eks", "examples/gke"):
        values[name] = yaml.safe_load((CHART / f"{name}.yaml").read_text())

    with control_plane(folder, controllers="") as cluster:
        cluster.install({}, CHART)
        chart = {
            name: {"values": given, "rendered": jobs.render(cluster, CHART, given)}
            for name, given in values.items()
        }
        write("chart", chart)
        stored = {
            n: jobs.store(cluster, yaml.safe_load(p.read_text())) for n, p in examples.items()
        }
        write("examples", {name: job["spec"] for name, job in stored.items()})
        config = chart["values"]["rendered"]["config"]
        specs = {"plain": plain["spec"], "wide": WIDE, "shared": SHARED}
        write("jobs", {n: life(cluster, plain | {"spec": s}, config) for n, s in specs.items()})
        write("operator", jobs.operator_server(cluster, folder / "operator", plain))


def life(cluster, manifest, config):
    """A running job, what the operator made for it, and what each of the trainer's ends means."""
    trainer, name = recorded("trainer"), manifest["metadata"]["name"]
    metadata = {"name": name, "namespace": "default", "uid": UID, "generation": 1}
    job = manifest | {"metadata": metadata, "spec": jobs.store(cluster, manifest)["spec"]}
    # The recorded reports are from a second attempt.
    first = jobs.one_pass(job, [], config)[2] | {"attempt": 1}
    job["status"] = first
    created, _, job["status"] = jobs.one_pass(job, [], config)
    job["status"] = jobs.one_pass(job, jobs.running(created), config, recorded("report"))[2]
    job["status"] = jobs.store(cluster, job)["status"]
    assert (job["status"]["phase"], job["status"]["attempt"]) == ("Running", 2), job["status"]
    endings = {
        how: jobs.after(end, job, created, config) for how, end in trainer["endings"].items()
    }
    return {"job": job, "created": created, "endings": endings}


PARTS = {
    "runs": record_runs,
    "report": record_report,
    "trainer": record_trainer,
    "interface": record_interface,
    "cluster": record_cluster,
}

if __name__ == "__main__":
    assert RELEASE != ROOT, "run this with the Python of a release's checkout"
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory(prefix="rljob-release-", dir="/tmp") as scratch:
            PARTS[part](Path(scratch))
