"""The manifests that the tests apply."""

import os

import yaml

from e2e.kube import ROOT, Job, call


def spread():
    """A pod template that puts replicas on different nodes where it can."""
    constraint = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": {"rljob.dev/role": "inference"}},
    }
    return {"spec": {"topologySpreadConstraints": [constraint]}}


def quickstart(namespace, device):
    """The RLJob of `make demo`, not yet applied. What it refers to is."""
    objects = list(yaml.safe_load_all(call("kubectl", "kustomize", ROOT / "e2e/demo" / device)))
    (job,) = (each for each in objects if each["kind"] == "RLJob")
    objects.remove(job)
    if folder := os.environ.get("E2E_MODELS"):
        text = (ROOT / "e2e/demo/models.yaml").read_text()
        text = text.replace("NAMESPACE", namespace.name).replace("FOLDER", folder)
        objects += yaml.safe_load_all(text)
    else:
        del job["spec"]["model"]["cache"], job["spec"]["env"]
    namespace.apply(*objects)
    return job


def tiny(name):
    """A job on a model so small that it arrives in a ConfigMap. It runs until told to stop."""
    mounts = [{"name": "model", "mountPath": "/model"}]
    pod = {
        "volumes": [{"name": "model", "configMap": {"name": "model"}}],
        "containers": [{"name": name, "volumeMounts": mounts} for name in ("vllm", "trainer")],
    }
    spec = {
        "model": {"name": "/model", "dtype": "float32", "maxLength": 128},
        "lora": {"rank": 8},
        "code": {"configMap": "task"},
        "dataset": {"source": "prompts.jsonl", "format": "Raw"},
        "rewards": [{"name": "high", "function": "rewards:high_bytes"}],
        "rollout": {"promptsPerStep": 2, "samplesPerPrompt": 4, "maxTokens": 4},
        "training": {"steps": 1_000_000},
        "sync": {"maxStaleness": 1},
        "checkpoint": {"everySteps": 5},
        "inference": {"gpus": 0},
        "trainer": {"gpus": 0, "resources": {"requests": {"cpu": "100m"}}},
        "podTemplate": {"spec": pod},
    }
    metadata = {"name": name}
    return {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": metadata, "spec": spec}


def submit(namespace, manifest):
    namespace.apply(manifest)
    return Job(namespace, manifest["metadata"]["name"])
