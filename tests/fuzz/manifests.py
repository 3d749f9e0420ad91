"""Damaged manifests."""

import json

import yaml

from rljob.api.manifest import read as read_manifest
from tests.api.samples import FULL, LABELLED, manifest
from tests.fuzz.engine import mutate_bytes, mutate_value

JOB = manifest(**FULL, podTemplate=LABELLED, trainer={"podTemplate": LABELLED})
JOB["metadata"] |= {"namespace": "a", "labels": {"a/b": "c"}, "annotations": {"a": "b"}}
OTHER = {"kind": "ConfigMap", "metadata": {"name": "task"}, "data": {"a.py": "a = 1\n"}}
TAGS = "bool int float null str binary timestamp set omap pairs map seq merge value python/none"
TOKENS = (
    *(f" !!{tag} ".encode() for tag in TAGS.split()),
    *(b"&a ", b"*a", b" *id001", b"<<: ", b"<<: *a\n", b"? ", b"- ", b": ", b"[", b"]", b"{", b"}"),
    *(b"\n---\n", b"%YAML 1.1\n", b"%TAG ! %ff\n", b"|\n", b"'", b'"', b"\\ud800", b"\t", b"#"),
    *(b"9", b"0x", b"1e", b"_", b".nan", b"~", b"! ", b"items: ", b"\\UFFFFFFFF"),
)


def read(rng, folder):
    objects = rng.choice(([JOB], [OTHER, JOB], [{"kind": "List", "items": [JOB, OTHER]}]))
    if changed := rng.random() < 0.5:
        objects = [mutate_value(rng, one) for one in objects]
    if rng.random() < 0.3:
        text = json.dumps(objects[-1])
    else:
        text = yaml.dump_all(objects, default_flow_style=rng.choice((None, False, True)))
    data = text.encode(rng.choice(("utf-8",) * 8 + ("utf-8-sig", "utf-16")))
    if not changed or rng.random() < 0.2:
        data = mutate_bytes(rng, data, TOKENS)
    (folder / "job.yaml").write_bytes(data)
    job, objects = read_manifest(folder / "job.yaml")
    json.dumps([job.model_dump_json(), objects])  # as `run` and `submit` go on to do
