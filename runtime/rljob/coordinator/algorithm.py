"""Starts a job's algorithm, with the user's advantage function and the teacher if it has them."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from rljob.algorithms.policy_gradient import PolicyGradient
from rljob.coordinator.admission import Admission
from rljob.core.types import Algorithm
from rljob.task.advantages.client import AdvantageFunction
from rljob.task.task import Task
from rljob.task.teacher.checks import check_files, check_rows
from rljob.task.teacher.client import TeacherClient


class StartedAlgorithm(NamedTuple):
    algorithm: Algorithm
    teacher: TeacherClient | None
    digests: dict[str, str]
    """What it adds to the run's recipe."""


async def start_algorithm(
    task: Task,
    admission: Admission,
    resources: contextlib.AsyncExitStack,
    teachers: Sequence[str],
    token: str,
) -> StartedAlgorithm:
    """`teachers` are the URLs of a teacher that the job runs, which need not be up yet."""
    settings, estimator = admission.settings, None
    spec = settings.spec
    if function := spec.training.advantage.function:
        estimator = AdvantageFunction(function)
        resources.push_async_callback(estimator.close)
        await estimator.start(task.site, spec.rollout.samples_per_prompt)
    if not spec.teacher:
        return StartedAlgorithm(PolicyGradient(spec.training, 0, estimator), None, {})

    check_rows([*task.training, *task.held_out.values()])
    teacher, version = TeacherClient(spec, task.text, admission.notices, teachers, token), None
    resources.push_async_callback(teacher.close)
    settings.listeners.append(lambda: teacher.follow(settings.spec))
    if own := spec.own_teacher:
        version = await admission.patiently(lambda: check_files(spec, own, task.text, task.site))
    elif spec.samples:
        await teacher.wait_until_up()
    algorithm = PolicyGradient(spec.training, spec.teacher.weight, estimator)
    return StartedAlgorithm(
        algorithm, teacher, {"the teacher's weights": version} if version else {}
    )
