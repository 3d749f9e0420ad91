"""One pass over one job: look, decide, create, write the status once, and only then delete."""

import logging
from dataclasses import replace
from datetime import UTC, datetime

from pydantic import ValidationError

from rljob.api.wire import Notice
from rljob_operator.builders.merge import TemplateError
from rljob_operator.changes import Create, Patch, changes
from rljob_operator.cleanup import deletions
from rljob_operator.config import OperatorConfig
from rljob_operator.job import ManagedJob
from rljob_operator.kube.cache import Cache, owner, vanished, version
from rljob_operator.kube.client import ApiError, KubeClient
from rljob_operator.kube.warnings import WarningEvents
from rljob_operator.objects import UID_LABEL, WATCHED, Object, dig
from rljob_operator.plan import Plan, decide
from rljob_operator.policies import deadline
from rljob_operator.reports import ReportPoller
from rljob_operator.status import diagnosis, events
from rljob_operator.status.fields import next_status
from rljob_operator.status.phase import assess
from rljob_operator.view import JobView, PollResult

log = logging.getLogger(__name__)

RECHECK_SECONDS = 5
NO_DRA = (
    "sharedGPU.mode is DRA, but the cluster does not serve resource.k8s.io/v1, which came with "
    "Kubernetes 1.34. Upgrade it, or create the job again with sharedGPU.mode TimeSlicing."
)


class WriteRefused(Exception):
    def __init__(self, reason: str, message: str) -> None:
        self.notice = Notice(reason=reason, message=message)


class Controller:
    def __init__(
        self,
        config: OperatorConfig,
        key: bytes,
        kube: KubeClient,
        cache: Cache,
        reports: ReportPoller,
    ) -> None:
        self._config = config
        self._key = key
        self._kube = kube
        self._cache = cache
        self._reports = reports
        self._warnings = WarningEvents(kube)
        self._announced: dict[str, set[str]] = {}
        self._made: dict[str, set[str]] = {}
        """What a refused job has been given of the kinds that we cannot read."""

    async def reconcile(self, uid: str) -> float | None:
        """Returns the seconds until the job needs another pass even if nothing changes."""
        if not (seen := await self._look(uid)):
            return None
        body, view = seen
        plan = decide(view)
        if _is_irreversible(view, plan):
            await self._read_afresh(body)
            if not (seen := await self._look(uid)):
                return None
            body, view = seen
            plan = decide(view)

        refusal = await self._write_children(view, plan)
        unwanted = deletions(view, replace(plan, stop_trainer=False) if refusal else plan)
        if plan.launch:
            view = replace(view, children=self._cache.children(uid), poll=PollResult())
        waiting = plan.runs and diagnosis.needs_events(view)
        if waiting or plan.retry_time != view.job.status.retry_time:
            uids = [child.uid for child in view.children]
            view.warnings = await self._warnings.about(view.job.namespace, uids)
        await self._write_status(body, view, plan, refusal)

        for deletion in unwanted:
            log.info("%s: deleting %s %s", _name(body), deletion.child.kind, deletion.child.name)
            await self._kube.delete(deletion.child.body, force=deletion.force)
        if deadline.expired(view):
            await self._kube.delete(body, unchanged=True)

        delays = [RECHECK_SECONDS] if waiting or refusal else []
        until_wake = [(view.wake - datetime.now(UTC)).total_seconds()] if view.wake else []
        return min([*delays, *until_wake], default=None)

    async def _look(self, uid: str) -> tuple[Object, JobView] | None:
        body = self._cache.job(uid)
        if body is None or "deletionTimestamp" in body["metadata"]:
            self._reports.forget(uid)
            self._announced.pop(uid, None)
            self._made.pop(uid, None)
            return None
        try:
            job = ManagedJob.parse(body, self._config, self._key)
        except ValidationError as error:
            await self._reject(body, error)
            return None
        view = JobView(job, self._cache.children(uid), datetime.now(UTC))
        view.deleted_leader, view.evicted_replica = (
            self._cache.deleted_leader.get(uid),
            self._cache.evicted_replica.get(uid),
        )
        poll = self._reports.follow(job, view.trainer)
        if poll is None:
            return None  # a status without the report would forget what the last one said
        view.poll = poll
        return body, view

    async def _reject(self, body: Object, error: ValidationError) -> None:
        first = error.errors()[0]
        message = (
            f"This operator cannot read {'.'.join(map(str, first['loc'])) or 'the spec'}: "
            f"{first['msg']}. Mend it, or install the operator and the CRD from one release."
        )
        status = body.get("status", {})
        if status.get("message") != message:
            status = {"phase": "Pending"} | status | {"message": message}
            self._cache.store(await self._kube.set_status(body, status))

    async def _read_afresh(self, body: Object) -> None:
        """Watches of different kinds lag by different amounts."""
        namespace, uid = body["metadata"]["namespace"], body["metadata"]["uid"]
        current = await self._kube.get("RLJob", namespace, body["metadata"]["name"])
        if current is None or current["metadata"]["uid"] != uid:
            self._cache.remove(body)
            return
        self._cache.store(current)
        # Owners first: a Job that has failed then shows the pod that made it fail.
        for kind in ("Job", "StatefulSet", "Pod"):
            pages = self._kube.pages(kind, namespace, labelSelector=f"{UID_LABEL}={uid}")
            listing = [page async for page in pages]
            items = [item for page in listing for item in page["items"]]
            for gone in vanished(self._cache.bodies(kind, uid), items, version(listing[0])):
                self._cache.remove(gone)
            for item in items:
                self._cache.store(item)

    async def _write_children(self, view: JobView, plan: Plan) -> Notice | None:
        """A refused update holds up nothing else. A refused creation holds up what follows it."""
        refusal, made = None, self._made.pop(view.job.uid, set())
        try:
            for change in changes(view, plan):
                if isinstance(change, Patch):
                    refusal = await self._update(change) or refusal
                elif (kind := change.body["kind"]) not in made:
                    await self._create(view.job, change)
                    made |= {kind} - WATCHED.keys()
        except TemplateError as error:
            return Notice(reason="InvalidPodTemplate", message=f"{error}.")
        except WriteRefused as refused:
            self._made[view.job.uid] = made
            return refused.notice
        return refusal

    async def _create(self, job: ManagedJob, change: Create) -> None:
        kind, name = change.body["kind"], change.body["metadata"]["name"]
        before = job.condition("SettingsApplied")
        was_taken = kind in WATCHED and before and before.reason == "NameTaken"
        if was_taken and await self._exists(job, kind, name):
            return
        try:
            created = await self._kube.create(change.body, dry_run=change.dry_run)
        except ApiError as error:
            if kind == "ResourceClaim" and error.status == 404:
                raise WriteRefused("DRAUnavailable", NO_DRA) from None
            if error.refused:
                raise WriteRefused("ObjectRefused", _refusal(kind, name, error)) from None
            # The names of the Secret and the claims come from the UID, so they can only be ours.
            if error.status != 409 or (kind in WATCHED and not await self._exists(job, kind, name)):
                raise
            return
        if not change.dry_run:
            log.info("%s/%s: created %s %s", job.namespace, job.name, kind, name)
            if kind in WATCHED:
                self._cache.store(created)

    async def _exists(self, job: ManagedJob, kind: str, name: str) -> bool:
        found = await self._kube.get(kind, job.namespace, name)
        if found and owner(found) != job.uid:
            message = f"{kind} {name} is not this job's. Delete it, or give the job another name."
            if dig(found, "metadata", "labels", UID_LABEL):
                message = f"{kind} {name} is an earlier RLJob's. If it stays, delete it."
            raise WriteRefused("NameTaken", message)
        if found:
            self._cache.store(found)
        return found is not None

    async def _update(self, change: Patch) -> Notice | None:
        child = change.child
        try:
            self._cache.store(await self._kube.update(child.body, change.values))
        except ApiError as error:
            if not error.refused:
                raise
            return Notice(reason="ObjectRefused", message=_refusal(child.kind, child.name, error))
        return None

    async def _write_status(
        self, body: Object, view: JobView, plan: Plan, refusal: Notice | None
    ) -> None:
        assessment = assess(view, plan, refusal)
        status = next_status(view, plan, assessment, refusal)
        news: list[Object] = []
        if status != view.job.status:
            written = await self._kube.set_status(body, status.to_dict())
            # New figures alone call for no further pass, and they are most of what is written.
            self._cache.store(written, quietly=status.conditions == view.job.status.conditions)
            news += events.transitions(view, plan, assessment, status)
        warnings = {event["metadata"]["name"]: event for event in events.warnings(view)}
        if warnings and not view.job.finished:
            announced = self._announced.get(view.job.uid, set())
            news += [event for name, event in warnings.items() if name not in announced]
            self._announced[view.job.uid] = set(warnings)
        for event in news:
            log.info("%s: %s: %s", _name(body), event["reason"], event["message"])
            try:
                await self._kube.create(event)
            except ApiError as error:
                if error.status != 409:
                    log.warning("%s: an event was lost: %s", _name(body), error)


def _is_irreversible(view: JobView, plan: Plan) -> bool:
    """Whether the plan does something that cannot be taken back."""
    restarts = plan.launch is not None and plan.launch.attempt > 1
    ends = plan.ending is not None and not view.job.finished
    return restarts or ends or bool(deletions(view, plan))


def _refusal(kind: str, name: str, error: ApiError) -> str:
    remedy = "Raise the quota." if "quota" in str(error) else "Mend the spec, or the policy."
    return f"The API server refuses {kind} {name}: {str(error)[-1500:].rstrip('.')}. {remedy}"


def _name(body: Object) -> str:
    return f"{body['metadata']['namespace']}/{body['metadata']['name']}"
