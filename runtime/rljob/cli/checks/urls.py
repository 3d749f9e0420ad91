"""Checks a job's URLs for what would fail only in its trainer, once that has its GPUs."""

import json
from collections.abc import Iterator, Sequence

from rljob.api.datasets import Dataset, DatasetOverrides
from rljob.api.spec import Spec
from rljob.cli.checks.report import say
from rljob.core.errors import JobError, Reason
from rljob.store.remote.clouds import CLOUDS, check_url, cloud_of, scheme_of

NEED_NO_LIBRARY = ("", "file", "ftp", "hf", "http", "https", "pvc")


def check_urls(spec: Spec) -> None:
    """Refuse a URL that cannot work, and warn of one that the stock trainer image cannot open."""
    templates = json.dumps([spec.pod_template, spec.trainer.pod_template])
    has_own_image = spec.trainer.image or '"image"' in templates
    for field, url, reason in _urls(spec):
        if not url:
            continue
        try:
            check_url(url)
        except ValueError as error:
            raise JobError(reason, f"{field}: {error}, from a Secret") from None
        if not (cloud_of(url) or scheme_of(url) in NEED_NO_LIBRARY or has_own_image):
            known = ", ".join(f"{cloud.schemes[0]}://" for cloud in CLOUDS)
            say(
                f"warning: {field}: RLJob's trainer image has libraries for {known}. For "
                f"{scheme_of(url)}://, name an image with its fsspec package in trainer.image"
            )


def _urls(spec: Spec) -> Iterator[tuple[str, str | None, Reason]]:
    yield "storage.url", spec.storage.url, Reason.INVALID_STORAGE
    yield "checkpoint.resumeFrom", spec.checkpoint.resume_from, Reason.INVALID_RESUME
    yield "lora.initFrom", spec.lora.init_from, Reason.INVALID_LORA
    yield "code.url", spec.code.url if spec.code else None, Reason.INVALID_CODE
    datasets: dict[str, Sequence[Dataset | DatasetOverrides]] = {
        "dataset": [spec.dataset],
        "dataset.mix": spec.dataset.mix or [],
        "evaluation.datasets": spec.evaluation.datasets if spec.evaluation else [],
        "warmStart.dataset": [spec.warm_start.dataset] if spec.warm_start else [],
    }
    for field, parts in datasets.items():
        for part in parts:
            yield field, part.source, Reason.INVALID_DATASET
