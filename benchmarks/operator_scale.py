"""The operator under load, against a real API server: `python -m benchmarks.operator_scale`.

No controller or kubelet runs. For the running jobs, this makes the pods and answers as their
trainers, each with a new step at every request.
"""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rljob_operator.objects import KINDS
from tests.api.samples import SPEC, merged
from tests.operator.cluster import control_plane
from tests.operator.kubelet import Kubelet, Loop
from tests.operator.process import Operator

WITH_CLAIM = merged(SPEC, {"storage": {"url": None}})
TICKS = 100
"""A trainer's step is the time in hundredths of a second, so a status shows its own age."""


def show(what, figure):
    print(f"{what}: {figure} (load {os.getloadavg()[0]:.1f})", flush=True)


def each(function, items):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, items))


def statuses(cluster, namespace):
    """Each RLJob as it is now, and again at every change."""
    path = KINDS["RLJob"].path(namespace)
    with cluster.http.stream("GET", path, params={"watch": "true"}, timeout=300) as response:
        for line in response.iter_lines():
            job = json.loads(line)["object"]
            yield job["metadata"]["name"], job.get("status", {})


def launch(cluster, namespace, count):
    """The seconds from the first apply until every job has all its children and a status."""
    cluster.add_namespace(namespace)
    waiting, start = {f"job-{n}" for n in range(count)}, time.monotonic()
    each(lambda name: cluster.create("RLJob", namespace, name, spec=WITH_CLAIM), sorted(waiting))
    for name, status in statuses(cluster, namespace):
        if status.get("attempt"):
            waiting.discard(name)
        if not waiting:
            return time.monotonic() - start
    raise RuntimeError("the watch ended")


def writes(cluster):
    """By the API server's own count. Renewals of the Lease are left out."""
    resources = "|".join(kind.plural for name, kind in KINDS.items() if name != "Lease")
    pattern = rf'^apiserver_request_total{{.*resource="(?:{resources})".*verb="(\w+)".*}} (\S+)$'
    counts = re.findall(pattern, cluster.http.get("/metrics").text, re.MULTILINE)
    return sum(float(count) for verb, count in counts if verb not in ("GET", "LIST", "WATCH"))


def run_pods(cluster, namespace):
    cluster.create("ServiceAccount", namespace, "default")
    kubelet = Kubelet(cluster, Loop())
    for kind in ("StatefulSet", "Job"):
        for owner in cluster.list(kind, namespace):
            template, name = owner["spec"]["template"], owner["metadata"]["name"]
            reference = {"apiVersion": KINDS[kind].api_version, "kind": kind, "name": name}
            owned = {"ownerReferences": [reference | {"uid": owner["metadata"]["uid"]}]}
            metadata, spec = template["metadata"] | owned, template["spec"] | {"nodeName": "node"}
            kubelet.start(cluster.create("Pod", namespace, f"{name}-0", metadata, spec=spec))
    return list(kubelet.coordinators.values())


def ages(cluster, namespace, coordinators, silent, seconds):
    """How old each status was when the next replaced it, or when the measurement ended."""
    zero = time.monotonic()

    def clock():
        return time.monotonic() - zero

    for number, coordinator in enumerate(coordinators):
        coordinator.silent = number < silent
        coordinator.report = lambda report=coordinator.report: report(
            progress={"step": int(clock() * TICKS)}
        )
    time.sleep(10)
    shown, result, end = {}, [], clock() + seconds
    for name, status in statuses(cluster, namespace):
        if name in shown:
            result.append(clock() - shown[name])
        if status.get("step"):
            shown[name] = status["step"] / TICKS
        if clock() > end:
            break
    result += [clock()] * (len(coordinators) - silent - len(shown))  # never heard of
    return result + [clock() - moment for moment in shown.values()]


def running_jobs(cluster, operator, count, seconds):
    latencies = [launch(cluster, f"one-{n}", 1) for n in range(5)]
    show("One job has its children", f"{statistics.median(latencies):.2f} s, median of 5")
    launch(cluster, "running", count)
    found = ages(cluster, "running", run_pods(cluster, "running"), count // 10, seconds)
    figures = f"median {statistics.median(found):.1f} s, worst {max(found):.1f} s"
    show(f"Age of a status, {count} running jobs, a tenth silent", figures)
    show("Peak memory", f"{operator.peak_memory():.0f} MiB")


def many_jobs(cluster, operator, count, seconds):
    show(
        f"{count} jobs applied at once have their children", f"{launch(cluster, 'a', count):.0f} s"
    )
    time.sleep(5)  # the last events
    before = writes(cluster)
    assert before > count
    time.sleep(seconds)
    show(f"Writes in the next {seconds} s", f"{writes(cluster) - before:.0f}")
    show("Peak memory", f"{operator.peak_memory():.0f} MiB")
    operator.stop()
    before, start = writes(cluster), time.monotonic()
    operator.start().wait_until_working()
    show("A restart, until it reconciles", f"{time.monotonic() - start:.0f} s")
    time.sleep(10)
    show("After it", f"{writes(cluster) - before:.0f} writes, {operator.peak_memory():.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000, help="applied at once; 0 skips")
    parser.add_argument("--running", type=int, default=200, help="running at once; 0 skips")
    parser.add_argument("--seconds", type=int, default=60, help="of each steady measurement")
    args = parser.parse_args()
    for scenario, count in (running_jobs, args.running), (many_jobs, args.jobs):
        if not count:
            continue
        with tempfile.TemporaryDirectory() as folder, control_plane(Path(folder), "") as cluster:
            cluster.install({})
            operator = Operator(cluster, Path(folder) / "operator").start()
            try:
                operator.wait_until_working()
                scenario(cluster, operator, count, args.seconds)
            finally:
                operator.stop()


if __name__ == "__main__":
    main()
