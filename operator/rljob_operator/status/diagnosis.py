"""What holds a job up, and what to do about it.

A message must not change while its cause stands still, or the status would be written for ever.
"""

import re
from collections.abc import Iterator

from rljob.api.wire import COORDINATOR_PORT, Notice
from rljob_operator.builders import gpu
from rljob_operator.objects import JobObject, Object, Pod, describe_exit, dig, moment
from rljob_operator.view import JobView

SILENCE_SECONDS = 10
BIND_SECONDS = 60
START_PATIENCE = 3  # times a stall, since a download may be long
TRAINS_ON = ("NoSignal", "StorageFailing", "CheckpointFailed")
PULL_ERRORS = (
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
    "RegistryUnavailable",
)


def of_trainer(view: JobView) -> Notice | None:
    leader = _of_pod(view, view.trainer) if view.trainer else _refusal(view, view.trainer_job, [])
    problems = (_of_pod(view, pod) for pod in view.workers)
    refusal = _refusal(view, view.worker_job, view.workers) if _lacks_workers(view) else None
    return leader or next(filter(None, problems), None) or refusal


def _lacks_workers(view: JobView) -> bool:
    job = view.worker_job
    return job is not None and 1 + len(view.workers) < job.layout.get("replicas", 1)


def of_inference(view: JobView) -> Notice | None:
    pods = view.pods("inference")
    problems = (_of_pod(view, pod) for pod in view.replicas)
    short = len(pods) < view.job.spec.inference.replicas
    refusal = _refusal(view, view.stateful_set, pods) if short else None
    return next(filter(None, problems), None) or refusal or _eviction(view)


def _eviction(view: JobView) -> Notice | None:
    """Until the pod's successor is ready."""
    gone = view.evicted_replica
    successor = next((pod for pod in view.replicas if gone and pod.name == gone.name), None)
    if not gone or not successor or successor.ready or successor.revision != gone.revision:
        return None
    message = (
        f"Its node ended pod {gone.name}: {gone.status.get('message') or gone.status['reason']} "
        "If that recurs, request memory and ephemeral-storage in inference.resources."
    )
    return Notice(reason="ReplicaEvicted", message=message)


def remark(view: JobView) -> Notice | None:
    """What is wrong with a run that still makes steps."""
    notice = view.report.notice if view.report else None
    return notice if notice and notice.reason in TRAINS_ON else None


def of_run(view: JobView) -> Notice | None:
    """For a trainer that runs."""
    job, poll, pod = view.job, view.poll, view.trainer
    if pod and poll.silent_since and (pod.ready or poll.report):
        since = max(poll.silent_since, pod.since("Ready")) if pod.ready else poll.silent_since
        if view.reached(since, SILENCE_SECONDS):
            message = (
                f"The operator gets no report from pod {pod.name} ({poll.error}), so this "
                f"status may be old. Check that it can reach the pod's port {COORDINATOR_PORT}."
            )
            return Notice(reason="TrainerUnreachable", message=message)
    report = view.report
    if pod and report and report.state == "Starting":
        reason = report.notice.reason if report.notice else None
        if reason == "ModelDownloadFailing":
            return report.notice
        if reason == "DownloadingModel":  # it shows its own progress, and may take hours
            return None
        if not view.reached(pod.since("Ready"), START_PATIENCE * job.config.stall_seconds):
            return None
        doing = report.notice.message if report.notice else "the trainer gives no reason"
        message = f"The job is slow to start: {doing}. See the trainer's and replicas' logs."
        return Notice(reason="Stalled", message=message)
    if not report or report.state != "Running":
        return None
    if report.notice and not remark(view):
        return report.notice
    pace = report.progress.throughput
    limit = max(job.config.stall_seconds, 10 * pace.step_seconds if pace else 0)
    standing_still = job.status.phase == "Running" and report.progress.step == job.status.step
    last = (standing_still and job.status.last_step_time) or view.now
    if view.reached(last, limit):
        message = (
            f"No step has finished since {last:%Y-%m-%d %H:%M:%S} UTC. Look for slow rewards "
            f"or a stuck learner with `kubectl logs job/{job.name}-trainer-{view.attempt}`."
        )
        return Notice(reason="Stalled", message=message)
    return None


def needs_events(view: JobView) -> bool:
    """Whether something waits for a cause that only an event would give."""
    wanted = view.job.spec.inference.replicas
    short = view.stateful_set is not None and len(view.pods("inference")) < wanted
    return (
        short
        or (view.trainer_job is not None and view.last_trainer is None)
        or _lacks_workers(view)
        or any(_being_set_up(pod) for pod in view.pods())
    )


def _being_set_up(pod: Pod) -> bool:
    waits = {dig(container, "state", "waiting", "reason") for container in pod.containers}
    pending = pod.placed and pod.status.get("phase") == "Pending" and not pod.deleting
    sandboxed = pod.holds("PodReadyToStartContainers")
    return pending and not sandboxed and waits <= {"ContainerCreating", "PodInitializing"}


def _events(view: JobView, child: JobObject) -> list[Object]:
    """Newest first."""
    events = (event for event in view.warnings if event["uid"] == child.uid)
    return sorted(events, key=lambda event: (event["time"], event["message"]), reverse=True)


def _refusal(view: JobView, owner: JobObject | None, pods: list[Pod]) -> Notice | None:
    if owner is None:
        return None
    for event in _events(view, owner):
        time = moment(event["time"])
        if event["reason"] == "FailedCreate" and time and all(time >= p.created for p in pods):
            # What comes before names the pod, which for a Job differs at each try.
            why = re.split(r" is forbidden: | is invalid: ", event["message"], maxsplit=1)[-1]
            remedy = "Change podTemplate or resources, or the policy that refuses them."
            if "quota" in why:
                remedy = "Raise the quota, or change the job's resources to fit it."
            message = f"The cluster refuses the {owner.role} pods: {why}. {remedy}"
            return Notice(reason="PodRefused", message=message)
    return None


def _of_pod(view: JobView, pod: Pod) -> Notice | None:
    if pod.ready or pod.deleting:
        return None
    if not pod.placed:
        return _unplaced(view, pod)
    if _being_set_up(pod):
        return _set_up(view, pod)
    return next(_of_containers(view, pod), None)


def _unplaced(view: JobView, pod: Pod) -> Notice | None:
    condition = pod.condition("PodScheduled")
    if condition.get("reason") == "SchedulingGated":
        message = f"Pod {pod.name} waits for its queue to admit it. Check the queue's quota."
        return Notice(reason="Queued", message=message)
    if condition.get("status") != "False":
        return None
    asides = r" preemption: | no new claims| still not schedulable"
    why = re.split(asides, condition.get("message", ""))[0].rstrip("., ")
    binding = "unbound immediate" in why or f'"{view.job.run}" not found' in why
    if binding and not view.reached(pod.created, BIND_SECONDS):
        return None  # a new claim takes a moment to get its volume
    shares_claim = gpu.claim_name(view.job)
    if "persistentvolumeclaim" in why.lower():
        remedy = "Create the claim, or see with `kubectl describe pvc` why it has no volume."
    elif shares_claim and "device class" in why:
        remedy = "Install the GPUs' DRA driver, or name its class in sharedGPU.deviceClassName."
    elif shares_claim and "claim" in why:
        remedy = (
            "The job needs one free device of sharedGPU.deviceClassName, on a node with room for "
            "all its pods: see `kubectl get resourceslices,resourceclaims -A`."
        )
    elif "nvidia.com/" in why:
        side = "inference" if pod.role == "inference" else "trainer"
        remedy = f"Free or add GPUs, or lower {side}.replicas. For one GPU, set sharedGPU."
    else:
        remedy = "Add nodes, or change the job's resources, node selector or tolerations."
    return Notice(reason="Unschedulable", message=f"Pod {pod.name} fits no node: {why}. {remedy}")


def _set_up(view: JobView, pod: Pod) -> Notice | None:
    # A ConfigMap that is seconds old often misses the kubelet's cache once.
    events = [event for event in _events(view, pod) if "failed to sync" not in event["message"]]
    # The kubelet follows each cause with a time-out that says nothing.
    events.sort(key=lambda event: "timed out waiting" in event["message"])
    if not events:
        return None
    why, reason = events[0]["message"].rstrip(". "), "VolumeUnavailable"
    if "Multi-Attach" in why:
        remedy = (
            "A ReadWriteOnce claim serves one node: model.cache needs ReadWriteMany, or all pods "
            "on one node. After the loss of a node, the volume comes free within minutes."
        )
    elif events[0]["reason"] in ("FailedMount", "FailedAttachVolume"):
        remedy = "Create or mend it in the job's namespace."
    else:
        why = re.sub(r"[0-9a-f]{64}", "...", why)
        reason, remedy = "PodSetupFailed", "Check the node, and the pod's runtime class."
    return Notice(reason=reason, message=f"Pod {pod.name} cannot start: {why}. {remedy}")


def _of_containers(view: JobView, pod: Pod) -> Iterator[Notice]:
    for container in pod.containers:
        name, waiting = container["name"], dig(container, "state", "waiting") or {}
        reason, why = waiting.get("reason", ""), waiting.get("message", "")
        end = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
        if reason in PULL_ERRORS:
            head = (
                f"Pod {pod.name} cannot pull the image {container['image']}. "
                "Check its name, and the pull secrets. The kubelet says: "
            )
            # The kubelet alternates between the error and its back-off.
            before = view.job.status.message
            yield Notice(
                reason="ImagePullFailed", message=before if before.startswith(head) else head + why
            )
        elif reason in ("CreateContainerConfigError", "CreateContainerError"):
            message = (
                f"Container {name} of pod {pod.name} cannot be created: {why}. "
                "Create what is missing, or mend env or podTemplate."
            )
            yield Notice(reason="ContainerConfigError", message=message)
        elif end and end["exitCode"] and not container.get("ready") and pod.role == "inference":
            reason = "OOMKilled" if end.get("reason") == "OOMKilled" else "ReplicaCrashed"
            yield Notice(reason=reason, message=f"In pod {pod.name}, {describe_exit(name, end)}")
    if pod.cut_off:
        message = f"The node of pod {pod.name} does not answer. The pod will be replaced."
        yield Notice(reason="NodeLost", message=message)
