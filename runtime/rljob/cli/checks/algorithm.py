"""Tries a job's own loss and advantage function, and its teacher, as the start of a run does."""

import os
from importlib.util import find_spec

from rljob.api.spec import Spec
from rljob.api.teacher import Teacher
from rljob.api.training import Loss
from rljob.cli.checks.report import say, skip
from rljob.core.errors import Reason, TransientError
from rljob.core.notices import Notices
from rljob.core.workspace import Workspace
from rljob.task.advantages.client import AdvantageFunction
from rljob.task.code.sites import blaming_user_code
from rljob.task.task import Task
from rljob.task.teacher.checks import check_files, check_rows
from rljob.task.teacher.client import TeacherClient


class LossTrial:
    """A worker that tries a loss, so that torch and the user's code stay out of this process."""

    def __init__(self, loss: Loss, workspace: Workspace) -> None:
        import torch

        from rljob.learner.loss.function import LossFunction

        LossFunction(loss, [workspace]).try_out(torch.device("cpu"))


async def try_algorithm(spec: Spec, task: Task) -> bool:
    """Returns whether all could be checked."""
    loss, site, whole = spec.training.loss, task.site, True
    if name := spec.training.advantage.function:
        function = AdvantageFunction(name)
        try:
            await function.start(site, spec.rollout.samples_per_prompt)
        finally:
            await function.close()
        say(f"\nadvantage: {name} gives a finite number for each made-up reward")
    if loss.function and find_spec("torch"):
        with blaming_user_code(Reason.INVALID_ALGORITHM, "trying training.loss.function"):
            await (await site.start(LossTrial, loss, site.workspace)).close()
        say(f"\nloss: {loss.function} is finite and has a gradient, on made-up tensors")
    elif loss.function:
        skip("the loss", "torch is not installed. Install rljob with its `trainer` extra")
        whole = False
    if spec.teacher and (obstacle := await _try_teacher(spec, spec.teacher, task)):
        skip("the teacher", obstacle)
        whole = False
    return whole


async def _try_teacher(spec: Spec, teacher: Teacher, task: Task) -> str | None:
    """Returns why it cannot be checked from here, if it cannot."""
    check_rows([*task.training, *task.held_out.values()])
    secrets = {item.name for item in spec.env} - os.environ.keys()
    if not teacher.base_url:
        if await check_files(spec, teacher, task.text, task.site) is None:
            return f"there is no {teacher.model} on this computer"
    elif teacher.api_key_env in secrets:
        return f"{teacher.api_key_env} is not set"
    else:
        client = TeacherClient(spec, task.text, Notices(), (), "")
        try:
            await client.probe()
        except TransientError as outage:
            return f"from this computer, it {outage.message}"
        finally:
            await client.close()
    say("\nteacher: it has the policy's vocabulary")
    return None
