"""No input gives a traceback: briefly in the quick tier, and for ten minutes each in a soak."""

import importlib

import pytest

from tests.fuzz.engine import SECONDS, fuzz


@pytest.mark.timeout(900 + SECONDS)
@pytest.mark.parametrize("length", ["quick", pytest.param("soak", marks=pytest.mark.soak)])
@pytest.mark.parametrize("reader", ["manifests", "archives", "data"])
def test_a_reader_reads_or_refuses(tmp_path, reader, length):
    outcomes = fuzz(
        tmp_path, importlib.import_module(f"tests.fuzz.{reader}").read, length == "soak"
    )
    assert min(outcomes["read"], outcomes["refused"]) > outcomes.total() / 50
