"""How adapters reach many replicas, and what a large one costs a sidecar.

    python -m benchmarks.fanout [--replicas 64] [--megabytes 16] [--link-mbit 0] [--large-gb 3]

Each sidecar is a real process. The coordinator and the fake engines share this one. It fails if the
coordinator sends more than four copies of an adapter, or a killed peer costs the run anything.

Loopback has no limit, so without --link-mbit the times only show the CPU's work. With it, each
server can send only so fast. That needs `tc`, and the right to make a network namespace.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import aiohttp
import psutil

from rljob.api.wire import TOKEN_VARIABLE
from rljob.core.concurrency import cancel, race, together
from rljob.local.process import Program, loopback, url
from rljob.replicas import fanout
from rljob.store.layout import ADAPTER_WEIGHTS as WEIGHTS
from tests.rig import TOKEN, Rig, Trainer
from tests.sidecar.test_fanout import Padded
from tests.sidecar.test_metrics import scrape

ROUNDS = 3
ISOLATED = "RLJOB_BENCHMARK_ISOLATED"


@dataclass
class Sidecar:
    url: str
    process: asyncio.subprocess.Process

    def is_uploading(self, size: int) -> bool:
        files = psutil.Process(self.process.pid).open_files()
        return any(
            f.path.endswith(WEIGHTS) and f.mode == "r" and 0 < f.position < size / 2 for f in files
        )

    def mebibytes(self) -> float:
        """Its peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


@contextlib.asynccontextmanager
async def cluster(count: int) -> AsyncIterator[tuple[Rig, list[Sidecar]]]:
    async with contextlib.AsyncExitStack() as stack:
        rig = Rig(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rljob-"))))
        stack.push_async_callback(rig.close)
        sidecars = []
        for number in range(count):
            engine, name = await rig.engine(), f"replica-{number}"
            with loopback() as sock:
                command = [sys.executable, "-m", "rljob.sidecar", f"--name={name}"]
                command += [f"--url={url(sock)}", f"--fd={sock.fileno()}"]
                command += [f"--coordinator={rig.url}", f"--engine={engine.address}"]
                command += [f"--folder={rig.folder / name}"]
                log = rig.folder / f"{name}.log"
                program = Program(command, {TOKEN_VARIABLE: TOKEN}, log, [sock])
                started = await stack.enter_async_context(program.running())
                sidecars.append(Sidecar(url(sock), started))
        await together(scrape(sidecar.url) for sidecar in sidecars)
        yield rig, sidecars
        for sidecar in sidecars:  # else each would drain in turn
            sidecar.process.kill()
            await sidecar.process.wait()


def limit_links(urls: list[str], mbit: int) -> None:
    """What each server sends shares one link. Only ever in our own network namespace."""
    rules = ["qdisc replace dev lo root handle 1: htb"]
    for number, address in enumerate(urls, 1):
        port = address.rpartition(":")[2]
        rules += [
            f"class replace dev lo parent 1: classid 1:{number} htb rate {mbit}mbit quantum 65536",
            f"filter add dev lo prio 1 u32 match ip sport {port} 0xffff flowid 1:{number}",
        ]
    subprocess.run(["tc", "-batch", "-"], input="\n".join(rules), text=True, check=True)


async def until_serving(trainer: Trainer, version: int, count: int) -> None:
    pool = trainer.attempt.pool

    def done() -> bool:
        newest = map(pool.newest, pool.ready)
        return sum(bool(one and one.version == version) for one in newest) >= count

    async with asyncio.timeout(300):
        await trainer.attempt.pool.changes.until(done)


async def step(trainer: Trainer, count: int) -> tuple[float, float]:
    """Let one update through. Return the seconds until `count` serve it, and the copies sent."""
    attempt, version = trainer.attempt, len(trainer.learner.steps) + 1

    def sent() -> float:
        return attempt.metrics.get_sample_value("rljob_adapter_sent_bytes_total") or 0

    before = sent()
    trainer.child.awake.set()
    await attempt.pool.changes.until(lambda: attempt.publisher.wanted[-1].version == version)
    trainer.child.awake.clear()
    began, size = time.monotonic(), attempt.publisher.wanted[-1].size
    await until_serving(trainer, version, count)
    return time.monotonic() - began, (sent() - before) / size


async def kill_an_uploader(sidecars: list[Sidecar], size: int) -> None:
    def find() -> Sidecar | None:
        return next((one for one in sidecars if one.is_uploading(size)), None)

    while not (victim := await asyncio.to_thread(find)):
        await asyncio.sleep(0.005)
    victim.process.kill()
    sidecars.remove(victim)


async def many(count: int, size: int, mbit: int) -> None:
    async with cluster(count) as (rig, sidecars):
        if mbit:
            limit_links([rig.url, *(sidecar.url for sidecar in sidecars)], mbit)
        rig.task.rows = 100 * count
        rig.set(rollout={"promptsPerStep": count}, sync={"maxStaleness": 0})
        rig.set(training={"steps": ROUNDS + 4})
        trainer = rig.trainer(learner=Padded(size))
        trainer.child.awake.clear()
        await until_serving(trainer, 0, count)

        print(f"{count} replicas, {size / 1e6:.0f} MB, {mbit or 'unlimited'} Mbit/s a link")
        times, copies = zip(*[await step(trainer, count) for _ in range(ROUNDS)], strict=True)
        print(f"  through peers: {statistics.median(times):.2f} s, at most {max(copies):g} copies")
        with mock.patch.object(fanout, "COPIES", count):
            seconds, direct = await step(trainer, count)
        print(f"  all from the coordinator: {seconds:.2f} s, {direct:g} copies", flush=True)
        assert max(copies) <= 4
        if count <= fanout.COPIES + 1:
            return

        killer = asyncio.create_task(kill_an_uploader(sidecars, size))
        seconds, sent = await step(trainer, count - 1)
        await cancel([killer])
        figures = await together(scrape(sidecar.url) for sidecar in sidecars)
        broken = sum(one["adapter_fetch_failures_total peer"] for one in figures)
        print(f"  a peer killed: {seconds:.2f} s, {sent:g} copies, {broken:g} transfers broken")
        assert broken, "no transfer was under way: use a larger adapter"
        assert sent <= 4
        trainer.child.awake.set()
        assert not (await trainer.succeeds()).warnings
        rig.assert_whole_history()
        print(
            f"  the run succeeded; a sidecar's peak: {max(s.mebibytes() for s in sidecars):.0f} MiB"
        )


async def large(size: int) -> None:
    """One sidecar fetches from the coordinator, and the other from the first."""
    slowest = 0.0

    async def probe(session: aiohttp.ClientSession, sidecar: Sidecar) -> None:
        nonlocal slowest
        while True:
            began = time.monotonic()
            async with session.get(f"{sidecar.url}/healthz", raise_for_status=True):
                slowest = max(slowest, time.monotonic() - began)
            await asyncio.sleep(0.05)

    async with cluster(2) as (rig, sidecars), aiohttp.ClientSession() as session:
        idle = max(sidecar.mebibytes() for sidecar in sidecars)
        rig.set(sync={"verify": False})
        with mock.patch.object(fanout, "COPIES", 1):
            trainer = rig.trainer(learner=Padded(size))
            trainer.child.awake.clear()
            await trainer.attempt.pool.changes.until(lambda: trainer.attempt.publisher.wanted)
            began = time.monotonic()
            await race(until_serving(trainer, 0, 2), *(probe(session, one) for one in sidecars))
        print(
            f"{size / 1e9:g} GB over two hops: {time.monotonic() - began:.1f} s; a sidecar's peak: "
            f"{max(sidecar.mebibytes() for sidecar in sidecars):.0f} MiB ({idle:.0f} idle); "
            f"its slowest health check: {slowest:.2f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=64, help="0 leaves this part out")
    parser.add_argument("--megabytes", type=int, default=16)
    parser.add_argument("--link-mbit", type=int, default=0)
    parser.add_argument("--large-gb", type=float, default=3, help="0 leaves this part out")
    args = parser.parse_args()
    if args.replicas and args.link_mbit and not os.environ.get(ISOLATED):
        again = [sys.executable, "-m", "benchmarks.fanout", *sys.argv[1:], "--large-gb=0"]
        isolate = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && "$@"']
        subprocess.run([*isolate, "sh", *again], env=os.environ | {ISOLATED: "1"}, check=True)
    elif args.replicas:
        asyncio.run(many(args.replicas, args.megabytes * 10**6, args.link_mbit))
    if args.large_gb:
        asyncio.run(large(int(args.large_gb * 1e9)))


if __name__ == "__main__":
    main()
