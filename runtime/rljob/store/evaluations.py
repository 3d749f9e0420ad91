"""Reads the evaluations that a run has stored. It blocks: use a thread."""

from rljob.api.status import EvaluationStatus
from rljob.store.backends import Backend
from rljob.store.layout import EVALUATION, EVALUATION_JSON, evaluation_file, step_of


def read_evaluations(storage: Backend) -> tuple[list[list[EvaluationStatus]], dict[int, str]]:
    """Each step's results, oldest first, and the damaged files by step. Others are ignored."""
    whole, damaged = [], {}
    for name in storage.names(EVALUATION):
        step, path = step_of(name), f"{EVALUATION}/{name}"
        if step is None or path != evaluation_file(step):
            continue
        try:
            results = EVALUATION_JSON.validate_json(storage.read(path) or b"")
        except (ValueError, IsADirectoryError):
            results = []
        if {result.step for result in results} == {step}:
            whole.append(results)
        else:
            damaged[step] = path
    return sorted(whole, key=lambda results: results[0].step), damaged
