"""The spec of a job that evaluates what another starts from, with nothing that only trains."""

import re
from pathlib import PurePosixPath

from rljob.api.datasets import Dataset, Evaluation, EvaluationSet
from rljob.api.flags import NEED_VERIFYING
from rljob.api.spec import Spec
from rljob.api.training import Lora, Output
from rljob.api.workload import Trainer
from rljob.core.errors import JobError, Reason
from rljob.core.redact import public_name

STORAGE = "1Gi"
"""Its folder gets samples and no weights."""
OWN_GPU_FRACTION = 0.9
EMPTY_ADAPTER = Lora(rank=8)
"""Under which the base model of a job with full weights is served."""
WHICH_ROWS = {"source", "config", "revision"}


def held_out(spec: Spec, source: str | None, split: str | None) -> list[EvaluationSet]:
    """The job's sets, or else `source`, read and sampled like the first of them.

    Each names its own rows, so that the training set need not be read.
    """
    own = {"split": split} if split else {}
    if not source:
        rows = (one.over(spec.dataset).model_dump(include=WHICH_ROWS) for one in spec.held_out)
        return [
            one.model_copy(update=at | own) for one, at in zip(spec.held_out, rows, strict=True)
        ]
    # Greedy tokens tell nothing of the distance to a teacher, which is then the only figure.
    plain = EvaluationSet(
        name="a", temperature=0 if spec.reward_names else spec.rollout.temperature
    )
    own |= {"name": _name(source), "source": source}
    unset = dict.fromkeys(["config", "revision", "max_prompts"])
    return [next(iter(spec.held_out), plain).model_copy(update=unset | own)]


def derive(spec: Spec, sets: list[EvaluationSet], *, verify: bool) -> Spec:
    """With `verify` it keeps its learner, against which the replicas are checked."""
    unread = dict.fromkeys([*WHICH_ROWS, "mix"]) | {"curriculum": Dataset().curriculum}
    spec = spec.model_copy(
        update={
            "dataset": spec.dataset.model_copy(update=unread),
            "evaluation": Evaluation(datasets=sets, standalone=not verify),
            "training": spec.training.model_copy(update={"steps": 0}),
            "sync": spec.sync.model_copy(update={"verify": verify}),
            "warm_start": None,
            "output": Output(),
            "suspend": False,
            "ttl_seconds_after_finished": None,
        }
    )
    return spec if verify else _without_learner(spec)


def without_idle_teacher(spec: Spec) -> Spec:
    """A teacher scores only the sets that have a temperature, and else would hold GPUs in vain."""
    if any(one.temperature for one in spec.held_out):
        return spec
    return spec.model_copy(update={"teacher": None})


def _without_learner(spec: Spec) -> Spec:
    if NEED_VERIFYING.found_in(spec.inference.args):
        problem = f"inference.args sets {NEED_VERIFYING}, which can hide a part of the adapter"
        raise JobError(Reason.INVALID_MANIFEST, f"{problem}. Add --verify, which would notice")
    changes: dict[str, object] = {
        "trainer": Trainer(
            gpus=0, image=spec.trainer.image, pod_template=spec.trainer.pod_template
        ),
        "storage": spec.storage.model_copy(update={"size": STORAGE}),
    }
    if spec.training.full_weights and not spec.checkpoint.resume_from:
        changes["training"] = spec.training.model_copy(update={"weights": "LoRA"})
        changes["lora"] = EMPTY_ADAPTER
    if shared := spec.shared_gpu:
        # One replica gets the GPU. With DRA, it still takes the claim to reach it.
        fraction = spec.inference.gpu_memory_fraction or OWN_GPU_FRACTION
        alone = {"replicas": 1, "gpu_memory_fraction": fraction}
        changes["inference"] = spec.inference.model_copy(update=alone)
        changes["shared_gpu"] = shared if shared.mode == "DRA" else None
    return spec.model_copy(update=changes)


def _name(source: str) -> str:
    """A set's name, from that of its file or folder."""
    stem = PurePosixPath(public_name(source)).name.partition(".")[0]
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", stem)
    return (name if name[:1].isalpha() else f"set-{name}".rstrip("-"))[:63]
