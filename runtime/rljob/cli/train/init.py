"""`rljob init`: a small project that works as it is."""

import json
import os
import random
import re
import shlex
from importlib import resources
from pathlib import Path

from rljob.api.manifest import MAX_NAME
from rljob.cli import project
from rljob.cli.project.rows import ROWS
from rljob.core.errors import JobError, Reason, fail_as

MANIFEST = "job.yaml"


def init(folder: Path, template: str) -> None:
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).lstrip("-0123456789")
    name = name[:MAX_NAME].rstrip("-") or "my-job"
    files = _files(template)
    files[MANIFEST] = files[MANIFEST].replace("NAME", json.dumps(name), 1)
    if taken := [file for file in files if os.path.lexists(folder / file)]:
        message = f"{folder} already has {', '.join(taken)}. Nothing was written"
        raise JobError(Reason.INVALID_OUTPUT, message)
    with fail_as(Reason.INVALID_OUTPUT, f"cannot write to {folder}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            with (folder / file).open("x") as target:
                target.write(text)
    manifest = shlex.quote(str(folder / MANIFEST))
    task = next((file for file in files if file.endswith(".py")), MANIFEST)
    print(f"Wrote {', '.join(files)} in {folder.resolve()}. Edit {task}, and then:")
    for step in (f"validate {manifest}", f"submit {manifest}", f"watch {name}", f"export {name}"):
        print(f"  kubectl rljob {step}")


def _files(template: str) -> dict[str, str]:
    own = (resources.files(project) / template).iterdir()
    files = {file.name: file.read_text() for file in own if file.is_file()}
    splits = zip(("train.jsonl", "test.jsonl"), ROWS[template](random.Random(0)), strict=True)
    data = {name: "".join(json.dumps(row) + "\n" for row in rows) for name, rows in splits}
    return {MANIFEST: files.pop(MANIFEST), **files, **data}
