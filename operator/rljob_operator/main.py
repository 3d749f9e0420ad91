"""Starts the operator."""

import argparse
import asyncio
import base64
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
from rljob_operator.config import OperatorConfig
from rljob_operator.controller import Controller
from rljob_operator.kube.cache import Cache
from rljob_operator.kube.client import KubeClient
from rljob_operator.kube.lease import Lease
from rljob_operator.kube.queue import WorkQueue
from rljob_operator.kube.watches import Watches
from rljob_operator.metrics import OperatorCollector
from rljob_operator.reports import ReportPoller

log = logging.getLogger(__name__)

WORKERS = 16


def main() -> None:
    parser = argparse.ArgumentParser("rljob_operator", description="Runs RLJobs.")
    parser.add_argument("--config", type=Path, required=True, help="as the chart writes it")
    parser.add_argument(
        "--host", help="where /healthz and /metrics listen; by default on all addresses"
    )
    parser.add_argument("--port", type=int, default=8081)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kopf").setLevel(logging.WARNING)
    config = OperatorConfig.model_validate(yaml.safe_load(args.config.read_text()))
    asyncio.run(run(config, args.host, args.port))


async def run(config: OperatorConfig, host: str | None, port: int) -> None:
    kube, queue, stop = await KubeClient.connect(), WorkQueue(), asyncio.Event()
    cache, reports, lease = Cache(queue.add), ReportPoller(queue.add), Lease(config, kube)
    watches = Watches(config, kube, cache)
    state = OperatorCollector(cache, queue, watches)
    REGISTRY.register(state)
    disable_created_metrics()  # type: ignore[no-untyped-call]

    def take_signals() -> None:
        """Again once kopf has taken them: its own way out lets our workers run on for seconds."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def work() -> None:
        controller = Controller(config, await _key(config, kube), kube, cache, reports)
        await watches.sync(grace=60)
        log.info("Reconciling")
        workers = (queue.work(controller.reconcile) for _ in range(WORKERS))
        await race(watches.resync_forever(queue.add), *workers)

    async def lead() -> None:
        await watches.wait_for_crd()
        await lease.acquire()
        log.info("Leading")
        state.leading = True
        try:
            await race(lease.hold(), watches.watch(started=take_signals), work())
        except TimeoutError:
            sys.exit("Could not renew the lease, so another operator may lead")

    take_signals()
    health = await _serve_health(watches, host, port)
    try:
        await race(stop.wait(), lead())
    finally:
        await lease.release()
        await asyncio.gather(health.cleanup(), reports.close(), kube.close())


async def _key(config: OperatorConfig, kube: KubeClient) -> bytes:
    """Made here, not by Helm, so that it survives an uninstall and a GitOps tool's renderings."""
    name = f"{config.name}-key"
    secret = await kube.get("Secret", config.namespace, name) or await kube.create(
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name, "namespace": config.namespace},
            "immutable": True,
            "stringData": {"key": secrets.token_hex(32)},
        }
    )
    return base64.b64decode(secret["data"]["key"])


async def _serve_health(watches: Watches, host: str | None, port: int) -> web.AppRunner:
    async def health(_: web.Request) -> web.Response:
        if dead := watches.dead:
            return web.Response(status=503, text=f"dead watches: {', '.join(dead)}\n")
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        if not watches.can_list:
            return web.Response(status=503, text="cannot list RLJobs\n")
        return await health(request)

    app = web.Application()
    app.router.add_get("/readyz", ready)
    app.router.add_get("/healthz", health)
    app.router.add_get("/metrics", make_aiohttp_handler())
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, host, port).start()
    return runner
