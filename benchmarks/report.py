"""How quick the report and `watch` are for a very long run, whose figures are random.

python -m benchmarks.report [--steps 100000] [--runs 1] [--keep report.html]
"""

import argparse
import asyncio
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from rich.console import Console

from rljob.api.status import Status
from rljob.store.mirror import Mirror
from rljob.store.reader import FolderReader
from rljob.view.run import FILES, History, Run
from rljob.view.terminal import Dashboard
from tests.view.report.browser import chromium, drawn
from tests.view.report.folders import group, write

COLUMNS = (
    "reward rewardStd minReward maxReward advantageStd staleness maxStaleness loss mismatchKL "
    "samplerKL meanRatio maxRatio entropy sampledEntropy clippedFraction clippedLowFraction "
    "clippedHighFraction gradNorm learningRate tokens completionLength minCompletionLength "
    "p95CompletionLength maxCompletionLength truncated groupsWithSignal stepSeconds waitSeconds "
    "inferenceWaitSeconds rewardWaitSeconds storageWaitSeconds trainerWaitSeconds tokensPerSecond "
    "syncSeconds peakMemoryGiB time"
)
SAMPLE_FILES, EVALUATIONS, REPEATS = 500, 1000, 20
AFTER_PAINT = "() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def metrics(step: int, steps: int) -> dict[str, object]:
    line = {name: step / steps + random.random() / 4 for name in COLUMNS.split()}
    spike = {"gradNorm": 50} if random.random() < 3 / steps else {}
    return line | spike | {"step": step, "rewards": {"a": line["loss"], "b": line["reward"]}}


def long_run(folder: Path, steps: int) -> Path:
    def samples(step: int, groups: int, size: int) -> list[dict[str, object]]:
        rewards = ([random.random() for _ in range(size)] for _ in range(groups))
        made = (group(step, row, own, completion="word " * 400) for row, own in enumerate(rewards))
        return [sample for one in made for sample in one]

    spec = {"sync": {"maxStaleness": 2}, "training": {"steps": steps}}
    files = {"spec.json": [spec], "metrics.jsonl": (metrics(n + 1, steps) for n in range(steps))}
    for step in range(0, steps + 1, max(1, steps // SAMPLE_FILES)):
        files[f"groups/step-{step:06}.jsonl"] = samples(step, groups=4, size=8)
    for step in range(0, steps + 1, max(1, steps // EVALUATIONS)):
        result = {"name": "test", "step": step, "reward": step / steps, "standardError": 0.03}
        files[f"evaluation/step-{step:06}.json"] = [[result]]
        files[f"evaluation/step-{step:06}-test.jsonl"] = samples(step, groups=50, size=1)
    return write(folder, files)


async def browse(file: Path) -> dict[str, float]:
    """The seconds from each action until its result is painted."""

    async def timed(action) -> float:
        began = time.perf_counter()
        await action
        await page.evaluate(AFTER_PAINT)
        return time.perf_counter() - began

    async with chromium() as browser:
        page = await browser.new_page(offline=True)
        seconds = {"open": await timed(page.goto(file.as_uri()))}
        await drawn(page)
        await page.locator("svg").first.scroll_into_view_if_needed()
        box = await page.locator("svg").first.bounding_box()
        smoothing, text = page.get_by_label("Smoothing"), page.get_by_label("Text")
        actions = {
            "hover": lambda n: page.mouse.move(box["x"] + 60 + 10 * n, box["y"] + 50),
            "smooth": lambda n: smoothing.fill(str(n % 10)),
            "search": lambda n: text.fill(f"question {n}"),
        }
        for name, action in actions.items():
            seconds[name] = median([await timed(action(n)) for n in range(REPEATS)])
            await drawn(page)
    return seconds


def watch(folder: Path, steps: int) -> dict[str, float]:
    """The seconds to read the folder and draw the live view: at first, and after one more step."""
    mirror, history, seconds = Mirror(FILES), History(), []
    for step in range(steps + 1, steps + REPEATS):
        with (folder / "metrics.jsonl").open("a") as file:
            print(json.dumps(metrics(step, steps)), file=file)
        began = time.perf_counter()
        mirror.update(FolderReader(str(folder)))
        run = Run.load("long", mirror.files, Status(), history)
        Console(file=io.StringIO(), width=160, height=50).print(Dashboard(run))
        seconds.append(time.perf_counter() - began)
    return {"watch, first": seconds[0], "watch, later": median(seconds[1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="where to leave the page")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = [long_run(Path(scratch, f"run-{n}"), options.steps) for n in range(options.runs)]
        file = (options.keep or Path(scratch, "report.html")).absolute()
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "rljob.cli", "report", *runs, "-o", file], check=True)
        seconds = {"write": time.perf_counter() - began}
        seconds |= asyncio.run(browse(file)) | watch(runs[0], options.steps)
        print(f"{'size':14}{file.stat().st_size / 1e6:7.1f} MB")
    for name, value in seconds.items():
        print(f"{name:14}{value:7.3f} s")


if __name__ == "__main__":
    main()
