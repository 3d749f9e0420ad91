"""The operator's Prometheus metrics. Those of its passes are the queue's."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import Gauge, GaugeMetricFamily
from prometheus_client.registry import Collector

from rljob.api.status import Phase
from rljob_operator.objects import JobCache

LEADER = Gauge("rljob_operator_leader", "Whether this process holds the Lease.")
QUEUE_DEPTH = Gauge("rljob_operator_queue_depth", "Jobs that wait for a pass.")
DEAD_WATCHES = Gauge("rljob_operator_dead_watches", "Kinds whose watch misses changes.")


class JobCollector(Collector):
    """Reads the jobs from the cache when Prometheus asks."""

    def __init__(self, cache: JobCache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[GaugeMetricFamily]:
        phases = GaugeMetricFamily("rljob_operator_jobs", "RLJobs, by phase.", labels=["phase"])
        stalled = GaugeMetricFamily(
            "rljob_operator_job_stalled",
            "Whether a job that should run is held up: its condition Progressing is False.",
            labels=["namespace", "rljob"],
        )
        found = []
        for job in self._cache.owners:
            found.append(phase := job.status.get("phase", "Pending"))
            if phase not in ("Succeeded", "Failed") and not job.spec.get("suspend"):
                held_up = job.condition("Progressing").status == "False"
                stalled.add_metric([job.namespace, job.name], held_up)
        for phase in get_args(Phase):
            phases.add_metric([phase], found.count(phase))
        yield from (phases, stalled)
