"""The progress that the status shows between one attempt and the next."""

from dataclasses import replace

import pytest

from rljob.api.status import Status
from rljob_operator.builders import trainer
from rljob_operator.objects import JobObject
from tests.operator.views import exited, make_job, make_view, report, status_of, stored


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
        pod = view.trainer
        view = replace(
            view, children=[c for c in view.children if c is not pod], deleted_leader=pod
        )
    view.children.append(JobObject(stored(trainer.trainer_job(job, 2, 0), "job-trainer-2")))

    status = status_of(view)
    assert (status.attempt, status.step, status.checkpoint.step) == (2, *expected)
