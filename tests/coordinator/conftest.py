import pytest

from tests.clock import FakeClock


@pytest.fixture(autouse=True)
async def clock(monkeypatch):
    return FakeClock(monkeypatch)
