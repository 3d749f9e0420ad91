import pytest

from rljob.learner.learner import TorchLearner
from tests.learner.distributed.ranks import Ranks


@pytest.fixture(scope="module")
def pool(own_group):
    """Groups by their size. Starting one takes seconds, so each serves many jobs in turn."""
    started = {}
    yield started
    for ranks in started.values():
        ranks.kill()


@pytest.fixture
def begin(pool):
    def begin(spec, size=1, sharded=False, checkpoint=None, code=()):
        trainer = spec.trainer.model_copy(update={"replicas": size, "shard_model": sharded})
        learner = pool.setdefault(size, Ranks()).driver if size > 1 else TorchLearner()
        learner.use_code(code)
        learner.start(spec.model_copy(update={"trainer": trainer}), None, checkpoint)
        return learner

    return begin
