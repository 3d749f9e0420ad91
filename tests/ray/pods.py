"""A leader in the test's event loop, and workers as processes. No Ray starts."""

import asyncio
import os
import random
import sys

from rljob.api.group import GROUP_PORT, GROUP_TOKEN_VARIABLE
from rljob.api.reasons import Reason
from rljob.api.workload import Trainer
from rljob.core import serving
from rljob.core.concurrency import Supervisor, cancel, race
from rljob.core.notices import Notices
from rljob.ray.leader import Leader
from tests.rig import until

TOKEN, ATTEMPT = "group-token", 2


def address():
    """All pods use one port, so each has a loopback address of its own."""
    return ".".join(["127", *(str(random.SystemRandom().randrange(2, 250)) for _ in range(3))])


class Pods:
    def __init__(self, scratch):
        self._scratch, self.host = scratch, address()
        self.outcome = asyncio.get_running_loop().create_future()
        """What the attempt returns or raises."""
        self.over = False
        """Whether the leader has been given the outcome."""
        self._workers, self._tasks = [], []

    def lead(self, replicas=2):
        self.notices, self.supervisor = Notices(), Supervisor()
        self.leader = Leader(
            Trainer(replicas=replicas),
            ATTEMPT,
            self.notices,
            self.supervisor,
            self.host,
            TOKEN,
            self._scratch,
        )
        self._tasks.append(
            task := asyncio.create_task(self.leader.oversee(self._run, asyncio.Event()))
        )
        return task

    async def worker(self, name="second", *, attempt=ATTEMPT, token=TOKEN):
        process = await asyncio.create_subprocess_exec(
            *(
                sys.executable,
                "-m",
                "rljob.ray.worker",
                f"--leader={serving.url(self.host, GROUP_PORT)}",
            ),
            *(f"--attempt={attempt}", f"--name={name}", f"--host={address()}"),
            env=os.environ | {GROUP_TOKEN_VARIABLE: token, "POD": name},
            stderr=asyncio.subprocess.PIPE,
        )
        self._workers.append(process)
        return process

    @property
    def waiting(self):
        notice = self.notices.holdups.get(Reason.WAITING_FOR_WORKERS)
        return notice and notice.message

    async def gathered(self):
        await asyncio.sleep(0)
        await until(lambda: not self.waiting)

    async def close(self):
        await cancel(self._tasks)
        for process in self._workers:
            if process.returncode is None:
                process.kill()
            await process.wait()

    async def _run(self, halt):
        async def work():
            return await self.outcome

        try:
            return await race(work(), self.supervisor.failure())
        finally:
            await self.supervisor.cancel()
            self.over = True


async def says(process, words):
    async with asyncio.timeout(120):
        while words not in (line := (await process.stderr.readline()).decode()):
            assert line, f"it ended without saying {words!r}"
