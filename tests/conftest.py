import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from rljob.core.startup import uncollected

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A shell's background job ignores Ctrl-C, and so would the programs that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking all that the tests import, now and later."""
    with uncollected():
        return (yield)


@pytest.fixture
def short_path():
    """A temporary folder with room in its path for Unix sockets."""
    # A thread of a trainer that the test has cancelled may still be writing there.
    with tempfile.TemporaryDirectory("", "rljob-", "/tmp", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@pytest.fixture
async def rig(short_path, monkeypatch):
    from tests.rig import Rig

    monkeypatch.setattr("rljob.replicas.pool.LOST_SECONDS", 60)  # a busy machine loses no replica
    rig = Rig(short_path)
    yield rig
    await rig.close()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip(
            "needs seaweedfs (`weed`) on PATH for a real S3 server; `make test` provides it"
        )
    from tests.s3 import serve

    with serve(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The URL of an empty bucket on a real S3 server. The environment holds its keys."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server.new_bucket()
