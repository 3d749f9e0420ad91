"""Plays episodes against an OpenEnv server: the event loop's side. `openenv/` is the other."""

import logging
from dataclasses import dataclass, field

from rljob.core.concurrency import in_daemon_thread, together
from rljob.core.errors import JobError, Reason
from rljob.core.types import Sampler
from rljob.task.code.sites import Site
from rljob.task.data.rows import Row
from rljob.task.environments.capacity import Capacity
from rljob.task.environments.failures import EnvironmentFailed, NoSession
from rljob.task.environments.openenv.protocol import Server
from rljob.task.environments.runner import Conversation, MultiTurn, results
from rljob.task.episodes import PlayedEpisode, Sampling

log = logging.getLogger(__name__)


@dataclass
class ServedTurns(MultiTurn):
    """Plays each episode by itself, as the server may have room for only a part of a group."""

    capacity: Capacity = field(default_factory=Capacity)

    async def start(self, sites: list[Site]) -> None:
        await together([self._check_url(), super().start(sites)])

    async def run(self, row: Row, sampling: Sampling, sampler: Sampler) -> list[PlayedEpisode]:
        async def play_alone(play: Conversation) -> None:
            try:
                async with self.capacity.session(play.begin):
                    tokens = await self.text.first_prompt(play.prompt, play.tools)
                    request = sampling.request(tokens, self.text.max_length, 1, (play.number, 0))
                    (turn,) = await sampler.generate(request)
                    await play.run(tokens, turn)
            except EnvironmentFailed as failure:
                play.fail(failure)
            finally:
                play.environment.close()

        plays = [Conversation(self, number, row, sampling, sampler) for number in range(sampling.n)]
        await together(map(play_alone, plays))
        return results(plays)

    async def _check_url(self) -> None:
        """Refuse a URL at which something else answers. If nothing does, it may yet."""
        try:
            await in_daemon_thread(Server(str(self.pool.settings.url)).action_schema)
        except NoSession as away:
            log.info("environment.url: %s", away)
        except EnvironmentFailed as failure:
            raise JobError(Reason.INVALID_ENVIRONMENT, f"environment.url: {failure}") from None
