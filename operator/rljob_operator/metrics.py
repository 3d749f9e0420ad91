"""The operator's Prometheus metrics. What it knows anyway is read when Prometheus asks."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from rljob.api.status import Phase
from rljob_operator.kube.cache import Cache
from rljob_operator.kube.queue import WorkQueue
from rljob_operator.kube.watches import Watches
from rljob_operator.objects import JobObject


class OperatorCollector(Collector):
    def __init__(self, cache: Cache, queue: WorkQueue, watches: Watches) -> None:
        self._cache, self._queue, self._watches = cache, queue, watches
        self.leading = False

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, meaning, value in (
            ("leader", "Whether this process holds the Lease.", self.leading),
            ("queue_depth", "Jobs that wait for a pass.", self._queue.depth),
            ("dead_watches", "Kinds whose watch misses changes.", len(self._watches.dead)),
        ):
            yield GaugeMetricFamily(f"rljob_operator_{name}", meaning, value=float(value))
        if self.leading:  # a standby watches nothing
            yield from _of_jobs([JobObject(body) for body in self._cache.bodies("RLJob")])


def _of_jobs(jobs: list[JobObject]) -> Iterator[GaugeMetricFamily]:
    phases = GaugeMetricFamily("rljob_operator_jobs", "RLJobs, by phase.", labels=["phase"])
    counts = Counter(_phase(job) for job in jobs)
    for phase in get_args(Phase):
        phases.add_metric([phase], counts[phase])
    stalled = GaugeMetricFamily(
        "rljob_operator_job_stalled",
        "Whether a job that should run is held up: its condition Progressing is False.",
        labels=["namespace", "rljob"],
    )
    for job in jobs:
        if _phase(job) not in ("Succeeded", "Failed") and not job.body["spec"].get("suspend"):
            held_up = job.condition("Progressing").get("status") == "False"
            stalled.add_metric([job.metadata["namespace"], job.name], held_up)
    yield from (phases, stalled)


def _phase(job: JobObject) -> str:
    return str(job.status.get("phase", "Pending"))
