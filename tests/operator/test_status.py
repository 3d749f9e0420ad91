"""The progress that the status shows between one attempt and the next."""

from dataclasses import replace

import pytest

from rljob.api.status import Status
from rljob_operator.builders import trainer
from tests.operator.views import exited, make_job, make_view, observed, report, status_of


@pytest.mark.parametrize("deleted", [False, True])
@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ({"attempt": 1, "step": 3}, (19, 19)),
        ({"attempt": 1, "step": 15, "checkpoint": {"step": 5}}, (19, 19)),
        ({"attempt": 2, "step": 15, "checkpoint": {"step": 5}}, (19, 19)),
        ({"attempt": 2, "step": 23, "checkpoint": {"step": 19}}, (23, 19)),
    ],
    ids=["first checkpoint", "seen at the launch", "seen after it", "overtaken"],
)
def test_an_attempts_last_checkpoint_shows_although_the_next_has_begun(shown, expected, deleted):
    job = make_job(status=Status.model_validate(shown))
    last = report(state="Stopped", progress={"step": 19, "checkpoint": {"step": 19}})
    view = make_view(job, 110, exited(143, last.model_dump_json()))
    if deleted:
        pod = view.leader
        view = replace(
            view, children=[c for c in view.children if c is not pod], deleted={"trainer": pod}
        )
    view.children.append(observed(trainer.leader_job(job, trainer.Launch(2)), "job-trainer-2"))

    status = status_of(view)
    assert (status.attempt, status.step, status.checkpoint.step) == (2, *expected)
