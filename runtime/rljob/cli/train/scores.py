"""An evaluation's figures, as `eval` prints them."""

import json
from dataclasses import dataclass

from rljob.api.status import EvaluationStatus
from rljob.core.text import plain
from rljob.view.facts import basis
from rljob.view.text import describe_rewards, number


@dataclass(frozen=True)
class EvaluationSummary:
    name: str
    """The evaluation's own run."""
    origin: str
    model: str
    is_base: bool
    verified: bool
    results: list[EvaluationStatus]

    def to_json(self) -> str:
        return json.dumps(
            {
                "name": self.name,
                "run": self.origin,
                "model": self.model,
                "checkpoint": "base" if self.is_base else self.results[0].step,
                "verified": self.verified,
                "results": [result.to_dict() for result in self.results],
            },
            indent=2,
        )

    def print(self) -> None:
        for result in self.results:
            policy = (
                "the base model" if self.is_base else f"step {result.step} of {self.origin}, on"
            )
            print(plain(f"{result.name}: {policy} {self.model}"))
            for label, text in _figures(result).items():
                print(plain(f"  {label:<10}  {text}"))


def _figures(result: EvaluationStatus) -> dict[str, str]:
    figures = {}
    if result.reward is not None:
        error = result.standard_error
        spread = "" if error is None else f" ± {error:.2g} (standard error)"
        figures["reward"] = number(result.reward) + spread
        figures[f"pass@{result.k}"] = number(result.pass_at_k)
        figures["rewards"] = describe_rewards(result.rewards or {})
    if result.teacher_kl is not None:
        figures["teacher KL"] = number(result.teacher_kl)
    if result.completion_length is not None:
        figures["length"] = (
            f"{number(result.completion_length)} tokens on average, "
            f"{result.max_completion_length:,} at most, {result.truncated:.1%} cut off"
        )
    figures["rests on"] = basis(result)
    return {label: text for label, text in figures.items() if text}
