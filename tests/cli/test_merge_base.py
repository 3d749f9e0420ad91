"""The base model that a merge is given."""

import shutil

from tests.cli.helpers import rljob
from tests.cli.test_merge import finished_run
from tests.models import tiny_model


def test_a_base_that_holds_an_adapter_is_refused(tmp_path):
    model = tiny_model(tmp_path / "model")
    run = finished_run(tmp_path / "run", model)
    shutil.copytree(run / "adapter", model, dirs_exist_ok=True)
    assert "holds an adapter" in rljob("export", run, "--merge", "-o", tmp_path / "out", code=2)
