"""Plays episodes by having a sandbox run the agent, which calls the model through the gateway."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rljob.api.agent import Outcome
from rljob.api.spec import Spec
from rljob.api.status import AgentStatus
from rljob.core import serving
from rljob.core.concurrency import Supervisor, race, together
from rljob.core.errors import Reason, SkipRow
from rljob.core.notices import Notices
from rljob.core.processes.pool import WorkerPool
from rljob.core.processes.rpc import deadline
from rljob.core.text import clip
from rljob.core.types import Sampler
from rljob.task.agents import gateway, local, results, supply
from rljob.task.agents.calls import Calls
from rljob.task.agents.episode import AgentEpisode
from rljob.task.agents.inputs import InputWriter
from rljob.task.agents.results import Ending
from rljob.task.agents.sandbox.link import PREFIX
from rljob.task.agents.sandboxes import Exit, Sandboxes, SandboxLost
from rljob.task.code.sites import Site, blaming_user_code
from rljob.task.data.rows import Row
from rljob.task.episodes import EpisodeRunner, PlayedEpisode, Sampling
from rljob.task.rewards.scores import Score
from rljob.task.text.client import TokenizerPool

MOST_LOSSES = 3
"""An episode whose sandbox dies so often is taken for the cause. Its last try is alone there."""
START_SECONDS = 3600


@dataclass(frozen=True)
class SandboxPods:
    """How the job's sandbox pods reach the gateway."""

    listen: Callable[[], socket.socket]
    token: str


class AgentRunner(EpisodeRunner):
    """Plays episodes that are runs of the user's agent."""

    def __init__(
        self,
        text: TokenizerPool,
        spec: Spec,
        scratch: Path,
        notices: Notices,
        pods: SandboxPods | None,
    ) -> None:
        """Without `pods`, the agent runs on this computer."""
        assert spec.agent
        super().__init__(text)
        self._spec, self._settings, self._scratch = spec, spec.agent, scratch
        self._notices, self._pods = notices, pods
        self._episodes: dict[str, AgentEpisode] = {}
        self._inputs = WorkerPool[InputWriter](1)
        self._tasks, self._resources = Supervisor(), contextlib.AsyncExitStack()
        self.outcomes = {outcome.value: 0 for outcome in Outcome}
        """Of all episodes, also those of groups that were never trained on."""

    @property
    def status(self) -> AgentStatus:
        return self._sandboxes.status(pods=bool(self._pods))

    def follow(self, spec: Spec) -> None:
        """Take up an edit."""
        self._sandboxes.resize((spec.agent or self._settings).concurrency)

    async def start(self, sites: list[Site]) -> None:
        site, pods, scratch = sites[0], self._pods, self._scratch
        scratch.mkdir()
        supplies = await asyncio.to_thread(supply.prepare, self._spec, site.workspace.code, scratch)
        if names := supplies.left_out:
            self._notices.warn(
                Reason.FILES_LEFT_OUT,
                f"the agent's files are too many or too large, so it lacks {len(names)}, such as "
                f"{names[0]}. Put those in its image, or name them by absolute paths",
            )
        sandboxes = Sandboxes(self._settings.concurrency, supplies.setup["digest"], self._notices)
        self._sandboxes, token = sandboxes, pods.token if pods else secrets.token_hex()
        app = gateway.build(self._episodes)
        app.add_subapp(PREFIX, supply.routes(supplies, sandboxes, token))
        sock = pods.listen() if pods else socket.create_server(("127.0.0.1", 0))
        await self._resources.enter_async_context(serving.serve(app, sock))
        self._tasks.spawn(sandboxes.watch())
        if not pods:
            url, has_worked = serving.url(*sock.getsockname()), lambda: sandboxes.has_worked
            self._tasks.spawn(local.keep_running(supplies.program, url, token, scratch, has_worked))
        with blaming_user_code(Reason.INVALID_AGENT, "loading the agent"):
            await self._inputs.start([lambda: site.start(InputWriter, site.workspace)])
            if not pods:
                async with deadline(START_SECONDS):
                    await race(sandboxes.ready(), self._tasks.failure())

    async def close(self) -> None:
        await self._tasks.cancel()
        await asyncio.gather(self._resources.aclose(), self._inputs.close())

    async def run(self, row: Row, sampling: Sampling, sampler: Sampler) -> list[PlayedEpisode]:
        prompt = sampling.wrap(row.prompt) if sampling.dataset.system_prompt else row.prompt
        given = await self._inputs.call_or_retry(InputWriter.write, row, prompt)

        def new_episode(number: int) -> AgentEpisode:
            calls = Calls(number, sampling, sampler, self.text, self._notices)
            return AgentEpisode(self._settings, calls)

        async def play(number: int) -> tuple[AgentEpisode, Ending]:
            losses = 0
            while losses < MOST_LOSSES:
                episode, alone = new_episode(number), losses == MOST_LOSSES - 1
                try:
                    return episode, await self._play(episode, given, alone=alone)
                except SandboxLost as loss:
                    losses += loss.suspect
            problem = f"its sandbox died {losses} times while it ran"
            return episode, Ending(Outcome.LOST, Score(error=problem), "")

        ended = await together(map(play, range(sampling.n)))
        for _, ending in ended:
            self.outcomes[ending.outcome] += 1
            if ending.outcome is Outcome.CUT_OFF:
                self._notices.warn(
                    Reason.AGENT_CUT_OFF,
                    "the agent failed after an answer that ran out of tokens. Such episodes get "
                    "a reward of 0, so mend any other cause. Its last words: "
                    + clip(ending.words.strip().rpartition("\n")[2], 400),
                )
        turns = [turn for episode, _ in ended for turn in episode.tree.turns]
        if not turns and all(ending.outcome is Outcome.CONTEXT_FULL for _, ending in ended):
            limit = f"model.maxLength ({self.text.max_length})"
            raise SkipRow(Reason.PROMPT_TOO_LONG, f"the agent's first prompt fills {limit}")
        newest = max((turn.version for turn in turns), default=0)
        return [results.played(*one, sampling.wrap(row.prompt), newest) for one in ended]

    async def _play(self, episode: AgentEpisode, given: bytes, *, alone: bool) -> Ending:
        self._episodes[episode.key] = episode
        assignment = self._sandboxes.submit(episode.key, given, alone=alone)

        async def exit() -> Exit:
            return await asyncio.shield(assignment.exit)

        async def timeout() -> None:
            await assignment.sent.wait()
            await episode.timeout()

        try:
            ended = await race(exit(), timeout(), episode.failure())
            if not ended:  # it still has last words, unless it is its sandbox that has died
                del self._episodes[episode.key]
                self._sandboxes.stop(assignment)
            last = await exit()
        finally:
            self._episodes.pop(episode.key, None)
            self._sandboxes.withdraw(assignment)
            await episode.close()
        command = bool(self._settings.command)
        return results.judge(episode, last, command=command, timed_out=not ended)
