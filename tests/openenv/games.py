"""OpenEnv servers for the tests. This runs in OpenEnv's own Python environment.

usage: games.py SOCKET_NUMBER FOLDER [CERTIFICATE KEY]. FOLDER holds what `openenv init echo` wrote.
"""

import asyncio
import base64
import socket
import sys
import time
from collections import Counter
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastapi.responses import PlainTextResponse
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_app,
)
from pydantic import field_validator

counts = Counter()
resets = []
playing = set()
"""The unfinished games. OpenEnv frees a place before it calls `close`, so a win must end one."""


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class Guessing(Environment):
    """Guess the row's `secret`. 13 breaks it, and 99 takes long."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, secret=4, seconds=0, over=False, **more):
        playing.add(self)
        counts["most"] = max(counts["most"], len(playing))
        resets.append({"secret": secret} | more)
        time.sleep(seconds)
        self.secret = int(secret)
        return Hint(hint="Guess.", done=over, metadata={"secret": secret})

    def step(self, action):
        if action.number == 13:
            raise RuntimeError("unlucky")
        time.sleep(2 * (action.number == 99))
        if right := action.number == self.secret:
            playing.discard(self)
        return Hint(hint="Yes." if right else "No.", reward=1 if right else -0.25, done=right)

    def close(self):
        playing.discard(self)


class Move(Action):
    way: Literal["left", "right"]
    steps: int = 1

    @field_validator("steps")
    @classmethod
    def forwards(cls, steps):
        if steps < 0:
            raise ValueError("steps must not be negative")
        return steps


class Place(Observation):
    map: str
    seen: list[int]
    note: str | None = None


class Walking(Environment):
    state = State()

    def reset(self):
        return Place(map="#.\n.#", seen=[])

    def step(self, action):
        return Place(map=action.way, seen=[action.steps], reward=action.steps)


class Adding(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("adding")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        @tools.tool
        def submit(total: int) -> str:
            """Give the answer."""
            return "Thanks."

        super().__init__(tools)

    def reset(self, answer):
        self.answer = int(answer)
        return Observation(metadata={"question": "What is 1 + 3?"})

    async def step_async(self, action):
        seen = await super().step_async(action)
        if getattr(action, "tool_name", None) == "submit":
            seen.reward, seen.done = action.arguments["total"] == self.answer, True
        return seen

    def _step_impl(self, action, **_):
        raise NotImplementedError


def guessing(capacity):
    return create_app(Guessing, Guess, Hint, max_concurrent_envs=capacity)


def counted(inner):
    async def app(scope, receive, send):
        is_session = scope["type"] == "websocket"
        counts["connections"] += is_session
        counts["sessions"] += is_session
        try:
            await inner(scope, receive, send)
        finally:
            counts["sessions"] -= is_session

    return app


def locked(inner):
    login = (b"authorization", b"Basic " + base64.b64encode(b"me:p@ss"))

    async def app(scope, receive, send):
        allowed = login in scope["headers"] and scope["query_string"] == b"sig=sesame"
        await (inner if allowed else PlainTextResponse("", 401))(scope, receive, send)

    return app


def main():
    sys.path.insert(0, sys.argv[2])
    from echo.server.app import app as echo

    app = FastAPI()
    app.add_middleware(counted)
    app.mount("/echo", echo)
    app.mount("/guess1", guessing(1))
    app.mount("/guess3", guessing(3))
    app.mount("/locked", locked(guessing(1)))
    app.mount("/walk", create_app(Walking, Move, Place))
    for capacity in (1, 4):
        tools = create_app(
            Adding, CallToolAction, CallToolObservation, max_concurrent_envs=capacity
        )
        app.mount(f"/add{capacity}", tools)
    app.get("/other/schema")(lambda: "Welcome!")

    @app.post("/seen")
    async def seen():
        """What has happened since the last such request, once every session has ended."""
        while counts["sessions"]:
            await asyncio.sleep(0.01)
        found = counts | Counter()
        counts["most"] = counts["connections"] = 0
        taken, resets[:] = list(resets), []
        return {"resets": taken, **found}

    tls = dict(zip(("ssl_certfile", "ssl_keyfile"), sys.argv[3:], strict=False))
    config = uvicorn.Config(
        app, log_level="critical", ws_ping_interval=0.5, ws_ping_timeout=2, **tls
    )
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
