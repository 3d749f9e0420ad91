"""All that these tests take from behind a public surface. When code moves, only this changes."""

import typer

from rljob.api.wire import Report
from tests.models import tiny_model
from tests.operator.cluster import Unavailable, control_plane, until
from tests.operator.process import Operator

__all__ = [
    "Operator",
    "Unavailable",
    "command_line",
    "control_plane",
    "reconcile",
    "tiny_model",
    "until",
]


def command_line():
    from rljob.cli import app

    return typer.main.get_command(app)


def reconcile(body, children, config, key, now, report=None):
    """One pass of the operator over an RLJob, with no cluster. All is plain JSON.

    Returns the objects that it would create, the values that it would set in its children (by
    name, then by JSON pointer), and the job's next status.
    """
    from rljob_operator.changes import Create, Patch, changes
    from rljob_operator.config import OperatorConfig
    from rljob_operator.job import ManagedJob
    from rljob_operator.objects import parse
    from rljob_operator.plan import decide
    from rljob_operator.status.fields import next_status
    from rljob_operator.status.phase import assess
    from rljob_operator.view import JobView, PollResult

    def observed(body):
        stamp = {"namespace": "", "resourceVersion": "1", "creationTimestamp": now.isoformat()}
        return parse({"kind": "RLJob"} | body | {"metadata": stamp | body["metadata"]})

    view = JobView(
        ManagedJob(observed(body), OperatorConfig.model_validate(config), key),
        list(map(observed, children)),
        now,
        poll=PollResult(report and Report.model_validate(report)),
    )
    plan = decide(view)
    writes = changes(view, plan)
    return (
        [write.body for write in writes if isinstance(write, Create)],
        {write.child.name: write.values for write in writes if isinstance(write, Patch)},
        next_status(view, plan, assess(view, plan)).to_dict(),
    )
