"""Polls the running trainers for their reports, and delivers new settings to them."""

import asyncio
import contextlib
from collections.abc import Callable
from datetime import UTC, datetime

import aiohttp

from rljob.api.status import Status
from rljob.api.wire import COORDINATOR_PORT, Account, Report
from rljob_operator.builders.settings import edit
from rljob_operator.job import ManagedJob
from rljob_operator.objects import Pod
from rljob_operator.policies.rolling_update import recorded_refusal
from rljob_operator.view import PollResult

POLL_SECONDS = 2
TIMEOUT_SECONDS = 3
MAX_REPORT_BYTES = 1 << 20


class ReportPoller:
    """Gives each trainer a task of its own, so that a silent one delays no other."""

    def __init__(self, changed: Callable[[str], None]) -> None:
        self.changed = changed
        self._tasks: dict[str, _PollTask] = {}
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS),
        )

    def follow(self, job: ManagedJob, pod: Pod | None) -> PollResult | None:
        """What is known of `pod`, the job's leader. None until the first request has ended."""
        if job.finished or not (pod and pod.ip and pod.trainer and pod.trainer.running):
            self.forget(job.uid)
            return PollResult()
        poll = self._tasks.get(job.uid)
        if not poll or poll.pod.uid != pod.uid:
            self.forget(job.uid)
            poll = self._tasks[job.uid] = _PollTask(self, job, pod)
        if job.generation > poll.job.generation:
            poll.job = job
            poll.edited.set()
        return poll.result

    def share(self, uid: str, status: Status) -> None:
        """Has the next requests carry this status's account, which the run's folder keeps."""
        if poll := self._tasks.get(uid):
            poll.account = _account(status)

    def forget(self, uid: str) -> None:
        if poll := self._tasks.pop(uid, None):
            poll.task.cancel()

    async def aclose(self) -> None:
        for uid in list(self._tasks):
            self.forget(uid)
        await self.session.close()


def _account(status: Status) -> Account:
    return Account(submitter=status.submitter, usage=status.usage)


class _NoReport(Exception):
    """A request brought no report."""


class _Rejected(_NoReport):
    """The trainer answered with a 4xx status."""


class _PollTask:
    """Polls one leader: at intervals, and at once after an edit."""

    def __init__(self, poller: ReportPoller, job: ManagedJob, pod: Pod) -> None:
        self._url = f"http://{f'[{pod.ip}]' if ':' in pod.ip else pod.ip}:{COORDINATOR_PORT}/v1"
        self._poller, self.job, self.pod = poller, job, pod
        self.account = _account(job.status)
        self.result: PollResult | None = None
        self.edited = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while True:
            self.edited.clear()
            if (result := await self._poll(self.result or PollResult())) != self.result:
                self.result = result
                self._poller.changed(self.job.uid)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.edited.wait(), POLL_SECONDS)

    async def _poll(self, before: PollResult) -> PollResult:
        try:
            report = await self._ask("GET", "report")
            # A trainer that has yet to see the model would take what its forerunner refused.
            too_early = report.state == "Starting" and recorded_refusal(self.job)
            if report.generation >= self.job.generation or too_early:
                return PollResult(report)
            return await self._deliver(self.job, report)
        except _NoReport as error:
            since = before.silent_since or datetime.now(UTC)
            return before._replace(error=str(error), silent_since=since)

    async def _deliver(self, job: ManagedJob, report: Report) -> PollResult:
        try:
            report = await self._ask("PUT", "settings", edit(job, self.pod.layout))
        except _Rejected as error:
            return PollResult(report, refusal=str(error), refused_generation=job.generation)
        if report.generation >= job.generation:
            return PollResult(report)
        why = report.applying.message if report.applying else "it gives no reason"
        return PollResult(report, refusal=why, refused_generation=job.generation)

    async def _ask(self, method: str, route: str, body: object = None) -> Report:
        """Makes one request. A trainer runs its user's code, so its answer is not trusted."""
        headers = {"Authorization": f"Bearer {self.job.token('job')}"}
        headers |= self.account.header
        try:
            async with self._poller.session.request(
                method, f"{self._url}/{route}", json=body, headers=headers, allow_redirects=False
            ) as response:
                data = b""
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > MAX_REPORT_BYTES:
                        raise _NoReport("the answer is too long")
        except TimeoutError:
            raise _NoReport("no answer") from None
        except aiohttp.ClientError:
            raise _NoReport("the connection failed") from None
        if response.status != 200:
            kind = _Rejected if 400 <= response.status < 500 else _NoReport
            raise kind(f"HTTP {response.status}: {data[:500].decode(errors='replace')}")
        try:
            return Report.model_validate_json(data)
        except ValueError:
            raise _NoReport("the answer is not a report") from None
