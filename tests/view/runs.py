"""Runs to look at."""

import contextlib
import json
import tempfile
from pathlib import Path

from rljob.api.status import Status
from rljob.view.report.digest import RunDigest
from rljob.view.report.page import page as report_page
from rljob.view.report.selection import SampleSelection
from rljob.view.run import FILES, Run
from tests.rig import Rig

HOSTILE = (
    "\x1b]0;title\x07\x1b[2J\x9b31m\r\b\u202e[bold red]markup[/] [/nothing] "
    "</pre></dd></title><script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
    '"><style>body {display: none}</style> {{ 6 * 7 }} &amp;'
)


def read(folder, name="job"):
    paths = (path for pattern in FILES for path in folder.glob(pattern))
    return Run.load(name, {str(path.relative_to(folder)): path.read_bytes() for path in paths})


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def steps(rewards, first=1):
    pace = {"tokensPerSecond": 1200.0, "stepSeconds": 2.0}
    return [{"step": step, "reward": r, **pace} for step, r in enumerate(rewards, first)]


def sample(step=1, reward=1.0, **more):
    return {"step": step, "row": 0, "prompt": "p", "completion": "c", "reward": reward} | more


def made(metrics=(), samples=(), **status):
    files = {"metrics.jsonl": lines(metrics), "samples.jsonl": lines(samples)}
    return Run.load("job", files, Status.model_validate(status))


def hostile_files():
    """Every text that a model, a dataset or a manifest can choose, as each file's lines."""
    result = {"name": HOSTILE, "step": 1, "reward": 0.5}
    rewards = {HOSTILE: 1.0, "other": 0.0}
    mixed = {"reward": 0.5, "rewards": rewards}
    call = {"function": {"name": HOSTILE, "arguments": HOSTILE}}
    chat = [{"role": HOSTILE, "content": HOSTILE, "tool_calls": [call]}]
    files = {
        "status.json": {
            "phase": "Running",
            "progress": HOSTILE,
            "message": HOSTILE,
            "evaluation": [result],
            "warnings": [{"reason": HOSTILE, "step": 1, "message": HOSTILE}],
            "inference": {"pods": [{"name": HOSTILE}]},
        },
        "spec.json": {"dataset": {"systemPrompt": HOSTILE}},
        "metrics.jsonl": steps([0.5])[0] | {"rewards": rewards, "datasets": {HOSTILE: mixed}},
        "evaluation/step-000001.json": [result],
    }
    samples = [
        sample(prompt=HOSTILE, completion=HOSTILE, rewards=rewards, dataset=HOSTILE),
        sample(reward=None, prompt=chat, completion=chat, error=HOSTILE, extra={HOSTILE: HOSTILE}),
    ]
    return {path: [content] for path, content in files.items()} | {"samples.jsonl": samples}


def hostile():
    return Run.load(HOSTILE, {path: lines(rows) for path, rows in hostile_files().items()})


def page(run):
    """A run's report, without samples."""
    return report_page([RunDigest.of(run, SampleSelection())])


@contextlib.asynccontextmanager
async def own_rig():
    """A rig for those who do not run in one test's event loop, as the `rig` fixture does."""
    with tempfile.TemporaryDirectory(prefix="rljob-", dir="/tmp") as folder:
        rig = Rig(Path(folder))
        try:
            yield rig
        finally:
            await rig.close()


async def train():
    """The run that a real coordinator writes."""
    async with own_rig() as rig:
        rig.set(
            training={"steps": 4},
            evaluation={"everySteps": 2, "datasets": [{"name": "held-out", "source": "x.jsonl"}]},
        )
        await rig.replica()
        await rig.trainer().succeeds()
        return read(rig.output)
