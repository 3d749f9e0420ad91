import functools

import pytest

from tests.models import tiny_model


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """A tiny model's folder, by family. Each is written once."""

    @functools.cache
    def build(family="qwen3", **config):
        return tiny_model(tmp_path_factory.mktemp(family), family, **config)

    return build


@pytest.fixture(scope="session")
def dense(model_of):
    return model_of("qwen3")
