"""Times the first step of a cold start, and the next step after the trainer is killed.

python -m benchmarks.restart reference
python -m benchmarks.restart hybrid --engine-arg=--gdn-prefill-backend=triton
python -m benchmarks.restart learning --cpu

The run has a new home folder, so all caches begin empty. Before the kill the trainer's are removed,
as a new pod would lack them. vLLM keeps running, as it does in a cluster.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.systems import rljob_command
from benchmarks.throughput import LOOPBACK, MANY_ENDS, OFFLINE, read_history
from benchmarks.workloads import WORKLOADS, prepare
from rljob.core.processes.keeper import end_with_parent
from rljob.store.layout import COMPILE_CACHE

TARGET = 0.5
STEPS_BEFORE = 3
"""The kill comes after so many steps, one more than the checkpoint has."""
CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TRITON_HOME"),
    *("VLLM_CACHE_ROOT", "CUDA_CACHE_PATH", "FLASHINFER_WORKSPACE_BASE"),
)
TRAINER_CACHES = (".cache/rljob/compiled", ".nv")


def run_command(options: argparse.Namespace, output: Path) -> list[str]:
    """That of the throughput benchmark, for a job that saves checkpoints and may restart."""
    command = rljob_command(options, "default", 1000, output)
    manifest = Path(command[command.index("run") + 1])
    job = json.loads(manifest.read_text())
    job["spec"] |= {"checkpoint": {"everySteps": STEPS_BEFORE - 1}, "backoffLimit": 2}
    if options.cpu:
        del job["spec"]["sharedGPU"]
        job["spec"]["model"]["dtype"] = "float32"  # few CPUs are quick in bfloat16
        job["spec"] |= {
            "inference": {"gpus": 0, "args": options.engine_arg},
            "trainer": {"gpus": 0},
        }
    manifest.write_text(json.dumps(job))
    return command


class Run:
    """`rljob run`, with `home` for all that it caches."""

    def __init__(self, command: list[str], output: Path, home: Path) -> None:
        self._output, self._home, self._log = output, home, output.with_suffix(".log")
        environment = {k: v for k, v in os.environ.items() if k not in CACHE_VARIABLES}
        environment |= OFFLINE | LOOPBACK | MANY_ENDS | {"HOME": str(home), "TMPDIR": str(home)}
        with self._log.open("w") as log:
            self.began = time.time()
            self._process = subprocess.Popen(
                command,
                stdout=log,
                stderr=log,
                env=environment,
                preexec_fn=lambda: end_with_parent(signal.SIGTERM),
            )

    def step_time(self, wanted: Callable[[dict[str, Any]], bool]) -> float:
        """Wait for a step, and return when it ended."""
        while self._process.poll() is None:
            if line := next(filter(wanted, read_history(self._output)), None):
                return float(line["time"])
            time.sleep(0.2)
        raise SystemExit(f"{self._log} ends:\n{self._log.read_text()[-2000:]}")

    def restart(self, *lost: Path) -> float:
        """Kill the trainer, and return the seconds until its successor has made a step."""
        children = psutil.Process(self._process.pid).children()
        (trainer,) = (child for child in children if "rljob.coordinator" in child.cmdline())
        processes = [trainer, *trainer.children(recursive=True)]
        _each(psutil.Process.suspend, processes)
        for name in TRAINER_CACHES:
            shutil.rmtree(self._home / name, ignore_errors=True)
        for file in lost:
            file.unlink(missing_ok=True)
        killed = time.time()
        _each(psutil.Process.kill, processes)
        return self.step_time(lambda line: line["time"] > killed) - killed

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()


def _each(act: Callable[[psutil.Process], None], processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            act(process)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add("--control", action="store_true", help="then restart without the run's copy of the cache")
    add("--cpu", action="store_true", help="a rehearsal: on a CPU the trainer compiles nothing")
    add("--cache-gib", type=float, help="the size of vLLM's KV cache; by default the workload's")
    add("--engine-arg", action="append", default=[], help="a further flag for vLLM")
    add("--folder", type=Path, default=Path(tempfile.gettempdir(), "rljob-benchmarks"))
    parser.set_defaults(engines=1)
    options = parser.parse_args()
    options.folder = options.folder.resolve()
    prepare(WORKLOADS[options.workload], options.folder / options.workload)
    device = "CPU" if options.cpu else torch.cuda.get_device_name()
    print(f"{device}, {os.cpu_count()} cores, torch {torch.__version__}", flush=True)
    output = options.folder / "runs" / f"{options.workload}-restart"
    shutil.rmtree(output, ignore_errors=True)
    output.parent.mkdir(exist_ok=True)
    copy = output / COMPILE_CACHE

    def show(name: str, value: float) -> None:
        print(f"{options.workload} {name} {value:.4g}", flush=True)

    with (
        tempfile.TemporaryDirectory(prefix="home-", ignore_cleanup_errors=True) as home,
        contextlib.closing(Run(run_command(options, output), output, Path(home))) as run,
    ):
        show("coldSeconds", cold := run.step_time(lambda _: True) - run.began)
        run.step_time(lambda line: line["step"] >= STEPS_BEFORE)
        show("cacheMiB", copy.stat().st_size / 2**20 if copy.exists() else 0)
        show("restartSeconds", again := run.restart())
        show("restartOverCold", again / cold)
        if options.control:
            show("restartWithoutCacheSeconds", run.restart(copy))
    if again > TARGET * cold and not options.cpu:
        raise SystemExit(f"A restart should take at most {TARGET:.0%} of a cold start.")


if __name__ == "__main__":
    main()
