import asyncio
import json
import textwrap
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from rljob.api.spec import Spec
from rljob.core.bundle import datasets
from rljob.core.processes.rpc import Constructor, Remote, answer
from rljob.core.types import Transition
from rljob.core.workspace import Workspace
from rljob.task import task as task_module
from rljob.task.code.sites import Site
from rljob.task.images.worker import ImageReader
from rljob.task.rewards.worker import RewardWorker
from rljob.task.text.client import TokenizerPool
from rljob.task.text.tokenizer import Tokenizer

END = 258
SPECIAL = {"<|endoftext|>": 256, "<|im_start|>": 257, "<|im_end|>": END}


def make_spec(tokenizer_folder, *, model=None, dataset=None, rollout=None, **fields):
    rewards = (
        [] if fields.keys() & {"environment", "agent"} else [{"name": "right", "builtin": "exact"}]
    )
    return Spec.model_validate(
        {
            "model": {"name": str(tokenizer_folder)} | (model or {}),
            "dataset": {"source": "data.jsonl"} | (dataset or {}),
            "rollout": {"samplesPerPrompt": 2} | (rollout or {}),
            "rewards": rewards,
            "training": {"steps": 5},
        }
        | fields
    )


def write(folder, files):
    """A file's content is bytes, text (which is dedented) or a list of rows."""
    for name, content in files.items():
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        if isinstance(content, str):
            content = textwrap.dedent(content).encode()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def wheel(folder, name, source, requires):
    info = f"{name}-1.0.dist-info"
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as file:
        file.writestr(f"{name}.py", source)
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\nRequires-Dist: {requires}\n"
        file.writestr(f"{info}/METADATA", metadata)
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        file.writestr(f"{info}/RECORD", "")


def spell(tokens):
    """The byte tokenizer's text, with its special tokens."""
    names = {token: name.encode() for name, token in SPECIAL.items()}
    return b"".join(names.get(token) or bytes([token]) for token in tokens.tolist()).decode()


def rewards(group):
    return [episode.reward for episode in group.episodes]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.02)


def skip_ahead(seconds):
    """Move the event loop's clock on, so that its timeouts need no waiting for."""
    loop = asyncio.get_running_loop()
    time = loop.time
    loop.time = lambda: time() + seconds


class LocalText(TokenizerPool):
    def __init__(self, model, commit, images):
        super().__init__(model, commit, images)
        self._local = Tokenizer(model, commit)

    async def start(self, site):
        pass

    async def call(self, method, *args):
        return method(self._local, *args)


class InThread(Remote):
    """A worker that needs no process of its own. Its calls are pickled all the same."""

    def __init__(self):
        self._constructor = Constructor()

    async def exchange(self, request):
        target = self._constructor.target or self._constructor
        return await asyncio.to_thread(answer, target, request)

    async def close(self):
        pass


def spare_processes(patch):
    """Run in this process the workers that load none of the user's code: it is far quicker."""
    start = Site.start

    async def start_worker(site, factory, *args):
        if factory is ImageReader:
            return await InThread().construct(factory, *args)
        if factory is RewardWorker and not args[0].function and args[0].builtin != "math":
            return await InThread().construct(factory, *args)
        return await start(site, factory, *args)

    async def load(task, *args):
        with pytest.MonkeyPatch.context() as inner:
            if not any(dataset.transform for dataset in datasets(task._spec)):
                inner.setattr(task_module, "Process", SimpleNamespace(start=InThread().construct))
                inner.setattr(Workspace, "enter", lambda _: None)
            await real_load(task, *args)

    real_load = task_module.Task._load
    patch.setattr(task_module, "TokenizerPool", LocalText)
    patch.setattr(task_module.Task, "_load", load)
    patch.setattr(Site, "start", start_worker)


class Says:
    """A policy with a script for each episode: one turn or a list, each text or token ids."""

    def __init__(self, *scripts, version=3):
        self.scripts = [script if isinstance(script, list) else [script] for script in scripts]
        self.version, self.requests = version, []

    async def generate(self, request):
        self.requests.append(request)
        first, turn = request.stream or (0, 0)
        return [self.turn(request, self.scripts[first + i][turn]) for i in range(request.n)]

    def turn(self, request, said):
        tokens = np.array([*said.encode(), END] if isinstance(said, str) else said, np.int32)
        finish = "stop" if len(tokens) and tokens[-1] == END else "length"
        logprobs = -(tokens + 1).astype(np.float32) / 100
        return Transition(request.prompt, tokens, logprobs, self.version, finish)
