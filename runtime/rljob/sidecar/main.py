"""Runs the sidecar."""

import argparse
import asyncio
import contextlib
import os
import socket
from pathlib import Path

from rljob.api.wire import CHAT_PORT, CHAT_TOKEN_VARIABLE, ENGINE_PORT, SIDECAR_PORT
from rljob.core import serving
from rljob.core.concurrency import race, stop_on_signals
from rljob.sidecar import chat, server
from rljob.sidecar.download import Downloader
from rljob.sidecar.engine import Engine
from rljob.sidecar.full.engine import SwappingEngine
from rljob.sidecar.link import follow_coordinator
from rljob.sidecar.metrics import SidecarMetrics
from rljob.sidecar.replica import STALL_SECONDS, Sidecar, SidecarOptions


async def run(
    options: SidecarOptions,
    *,
    coordinator: str,
    engine: str,
    token: str,
    sock: socket.socket,
    stop: asyncio.Event,
    chat_listener: tuple[socket.socket, str] | None = None,
) -> None:
    """Serve until `stop`, then drain. `chat_listener` is the chat API's socket and token."""
    options.folder.mkdir(parents=True, exist_ok=True)
    coordinator = coordinator.rstrip("/")
    async with contextlib.AsyncExitStack() as stack:
        session = await stack.enter_async_context(serving.client(token))
        downloader = Downloader(session, coordinator, options.name, SidecarMetrics())
        client = SwappingEngine(engine) if options.full_weights else Engine(engine)
        replica = Sidecar(options, client, downloader)
        stack.push_async_callback(replica.engine.close)
        await stack.enter_async_context(serving.serve(server.build(replica, token), sock))
        if chat_listener:
            app = chat.build(replica, chat_listener[1])
            await stack.enter_async_context(serving.serve(app, chat_listener[0]))

        async def drain_when_told() -> None:
            await stop.wait()
            await replica.drain()

        await race(
            replica.run(), follow_coordinator(replica, session, coordinator), drain_when_told()
        )


def main() -> None:
    parser = argparse.ArgumentParser("rljob.sidecar", description="Manages one vLLM server.")
    add = parser.add_argument
    add("--name", required=True, help="this replica's name")
    address = parser.add_mutually_exclusive_group(required=True)
    address.add_argument("--url", help="where the coordinator reaches us")
    address.add_argument("--host", help="the same, as an IP address")
    add("--coordinator", required=True, help="the coordinator's URL")
    add("--folder", type=Path, required=True, help="for weights; vLLM sees it at the same path")
    add("--engine", default=f"http://127.0.0.1:{ENGINE_PORT}", help="vLLM's URL or Unix socket")
    add("--routing", action="store_true", help="vLLM must return routed experts")
    add("--full-weights", action="store_true", help="versions are whole models, not adapters")
    add("--stall-seconds", type=float, default=STALL_SECONDS, help="until vLLM is frozen")
    add("--port", type=int, default=SIDECAR_PORT)
    add("--fd", type=int, help="an inherited listening socket, in place of --port")
    add("--chat-port", type=int, default=CHAT_PORT, help=f"open if {CHAT_TOKEN_VARIABLE} is set")
    add("--chat-fd", type=int, help="an inherited listening socket, in place of --chat-port")
    args = parser.parse_args()
    token, chat_token = serving.prepare_process(), os.environ.get(CHAT_TOKEN_VARIABLE)
    url = args.url or serving.url(args.host, args.port)
    options = SidecarOptions(
        args.name, url, args.folder.absolute(), args.routing, args.stall_seconds, args.full_weights
    )

    async def start() -> None:
        await run(
            options,
            coordinator=args.coordinator,
            engine=args.engine,
            token=token,
            sock=serving.listener(args.port, args.fd),
            stop=stop_on_signals(),
            chat_listener=(
                (serving.listener(args.chat_port, args.chat_fd), chat_token) if chat_token else None
            ),
        )

    asyncio.run(start())
