import asyncio
import functools

from rljob_operator.kube.queue import WorkQueue
from rljob_operator.objects import UID_LABEL, JobCache, parse


def body(kind, name, version, namespace="team"):
    metadata = {"name": name, "namespace": namespace, "uid": name, "labels": {UID_LABEL: "job"}}
    stamp = {"resourceVersion": str(version), "creationTimestamp": "2026-01-01T00:00:00Z"}
    return {"kind": kind, "metadata": metadata | stamp, "spec": {"version": version}}


JOB = body("RLJob", "job", 1)
service = functools.partial(body, "Service", "s")


def test_a_copy_of_a_child_in_another_namespace_is_no_child():
    cache = JobCache(lambda uid: None)
    cache.store(JOB)
    cache.store(service(2, "elsewhere"))
    assert cache.children("job") == []


def test_late_news_never_replaces_newer_or_revives_the_deleted():
    changed = []
    cache = JobCache(changed.append)
    cache.store(JOB, quietly=True)
    for version in (10, 9, 10):
        cache.store(service(version))
    assert [child.spec for child in cache.children("job")] == [{"version": 10}]
    cache.remove(parse(service(12)))
    cache.store(service(11))
    assert cache.children("job") == [] and changed == ["job", "job"]


async def test_a_key_is_handled_by_one_worker_at_a_time_and_again_after_an_error():
    queue, log, done = WorkQueue(), [], asyncio.Event()

    async def handle(key):
        log.append("begin")
        if len(log) == 1:
            queue.add(key)
            queue.add(key)
        await asyncio.sleep(0.01)
        log.append("end")
        if len(log) == 4:
            raise RuntimeError("a fault")
        if len(log) == 6:
            done.set()

    workers = [asyncio.create_task(queue.work(handle)) for _ in range(3)]
    queue.add("job")
    await done.wait()
    for worker in workers:
        worker.cancel()
    assert log == ["begin", "end"] * 3
