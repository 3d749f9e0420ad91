"""The process that calls the user's advantage function."""

import math

from rljob.core.errors import JobError, Reason
from rljob.core.workspace import Workspace, accepted, check_call, explain, find

FIELD = "training.advantage.function"


class AdvantageWorker:
    def __init__(self, reference: str, workspace: Workspace) -> None:
        workspace.enter()
        self._name, self._function = reference, find(reference, Reason.INVALID_ALGORITHM, FIELD)
        if problem := check_call(self._function, ("rewards", "lengths"), {}):
            raise self._invalid(problem)

    def advantages(self, rewards: list[float], lengths: list[int]) -> list[float]:
        given = f"for the rewards {rewards!r:.200}"
        inputs = accepted(self._function, {"rewards": rewards[:], "lengths": lengths})
        try:
            result = self._function(**inputs)
        except Exception as error:
            raise self._invalid(f"failed {given}: {explain(error)}") from None
        try:
            values = [float(value) for value in result]
        except (TypeError, ValueError):
            values = []
        if len(values) != len(rewards) or not all(map(math.isfinite, values)):
            wanted = "must return a finite number for each reward"
            raise self._invalid(f"{wanted}, but gave {result!r:.200} {given}")
        return values

    def _invalid(self, problem: str) -> JobError:
        return JobError(Reason.INVALID_ALGORITHM, f"{FIELD}: {self._name} {problem}")
