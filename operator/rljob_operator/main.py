"""Starts the operator: wins the Lease, then watches and reconciles until it is stopped."""

import argparse
import asyncio
import base64
import contextlib
import gc
import logging
import secrets
import signal
import sys
from pathlib import Path

import yaml
from aiohttp import web
from prometheus_client import REGISTRY, disable_created_metrics
from prometheus_client.aiohttp import make_aiohttp_handler

from rljob.core.concurrency import race
from rljob.core.text import plain
from rljob_operator.config import OperatorConfig
from rljob_operator.controller import Controller
from rljob_operator.kube import discovery
from rljob_operator.kube.client import KubeClient
from rljob_operator.kube.lease import Lease
from rljob_operator.kube.queue import WorkQueue
from rljob_operator.kube.watches import Watches
from rljob_operator.metrics import DEAD_WATCHES, LEADER, QUEUE_DEPTH, JobCollector
from rljob_operator.objects import KINDS, OPTIONAL, WATCHED, JobCache

log = logging.getLogger(__name__)

WORKERS = 16
API_SERVER_DEPTH = 10_000


class PlainFormatter(logging.Formatter):
    """Keeps what a job says from steering a terminal, or from passing for a line of ours."""

    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record)).replace("\n", "\n    ")


def main() -> None:
    parser = argparse.ArgumentParser("rljob_operator", description="Runs RLJobs.")
    parser.add_argument("--config", type=Path, required=True, help="as the chart writes it")
    parser.add_argument("--host", help="for /healthz and /metrics; by default all addresses")
    parser.add_argument("--port", type=int, default=8081)
    args = parser.parse_args()
    handler = logging.StreamHandler()
    handler.setFormatter(PlainFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    sys.setrecursionlimit(API_SERVER_DEPTH + 1000)  # else one deep object would end kopf's watch
    gc.set_threshold(20_000)  # else collections keep walking the cache as it fills
    logging.getLogger("kopf").setLevel(logging.WARNING)
    config = OperatorConfig.model_validate(yaml.safe_load(args.config.read_text()))
    asyncio.run(run(config, args.host, args.port))


async def run(config: OperatorConfig, host: str | None, port: int) -> None:
    kube, queue, stop = await KubeClient.connect(KINDS), WorkQueue(), asyncio.Event()
    cache = JobCache(queue.add)
    lease = Lease(kube, config.namespace, config.name, config.lease_seconds)
    watches = Watches(kube, cache, WATCHED, config.watch_namespaces)
    QUEUE_DEPTH.set_function(lambda: len(queue.waiting))
    DEAD_WATCHES.set_function(lambda: len(watches.dead))
    disable_created_metrics()  # type: ignore[no-untyped-call]

    def take_signals() -> None:
        """Stops at a signal. kopf's own handlers would let our workers run on for seconds."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def work(served: frozenset[str]) -> None:
        controller = Controller(config, await _key(config, kube), kube, cache, served)
        async with contextlib.aclosing(controller.reports):
            await watches.sync(grace=60)
            log.info("Reconciling")
            workers = (queue.work(controller.reconcile) for _ in range(WORKERS))
            await race(watches.resync_forever(config.resync_seconds), *workers)

    async def serve() -> None:
        scope = next(iter(config.watch_namespaces), None)
        served = await discovery.served(kube, OPTIONAL, scope)
        watches.leave_out(OPTIONAL.keys() - served)
        changed = discovery.until_changed(kube, OPTIONAL, scope, served)
        await race(watches.watch(started=take_signals), work(served), changed)

    async def lead() -> None:
        await watches.wait_for_crd("RLJob")
        await lease.acquire()
        log.info("Leading")
        LEADER.set(1)
        REGISTRY.register(JobCollector(cache))
        try:
            await race(lease.hold(), serve())
        except TimeoutError:
            sys.exit("Could not renew the lease, so another operator may lead")

    take_signals()
    health = await _serve_health(watches, host, port)
    try:
        await race(stop.wait(), lead())
    finally:
        await lease.release()
        await asyncio.gather(health.cleanup(), kube.close())


async def _key(config: OperatorConfig, kube: KubeClient) -> bytes:
    """The key to all tokens. Helm would lose it at an uninstall, or a GitOps tool's rendering."""
    address = {"namespace": config.namespace, "name": f"{config.name}-key"}
    data = {"key": secrets.token_hex(32)}
    new = {"kind": "Secret", "metadata": address, "immutable": True, "stringData": data}
    secret = await kube.get("Secret", **address) or await kube.create(new)
    return base64.b64decode(secret["data"]["key"])


async def _serve_health(watches: Watches, host: str | None, port: int) -> web.AppRunner:
    async def probe(request: web.Request) -> web.Response:
        if request.path == "/readyz" and not watches.can_list:
            return web.Response(status=503, text="cannot list RLJobs\n")
        if dead := watches.dead:
            return web.Response(status=503, text=f"dead watches: {', '.join(dead)}\n")
        return web.Response(text="ok\n")

    app = web.Application()
    app.router.add_get("/{probe:readyz|healthz}", probe)
    app.router.add_get("/metrics", make_aiohttp_handler())
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, host, port).start()
    return runner
