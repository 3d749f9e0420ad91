"""Applies the rules to a run as it goes, and keeps what they find."""

from collections.abc import Iterable, Mapping
from typing import Any

from rljob.api.reasons import Reason
from rljob.api.spec import Spec
from rljob.api.status import EvaluationStatus, LearningWarning
from rljob.core.notices import Notices
from rljob.telemetry.learning import rules
from rljob.telemetry.learning.curves import Curves


class LearningWatch:
    """Gives each warning once. It needs only fields of the spec that never change."""

    def __init__(self, spec: Spec, notices: Notices) -> None:
        self._spec, self._notices, self._curves = spec, notices, Curves(spec.reward_names)
        self._found: dict[str, LearningWarning] = {}
        self._results: list[EvaluationStatus] = []
        self._unrecorded: list[LearningWarning] = []
        self._since = self._resumed_at = 0

    @property
    def warnings(self) -> list[LearningWarning]:
        return sorted(self._found.values(), key=lambda warning: warning.step)

    def resume(self, lines: Iterable[Mapping[str, Any]], since: int = 0) -> None:
        """Take up the metrics of earlier attempts from step `since` on, with their warnings."""
        self._since = since
        for line in lines:
            self._resumed_at = line["step"]
            if line["step"] >= since:
                self._curves.add(line)
                for warning in map(LearningWarning.model_validate, line.get("warnings", ())):
                    self._found[warning.reason] = warning

    def observe(self, line: Mapping[str, Any]) -> list[LearningWarning]:
        """Judge a step by its metrics, and return the warnings that no earlier step has."""
        self._curves.add(line)
        for reason, rule in rules.AFTER_EACH_STEP.items():
            if reason not in self._found and (message := rule(self._curves, self._spec)):
                self._warn(reason, line["step"], message)
        new, self._unrecorded = self._unrecorded, []
        return new

    def observe_evaluation(self, results: list[EvaluationStatus]) -> None:
        """Judge the first held-out set, unless it has other rewards than training."""
        reason, sets, result = Reason.HELD_OUT_NOT_RISING, self._spec.held_out, results[0]
        if not sets or sets[0].name != result.name or result.step < self._since:
            return
        self._results.append(result)
        if reason in self._found or result.step < self._resumed_at:  # it has been judged
            return
        every = {reward.name for reward in self._spec.rewards}
        alike = sets[0].rewards is None or set(sets[0].rewards) == every
        if alike and (message := rules.held_out_not_rising(self._curves, self._results)):
            self._warn(reason, result.step, message)

    def _warn(self, reason: Reason, step: int, message: str) -> None:
        self._found[reason] = LearningWarning(reason=reason, step=step, message=message)
        self._unrecorded.append(self._found[reason])
        self._notices.warn(reason, message)
