"""Talks to the running trainers. Each has a task of its own, so a silent one delays no other."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

import aiohttp

from rljob.api.wire import COORDINATOR_PORT, Report
from rljob_operator.builders.settings import for_layout, settings
from rljob_operator.job import ManagedJob
from rljob_operator.objects import Pod
from rljob_operator.policies.rolling_update import recorded_refusal
from rljob_operator.view import PollResult

POLL_SECONDS = 2
TIMEOUT_SECONDS = 3
MAX_REPORT_BYTES = 1 << 20


class ReportPoller:
    def __init__(self, changed: Callable[[str], None]) -> None:
        self._changed = changed
        self._lines: dict[str, _Poller] = {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS),
        )

    def follow(self, job: ManagedJob, pod: Pod | None) -> PollResult | None:
        """What is known of `pod`, the job's trainer. None until the first request has ended."""
        line = self._lines.get(job.uid)
        address = pod.status.get("podIP") if pod else None
        if not pod or not address or pod.state("trainer", "running") is None or job.finished:
            self.forget(job.uid)
            return PollResult()
        if not line or line.pod != pod.uid:
            self.forget(job.uid)
            line = _Poller(self._session, job, pod, lambda: self._changed(job.uid))
            self._lines[job.uid] = line
        if job.generation > line.job.generation:
            line.job = job
            line.news.set()
        return line.poll

    def forget(self, uid: str) -> None:
        if line := self._lines.pop(uid, None):
            line.task.cancel()

    async def close(self) -> None:
        for uid in list(self._lines):
            self.forget(uid)
        await self._session.close()


class _NoReport(Exception):
    pass


class _Rejected(_NoReport):
    pass


class _Poller:
    def __init__(
        self, session: aiohttp.ClientSession, job: ManagedJob, pod: Pod, changed: Callable[[], None]
    ) -> None:
        address = pod.status["podIP"]
        self._url = f"http://{f'[{address}]' if ':' in address else address}:{COORDINATOR_PORT}/v1"
        self._session = session
        self._changed = changed
        self._layout = pod.layout
        self.job = job
        self.pod = pod.uid
        self.poll: PollResult | None = None
        self.news = asyncio.Event()
        self.task = asyncio.create_task(self._poll())

    async def _poll(self) -> None:
        while True:
            self.news.clear()
            poll = await self._exchange(self.poll or PollResult())
            if poll != self.poll:
                self.poll = poll
                self._changed()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.news.wait(), POLL_SECONDS)

    async def _exchange(self, before: PollResult) -> PollResult:
        try:
            report = await self._ask("GET", "report")
            # A trainer that has yet to see the model would take what its forerunner refused.
            too_early = report.state == "Starting" and recorded_refusal(self.job)
            if report.generation >= self.job.generation or too_early:
                return PollResult(report)
            return await self._deliver(self.job, report)
        except _NoReport as error:
            since = before.silent_since or datetime.now(UTC)
            return replace(before, error=str(error), silent_since=since)

    async def _deliver(self, job: ManagedJob, report: Report) -> PollResult:
        try:
            report = await self._ask("PUT", "settings", for_layout(settings(job), self._layout))
        except _Rejected as error:
            return PollResult(report, refusal=str(error), refused_generation=job.generation)
        if report.generation >= job.generation:
            return PollResult(report)
        why = report.applying.message if report.applying else "it gives no reason"
        return PollResult(report, refusal=why, refused_generation=job.generation)

    async def _ask(self, method: str, route: str, body: object = None) -> Report:
        """A trainer runs its user's code, so nothing about its answer is taken on trust."""
        headers = {"Authorization": f"Bearer {self.job.token('job')}"}
        try:
            async with self._session.request(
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
