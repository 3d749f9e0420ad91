"""Run folders for the commands that list, compare, copy and remove them."""

import json
import shutil
from pathlib import Path

from tests.api.samples import merged
from tests.view.runs import lines

RELEASED = Path(__file__).parents[1] / "compatibility/released"


def stored_run(folder, of="finished", spec=None, status=None, held_out=None, code=None, rows=None):
    """A copy of a stored run. `held_out` changes its last evaluation, and the rest are digests."""
    shutil.copytree(RELEASED / of, folder)
    for name, change in (("spec.json", spec), ("status.json", status)):
        stored = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(merged(stored, change or {})))
    if held_out:
        result = {"name": "test", "step": 6, "prompts": 200} | held_out
        (folder / "evaluation/step-000006.json").write_text(json.dumps([result]))
    if code:
        digests = {"game.py": code, "the dataset": "same"}
        digests |= {"the evaluation set test": rows} if rows else {}
        recipe = {"step": 1, "settings": {}, "digests": digests}
        (folder / "recipe.jsonl").write_bytes(lines([recipe]))
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
