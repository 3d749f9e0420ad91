"""The process that holds environments. Each episode has a connection, and a thread, of its own."""

import asyncio
import contextlib
import inspect
import pickle
import socket
import sys
import threading
import time
from types import SimpleNamespace
from typing import Any

from rljob.api.reasons import Reason
from rljob.api.task import EnvironmentSettings
from rljob.core.processes.rpc import answer, answer_next
from rljob.core.workspace import Workspace, explain, find
from rljob.task.data.parts import is_pil, with_pil
from rljob.task.data.rows import Prompt, Row, is_messages
from rljob.task.environment import Environment, Step
from rljob.task.environments import bridges, signals
from rljob.task.environments.bridges import ToolLoop, ToolStep, plain, plain_messages
from rljob.task.environments.failures import EnvironmentFailed
from rljob.task.rewards.scores import Score, number, numbers, to_score
from rljob.task.text.messages import raw_text, standard
from rljob.task.text.tokenizer import Said


class EnvironmentWorker:
    """Accepts connections at `address`, and serves a `HostedEpisode` on each."""

    def __init__(
        self, settings: EnvironmentSettings, workspace: Workspace, address: str, copies_wanted: bool
    ) -> None:
        """Load the factory. With `copies_wanted`, rewards may ask for ended environments."""
        workspace.enter()
        signals.install()
        self.settings, self.copies_wanted = settings, copies_wanted
        self.factory = _load_factory(settings)
        self._episodes: set[threading.Thread] = set()
        self._on_main_thread: dict[int, HostedEpisode] = {}
        # One loop for all: async clients are tied to the loop that first used them.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        listener = socket.create_server(address, family=socket.AF_UNIX, backlog=4096)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def drain(self) -> None:
        """Wait until every environment has been closed."""
        while self._episodes:
            time.sleep(0.01)

    def answer(self, episode: int, request: bytes) -> bytes:
        """Answer a call to an episode that has no thread of its own."""
        hosted = self._on_main_thread.setdefault(episode, HostedEpisode(self))
        return answer(hosted, request, _failure)

    def end(self, episode: int) -> None:
        if hosted := self._on_main_thread.pop(episode, None):
            hosted.close()

    def wait(self, result: Any) -> Any:
        async def awaited() -> Any:
            return await result

        signals.check()
        if not inspect.isawaitable(result):
            return result
        return asyncio.run_coroutine_threadsafe(awaited(), self._loop).result()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            thread = threading.Thread(target=self._answer, args=[listener.accept()[0]], daemon=True)
            self._episodes.add(thread)
            thread.start()

    def _answer(self, connection: socket.socket) -> None:
        episode = HostedEpisode(self)
        signals.watch_this_thread()
        with contextlib.suppress(OSError), connection, connection.makefile("rwb") as stream:
            while answer_next(episode, stream, _failure):
                pass
        signals.watch_this_thread()
        episode.close()
        self._episodes.discard(threading.current_thread())


def _load_factory(settings: EnvironmentSettings) -> Any:
    if name := settings.factory:
        return find(name, Reason.INVALID_ENVIRONMENT, "environment.factory", collections=True)
    from rljob.task.environments.openenv.bridge import OpenEnv  # its clients would slow each start

    return OpenEnv


def _failure(error: BaseException) -> Exception:
    if signals.has_asked():
        return signals.NeedsMainThread()
    return error if isinstance(error, EnvironmentFailed) else EnvironmentFailed(explain(error))


class HostedEpisode:
    """Drives one environment, and checks what it returns: only plain data leaves this process."""

    def __init__(self, host: EnvironmentWorker) -> None:
        self._host = host
        self._environment: Environment | None = None
        self._rewards: list[float] = []
        self._metrics: dict[str, float] = {}

    def start(self, row: Row, prompt: Prompt) -> tuple[Prompt, Any]:
        host, self._chat = self._host, not isinstance(prompt, str)
        columns = row.columns()
        self._own, self._environment = self._make(row, columns)
        given = host.wait(self._environment.start(shown := with_pil(prompt), columns))
        first = self._plain(shown if given is None else given)
        if not first:
            raise ValueError("the first prompt is empty")
        return first, plain(self._environment.tools or None)

    def step(self, said: Said) -> tuple[Step, Prompt]:
        """The answer to a turn, and its reply as rewards get it."""
        assert self._environment
        parses = isinstance(self._environment, ToolLoop) or self._host.settings.url
        step = self._host.wait(self._environment.step(said.tagged if parses else said.text))
        if not isinstance(step, Step):
            raise TypeError(f"step returned {step!r:.80}, not a Step")
        if step.reward is not None:
            if (reward := number(step.reward)) is None:
                raise ValueError(f"the reward {step.reward!r:.80} is not a finite number")
            self._rewards.append(reward)
        self._metrics |= numbers(step.metrics)
        reply = self._plain(step.reply)
        if step.restart and not reply:
            raise ValueError("a restart needs a reply")
        turn, recorded = plain(step.turn), reply
        if isinstance(step, ToolStep) and self._chat:
            turn, recorded = turn if step.results else said.parsed or turn, step.results
        return Step(reply, done=bool(step.done), restart=bool(step.restart), turn=turn), recorded

    def finish(self) -> tuple[Score, bytes]:
        assert self._environment
        last = to_score(self._host.wait(self._environment.finish()))
        rewards = self._rewards + ([] if last.value is None else [last.value])
        score = Score(sum(rewards) if rewards else None, self._metrics | last.metrics, last.error)
        copy = _copy(self._own) if self._host.copies_wanted else b""
        self.close()
        signals.check()
        return score, copy

    def close(self) -> None:
        environment, self._environment = self._environment, None
        try:
            if environment is not None:
                self._host.wait(environment.close())
        except BaseException as error:
            print(f"closing an environment failed: {explain(error)}", file=sys.stderr)

    def _make(self, row: Row, columns: dict[str, Any]) -> tuple[Any, Any]:
        host = self._host
        if host.settings.url:
            return None, host.factory(host.settings, row)
        return bridges.make(host.factory, host.settings, columns, host.wait)

    def _plain(self, reply: Any) -> Prompt:
        """Check a reply, and give it the prompt's form: messages for a chat, and else text."""
        if isinstance(reply, str) or is_pil(reply):
            reply = [{"role": "user", "content": reply}] if reply else []
        if not is_messages(reply):
            raise TypeError(f"{reply!r:.80} is neither text nor a list of messages")
        if self._chat:
            return [{"content": ""} | message for message in plain_messages(reply)]
        return "".join(raw_text(standard(message)["content"]) for message in plain_messages(reply))


def _copy(own: Any) -> bytes:
    """Pickle an environment for rewards: all of it, or else the attributes that pickle."""
    with contextlib.suppress(Exception):
        return pickle.dumps(own)
    kept = {}
    for name, value in getattr(own, "__dict__", {}).items():
        with contextlib.suppress(Exception):
            pickle.dumps(value)
            kept[name] = value
    with contextlib.suppress(Exception):
        return pickle.dumps(_PartialCopy(type(own), kept))
    return pickle.dumps(SimpleNamespace(**kept))


class _PartialCopy:
    """Unpickles as an instance of `kind` that has only these attributes."""

    def __init__(self, kind: type, attributes: dict[str, Any]) -> None:
        self._kind, self._attributes = kind, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (self._kind,), self._attributes
