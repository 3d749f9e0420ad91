"""Gathers what a job's decisions need to know of its namespace and of other jobs."""

from collections.abc import Callable

from pydantic import ValidationError

from rljob_operator.job import ManagedJob
from rljob_operator.objects import JobCache, JobObject
from rljob_operator.view import JobView, Surroundings


class Surveyor:
    """Reads them from the cache. Only a job that waits for room has the others parsed."""

    def __init__(self, cache: JobCache, manage: Callable[[JobObject], ManagedJob]) -> None:
        self._cache, self._manage = cache, manage
        self._parsed: dict[str, ManagedJob] = {}

    def around(self, view: JobView) -> Surroundings:
        return Surroundings(
            quotas=self._cache.quotas(view.job.namespace),
            jobs=self._jobs,
            neighbours=self._neighbours,
            freed=self._cache.freed,
            vacated=self._cache.vacated.get(view.job.uid),
        )

    def forget(self, uid: str) -> None:
        self._parsed.pop(uid, None)

    def _jobs(self) -> list[JobObject]:
        # Times have whole seconds. The sort is stable, so the order of arrival breaks a tie.
        return sorted(self._cache.owners, key=lambda job: job.created)

    def _neighbours(self, view: JobView) -> list[JobView]:
        views = []
        for seen in self._jobs():
            if seen.uid == view.job.uid:
                views.append(view)
            elif seen.namespace == view.job.namespace and (job := self._unfinished(seen)):
                views.append(JobView(job, self._cache.children(seen.uid), view.now))
                views[-1].served = view.served
        return views

    def _unfinished(self, seen: JobObject) -> ManagedJob | None:
        if seen.deleting or "completionTime" in seen.status:
            self.forget(seen.uid)
            return None
        if seen.uid not in self._parsed or self._parsed[seen.uid].seen is not seen:
            try:
                self._parsed[seen.uid] = self._manage(seen)
            except ValidationError:
                return None
        return self._parsed[seen.uid]
