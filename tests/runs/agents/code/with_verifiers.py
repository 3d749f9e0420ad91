"""Plays the task of a verifiers task set that a row's `index` names."""

from itertools import islice

import verifiers.v1 as vf


async def solve(row, base_url, model, env):
    """`env` is what verifiers' own configuration has under that name."""
    environment = vf.load_environment(vf.resolve_env_config(env))
    task = next(islice(environment.taskset, row["index"], None))
    client = vf.EvalClientConfig(base_url=base_url, api_key_var="OPENAI_API_KEY")
    async with environment.serving():
        episode = await environment.run_episode(task, vf.ModelContext(model, client))
    if not episode.ok:
        raise RuntimeError(episode.last_error or [one.last_error for one in episode.traces])
    return sum(trace.reward for trace in episode.traces)
