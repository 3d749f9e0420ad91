"""How an attempt ended. Its pods fall together, so the first to be seen need not be the cause.

The verdict is worked out from the pods and Jobs alone, in every pass, and so is the same after a
restart of the operator. That needs them to stay: no worker is deleted before the next attempt.
"""

from collections.abc import Iterator
from dataclasses import replace

from rljob_operator.objects import Object, Pod, dig
from rljob_operator.policies import pod_exit
from rljob_operator.policies.pod_exit import SETTLE_SECONDS, TrainerExit
from rljob_operator.view import JobView

PATIENCE_SECONDS = 90
"""For word of a pod that seems to run. Kubernetes takes up to a minute to notice a lost node."""
INDEX = "batch.kubernetes.io/job-completion-index"


def exit_of(view: JobView) -> TrainerExit | None:
    """None before the first attempt, and while the newest is under way."""
    leader = pod_exit.of_leader(view)
    if leader and leader.kind in ("Succeeded", "Permanent"):
        return leader
    stopped = not view.trainer_job or view.trainer_job.deleting
    if not view.worker_job or view.worker_job.deleting:
        return leader if stopped else _without_workers(view, leader)

    # We stop the leader ourselves for a worker's sake, so that is no cause.
    ends = list(filter(None, [*_of_workers(view), None if stopped else leader]))
    if decisive := next((end for end in ends if end.kind != "Crashed"), None):
        return decisive
    if not ends:
        return leader or _deserted(view)
    orphaned = leader if view.trainer and pod_exit.has_left(view.trainer) else None
    first = min(ends, key=lambda end: (end is orphaned, end.time))
    if stopped:
        return first
    return _once_clear(view, _lost_touch(view, first) if first is orphaned else first, leader)


def _without_workers(view: JobView, leader: TrainerExit | None) -> TrainerExit | None:
    """There never were any, their Job is yet to be made, or somebody has deleted it."""
    job = view.trainer_job
    if not job or job.layout.get("replicas", 1) == 1:
        return leader
    had_some = view.workers or (view.report and view.report.state == "Running")
    if had_some or leader:
        time = leader.time if leader else None
        return pod_exit.disrupted("The trainer's workers were deleted", time)
    return None


def _of_workers(view: JobView) -> Iterator[TrainerExit | None]:
    yield from (pod_exit.of_worker(view, pod) for pod in view.workers)
    yield _vanished(view, "failedIndexes")


def _vanished(view: JobView, ending: str) -> TrainerExit | None:
    """The Job remembers each worker that has ended, even one that we never saw go."""
    present = {dig(pod.metadata, "annotations", INDEX) for pod in view.workers}
    for span in _of_job(view).get(ending, "").replace(",", " ").split():  # such as 1,3-5
        first, _, last = span.partition("-")
        for index in range(int(first), int(last or first) + 1):
            if str(index) not in present:
                return pod_exit.disrupted(f"Worker {index} of the trainer was deleted")
    return None


def _of_job(view: JobView) -> Object:
    return view.worker_job.status if view.worker_job else {}


def _deserted(view: JobView) -> TrainerExit | None:
    """Workers leave just before a leader that ends. One that stays on cannot train."""
    for pod in filter(pod_exit.has_left, view.workers):
        if view.reached(pod_exit.finished(pod), PATIENCE_SECONDS):
            what = f"Worker pod {pod.name} lost touch with the trainer"
            return pod_exit.disrupted(what, pod_exit.finished(pod))
    return _vanished(view, "completedIndexes")


def _lost_touch(view: JobView, end: TrainerExit) -> TrainerExit:
    """For a leader that has lost a worker, though none has crashed."""
    words = view.report.notice.message if view.report and view.report.notice else "it is gone"
    return pod_exit.disrupted(f"The trainer lost a worker: {words.rstrip('.')}", end.time)


def _once_clear(view: JobView, crash: TrainerExit, leader: TrainerExit | None) -> TrainerExit:
    """A crash counts once it is clear that no pod was taken away."""
    for pod in filter(None, [view.trainer, *view.workers]):
        if pod.cut_off:
            return pod_exit.disrupted(f"The node of pod {pod.name} was lost", crash.time)
    since = crash.time or view.now
    if leader:
        all_seen = len(view.workers) >= _of_job(view).get("active", 0)
        clear = all_seen and not any(map(_seems_to_run, view.workers))
    else:
        answers = view.poll.report and not view.poll.error
        idle = not view.trainer or view.trainer.status.get("phase") != "Running"
        clear = idle or bool(answers and view.reached(since, SETTLE_SECONDS))
    settled = clear or view.reached(since, PATIENCE_SECONDS)
    return crash if settled else replace(crash, kind="Unclear")


def _seems_to_run(pod: Pod) -> bool:
    return pod.status.get("phase") == "Running" and not pod_exit.has_left(pod)
