"""Real runs that go wrong are told so, and the examples are not."""

import json

import pytest

from tests.engines import require_vllm
from tests.runs.helpers import Run
from tests.runs.learning.troubles import TROUBLES, example, troubled

pytestmark = [pytest.mark.vllm, pytest.mark.soak, pytest.mark.timeout(3600)]
ON_A_CPU = ("quickstart", "multi-turn", "pictures", "agent", "warm-start", "distillation")


def warnings_of(manifest, folder):
    """The messages by reason, each of which the user has also been shown."""
    require_vllm()
    with Run(manifest, folder / "run") as run:
        said = run.ends(0)
    status = json.loads((run.output / "status.json").read_text())
    found = {one["reason"]: one["message"] for one in status.get("warnings", [])}
    assert all(said.count(message) == 1 for message in found.values()), said
    return found


@pytest.mark.parametrize("reason", TROUBLES)
def test_a_run_with_the_trouble_gets_its_warning(tmp_path, reason):
    assert reason in warnings_of(troubled(reason, tmp_path / "job"), tmp_path)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ON_A_CPU)
def test_an_example_gets_none(tmp_path, name, seed):
    assert warnings_of(example(name, tmp_path / "job", training={"seed": seed}), tmp_path) == {}
