"""What a sidecar tells Prometheus, of itself and of its vLLM."""

import re
from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

PREFIX = "rljob_sidecar"
SOURCES = ("coordinator", "peer")
SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
UNBOUNDED = re.compile(r"^(?:# \w+ )?vllm:lora_requests_info\b.*\n?", re.MULTILINE)


def bounded(engine_metrics: str) -> str:
    """vLLM's metrics without the one whose labels name adapters, and so grow at every step."""
    return UNBOUNDED.sub("", engine_metrics)


class SidecarMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(namespace=PREFIX, registry=self.registry)  # the plain names are vLLM's
        counter = partial(Counter, namespace=PREFIX, registry=self.registry)
        histogram = partial(Histogram, namespace=PREFIX, registry=self.registry, buckets=SECONDS)
        self.fetch_seconds = histogram(
            "adapter_fetch_seconds", "From asking for an adapter to having it, with waits."
        )
        self.load_seconds = histogram(
            "adapter_load_seconds", "The time that vLLM took to load an adapter."
        )
        self.stage_seconds = histogram(
            "model_stage_seconds", "The time to fetch and patch a version of full weights."
        )
        self.pause_seconds = histogram(
            "model_pause_seconds", "The time that vLLM stood still for a swap of full weights."
        )
        self.bad_patches = counter("bad_patches_total", "Patches that gave a wrong shard.")
        self.received_bytes = counter(
            "adapter_received_bytes_total", "Adapter weights downloaded.", ["source"]
        )
        self.sent_bytes = counter("adapter_sent_bytes_total", "Adapter weights passed on to peers.")
        self.fetch_failures = counter(
            "adapter_fetch_failures_total", "Downloads that broke, dragged or were bad.", ["source"]
        )
        self.requests = counter("requests_total", "Answered requests to generate.", ["api", "code"])
        self.faults = counter(
            "faults_total", "Times that this replica was taken out of service.", ["reason"]
        )
        for source in SOURCES:
            self.received_bytes.labels(source)
            self.fetch_failures.labels(source)

    def gauge(self, name: str, meaning: str, value: Callable[[], float]) -> None:
        Gauge(name, meaning, namespace=PREFIX, registry=self.registry).set_function(value)
