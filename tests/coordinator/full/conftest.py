import pytest


@pytest.fixture
def rig(rig):
    rig.set(training={"weights": "Full"})
    return rig
