"""The real coordinator as a process, with the fake task and the fake learner as its child."""

from rljob.coordinator.main import main
from rljob.core.processes.process import Process
from rljob.replicas import pool
from tests.fakes.learner import FakeLearner
from tests.fakes.task import FakeTask

if __name__ == "__main__":
    pool.LOST_SECONDS = 4
    main(start_learner=lambda: Process.start(FakeLearner), start_task=FakeTask(rows=37).start)
