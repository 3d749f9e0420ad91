"""Keeps one vLLM and its sidecar running, as a kubelet would."""

import asyncio
import contextlib
import logging
import os
import shutil
import sys
import time
from pathlib import Path
from typing import NoReturn

import aiohttp

from rljob.api.engine import engine_command, engine_environment, teacher_command, vllm_environment
from rljob.api.spec import Spec
from rljob.api.teacher import Teacher
from rljob.core.concurrency import race
from rljob.core.errors import JobError, Reason
from rljob.local.process import Program, loopback, url
from rljob.store.layout import log_file

log = logging.getLogger(__name__)
UNHEALTHY_SECONDS = 30
FROZEN_SECONDS = 15
"""Shorter, so that a frozen sidecar is replaced before its vLLM is blamed."""
ENGINE_RESTARTS = 3
SIDECAR_STARTS_PER_MINUTE = 10


def find_vllm() -> str:
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if vllm := shutil.which("vllm", path=path):
        return vllm
    message = "there is no `vllm` on PATH or beside this Python; install vLLM"
    raise JobError(Reason.NO_ENGINE, message)


class LocalServer:
    """One vLLM on a Unix socket, and the sidecar that serves for it and says how it is."""

    _engine: Program
    _sidecar: Program

    def __init__(self, name: str, scratch: Path) -> None:
        self.name = name
        self._sock, self._address = loopback(), scratch / f"{name}.sock"
        self._came_up = False

    async def run(self) -> None:
        with contextlib.closing(self):
            await race(self._keep_engine(), self._keep_sidecar())

    def close(self) -> None:
        for sock in self._sidecar.sockets:
            sock.close()

    async def _keep_engine(self) -> NoReturn:
        tries = 1  # one that has never worked is not tried again
        while True:
            self._came_up = False
            self._address.unlink(missing_ok=True)
            async with self._engine.running() as process:
                await race(process.wait(), self._until_unhealthy())
            tries = ENGINE_RESTARTS if self._came_up else tries - 1
            cause = self._engine.last_words()
            if not tries:
                raise JobError(Reason.ENGINE_FAILED, f"vLLM did not start: {cause}")
            log.warning("restarting the vLLM of %s: %s", self.name, cause)
            # Its GPU memory must be free again, and the sidecar must have noticed.
            await asyncio.sleep(2 if self._came_up else 15)

    async def _keep_sidecar(self) -> NoReturn:
        starts: list[float] = []
        while len(starts) < SIDECAR_STARTS_PER_MINUTE:
            starts = [*(at for at in starts if at > time.monotonic() - 60), time.monotonic()]
            async with self._sidecar.running() as process:
                await race(process.wait(), self._until_sidecar_frozen())
        cause = self._sidecar.last_words()
        raise JobError(Reason.SIDECAR_FAILED, f"the sidecar keeps ending: {cause}")

    async def _until_sidecar_frozen(self) -> None:
        """Return once the sidecar, having answered before, takes requests and answers none."""
        answered, timeout = False, aiohttp.ClientTimeout(total=FROZEN_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout) as session:
            while True:
                try:
                    async with session.get(f"{url(self._sock)}/healthz"):
                        answered = True
                except aiohttp.ClientError:
                    pass
                except TimeoutError:
                    if answered:
                        log.warning("restarting the sidecar of %s: it is stuck", self.name)
                        return
                await asyncio.sleep(1)

    async def _until_unhealthy(self) -> None:
        healthy_at = time.monotonic()
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as session:
            while not self._came_up or time.monotonic() - healthy_at < UNHEALTHY_SECONDS:
                await asyncio.sleep(1)
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    async with session.get(f"{url(self._sock)}/engine/healthz") as response:
                        if response.ok:
                            self._came_up, healthy_at = True, time.monotonic()


class LocalReplica(LocalServer):
    """A replica of the policy."""

    def __init__(
        self,
        name: str,
        spec: Spec,
        *,
        coordinator: str,
        scratch: Path,
        output: Path,
        engine_env: dict[str, str],
        sidecar_env: dict[str, str],
    ) -> None:
        vllm, folder = find_vllm(), scratch / name
        super().__init__(name, scratch)
        chat = loopback()
        self.chat_url = f"{url(chat)}/v1"
        self._engine = Program(
            engine_command(spec, vllm=vllm, folder=str(folder), listen=[f"--uds={self._address}"]),
            engine_environment(spec) | engine_env,
            output / log_file(f"{name}-vllm"),
            grace_seconds=2,
        )
        self._sidecar = Program(
            [
                *(sys.executable, "-P", "-m", "rljob.sidecar", f"--name={name}"),
                *(f"--url={url(self._sock)}", f"--coordinator={coordinator}"),
                *(f"--folder={folder}", f"--engine={self._address}"),
                *(f"--fd={self._sock.fileno()}", f"--chat-fd={chat.fileno()}"),
                *(["--routing"] if spec.router_replay.enabled else []),
                *(["--full-weights"] if spec.training.full_weights else []),
            ],
            sidecar_env,
            output / log_file(f"{name}-sidecar"),
            sockets=[self._sock, chat],
        )


class LocalTeacher(LocalServer):
    """A replica of the teacher."""

    def __init__(
        self,
        name: str,
        spec: Spec,
        teacher: Teacher,
        *,
        scratch: Path,
        output: Path,
        engine_env: dict[str, str],
        sidecar_env: dict[str, str],
    ) -> None:
        vllm = find_vllm()
        super().__init__(name, scratch)
        self.url = f"{url(self._sock)}/v1"
        self._engine = Program(
            teacher_command(spec, teacher, vllm=vllm, listen=[f"--uds={self._address}"]),
            vllm_environment(teacher.gpus) | engine_env,
            output / log_file(f"{name}-vllm"),
            grace_seconds=2,
        )
        self._sidecar = Program(
            [
                *(sys.executable, "-P", "-m", "rljob.sidecar.teacher"),
                *(f"--engine={self._address}", f"--fd={self._sock.fileno()}"),
            ],
            sidecar_env,
            output / log_file(f"{name}-sidecar"),
            sockets=[self._sock],
        )
