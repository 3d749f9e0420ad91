"""`rljob init`: a small project that works as it is."""

import itertools
import json
import os
import random
import re
import shlex
from importlib import resources
from pathlib import Path

from rljob.api.manifest import MAX_NAME
from rljob.core.errors import JobError, Reason, fail_as

TEMPLATES = ("job.yaml", "rewards.py")
TRAINING_ROWS, TEST_ROWS = 400, 24


def init(folder: Path) -> None:
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).lstrip("-0123456789")
    name = name[:MAX_NAME].rstrip("-") or "my-job"
    templates = resources.files("rljob.cli") / "project"
    files = {file: (templates / file).read_text() for file in TEMPLATES} | _data()
    files["job.yaml"] = files["job.yaml"].replace("NAME", json.dumps(name), 1)
    if taken := [file for file in files if os.path.lexists(folder / file)]:
        message = f"{folder} already has {', '.join(taken)}. Nothing was written"
        raise JobError(Reason.INVALID_OUTPUT, message)
    with fail_as(Reason.INVALID_OUTPUT, f"cannot write to {folder}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            with (folder / file).open("x") as target:
                target.write(text)
    manifest = shlex.quote(str(folder / "job.yaml"))
    print(f"Wrote {', '.join(files)} in {folder.resolve()}. Edit rewards.py, and then:")
    for step in (f"validate {manifest}", f"submit {manifest}", f"watch {name}", f"export {name}"):
        print(f"  kubectl rljob {step}")


def _data() -> dict[str, str]:
    lists = list(itertools.product("0123456789", repeat=3))
    random.Random(0).shuffle(lists)
    rows = [
        json.dumps({"prompt": f"List: {' '.join(digits)}. Last:", "answer": digits[-1]}) + "\n"
        for digits in lists
    ]
    return {"train.jsonl": "".join(rows[:TRAINING_ROWS]), "test.jsonl": "".join(rows[-TEST_ROWS:])}
