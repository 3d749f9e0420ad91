"""Chooses the way in which a job's episodes are played."""

from pathlib import Path

from rljob.api.spec import Spec
from rljob.core.notices import Notices
from rljob.models.families import Config, family_of
from rljob.task.agents.runner import AgentRunner, SandboxPods
from rljob.task.environments.client import EnvironmentPool
from rljob.task.environments.runner import MultiTurn
from rljob.task.environments.served import ServedTurns
from rljob.task.environments.toolcalls import PARSERS
from rljob.task.episodes import EpisodeRunner, SingleTurn
from rljob.task.text.client import TokenizerPool


def runner_for(
    spec: Spec,
    config: Config,
    text: TokenizerPool,
    scratch: Path,
    notices: Notices,
    pods: SandboxPods | None,
) -> EpisodeRunner:
    if spec.agent:
        return AgentRunner(text, spec, scratch / "agent", notices, pods)
    if not (settings := spec.environment):
        return SingleTurn(text)
    # The model's own parser takes the place of the default one, if we have it.
    parser = spec.model.tool_parser or getattr(family_of(config), "tool_parser", None)
    if parser in PARSERS and settings.tool_parser == "hermes":
        settings = settings.model_copy(update={"tool_parser": parser})
    pool = EnvironmentPool(settings, any(reward.function for reward in spec.rewards))
    return ServedTurns(text, pool) if settings.url else MultiTurn(text, pool)
