"""The real coordinator as a process, with the fake task and the fake learner as its child."""

from rljob.coordinator.main import main
from rljob.core.process import Child
from tests.fakes.task import FakeTask

if __name__ == "__main__":
    main(
        lost_seconds=4,
        start_learner=lambda: Child.start("tests.fakes.learner"),
        start_task=FakeTask(rows=37).start,
    )
