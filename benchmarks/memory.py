"""What large inputs cost the coordinator: many turns, and one huge row.

    python -m benchmarks.memory [turns] [row]

It exits with 1 if a target is missed. Each figure is from a fresh process that runs the real task.
"""

import argparse
import asyncio
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from rljob.api.spec import Spec
from rljob.core.errors import SkipRow
from rljob.core.types import Request, Transition
from rljob.task.task import Task

EPISODES, TOKENS, TURNS = 16, 100_000, (20, 200)
ROW_BYTES = 50_000_000
MOST_RATIO, MOST_SECONDS, MOST_MIB = 1.5, 5, 500
ENVIRONMENT = """
from rljob.task.environment import Environment, Step

class Echo(Environment):
    def step(self, text):
        return Step(text, reward=1)
"""
FRAME = 19
"""The tokens that the chat template puts between two turns, besides the reply."""


class Babbler:
    """A sampler that takes no time. As from a replica, each turn comes with its own prompt."""

    async def generate(self, request: Request) -> list[Transition]:
        tokens = np.full(request.max_tokens, ord("a"), np.int32)
        logprobs = np.full(len(tokens), -1, np.float32)
        return [
            Transition(request.prompt, tokens.copy(), logprobs.copy(), 0, "stop")
            for _ in range(request.n)
        ]


async def play(folder: Path, row: int, **fields: Any) -> dict[str, float]:
    """Start a task, and play one of its rows."""
    model = {"name": str(folder / "model"), "maxLength": 2 * TOKENS}
    spec = {"model": model, "dataset": {"source": "rows.jsonl"}, "training": {"steps": 1}} | fields
    began = time.monotonic()
    task = await Task.start(
        Spec.model_validate(spec), folder=folder, archive=None, commit=None, scratch=folder / ".run"
    )
    try:
        group = await task.rollout(row, Babbler())
        tokens = sum(len(sample.tokens) for one in group.episodes for sample in one.samples)
    except SkipRow:
        tokens = 0
    seconds = time.monotonic() - began
    await task.close()
    own, others = (
        resource.getrusage(who).ru_maxrss / 1024
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    return {"tokens": tokens, "seconds": seconds, "coordinatorMiB": own, "workerMiB": others}


def measure(folder: Path, row: int, **fields: Any) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.memory", "--play", str(folder), str(row)]
    output = subprocess.run([*command, json.dumps(fields)], check=True, stdout=subprocess.PIPE)
    return {name: round(value, 1) for name, value in json.loads(output.stdout).items()}


def turns(folder: Path) -> bool:
    (folder / "echo.py").write_text(ENVIRONMENT)
    (folder / "rows.jsonl").write_text('{"prompt": "Go"}\n')
    peaks = []
    for count in TURNS:
        rollout = {"samplesPerPrompt": EPISODES, "maxTokens": (TOKENS // count - FRAME) // 2}
        environment = {"factory": "echo:Echo", "maxTurns": count}
        found = measure(folder, 0, rollout=rollout, environment=environment)
        print(json.dumps({"turns": count} | found))
        peaks.append(found["coordinatorMiB"])
    return peaks[1] <= MOST_RATIO * peaks[0]


def row(folder: Path) -> bool:
    met = True
    for word, last in ("lorem ipsum ", ""), ("привет мир ", ""), ("lorem ipsum ", "😀"):
        with (folder / "rows.jsonl").open("w") as file:
            file.write('{"prompt": "Go", "answer": "1"}\n{"answer": "1", "prompt": "')
            file.writelines(word * 1000 for _ in range(ROW_BYTES // len(word.encode()) // 1000))
            file.write(last + '"}\n')
        found = measure(folder, 1, rewards=[{"name": "right", "builtin": "exact"}])
        print(json.dumps({"text": word + last} | found, ensure_ascii=False))
        peak = max(found["coordinatorMiB"], found["workerMiB"])
        met &= not found["tokens"] and found["seconds"] <= MOST_SECONDS and peak <= MOST_MIB
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["turns", "row"])
    parser.add_argument("--play", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.play:
        folder, index, fields = args.play
        print(json.dumps(asyncio.run(play(Path(folder), int(index), **json.loads(fields)))))
        return
    with tempfile.TemporaryDirectory() as scratch:
        code = "from tests.models import byte_tokenizer; byte_tokenizer().save_pretrained"
        # In a process of its own, since a child's peak memory starts at its parent's.
        subprocess.run([sys.executable, "-c", f"{code}('{scratch}/model')"], check=True)
        met = [{"turns": turns, "row": row}[part](Path(scratch)) for part in args.parts]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
