import sys
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest

from rljob.local.process import Program
from tests.rig import until

SHARES_MEMORY = """
import signal, time
from multiprocessing.shared_memory import SharedMemory
signal.signal(signal.SIGTERM, signal.SIG_IGN)
memory = SharedMemory(create=True, size=1)
print(memory.name, flush=True)
time.sleep(60)
"""


async def test_a_killed_program_leaves_no_shared_memory_and_takes_nobody_elses(tmp_path):
    program = Program([sys.executable, "-c", SHARES_MEMORY], {}, tmp_path / "log", grace_seconds=0)
    ours = SharedMemory(create=True, size=1)
    async with program.running():
        file = Path("/dev/shm", await until(lambda: program.log.read_text().strip()))
        assert file.exists()
    assert not file.exists()
    ours.unlink()  # which fails if it is gone


def test_last_words_are_errors_and_not_warnings_that_quote_one(tmp_path):
    log = tmp_path / "log"
    log.write_text(
        "(APIServer pid=1) WARNING 12-25 A low ulimit can cause `OSError: Too many open files`\n"
        "(EngineCore pid=2) ERROR 12-25 AttributeError: no such operator\n"
        "shutting down\n"
    )
    assert Program([], {}, log).last_words() == f"AttributeError: no such operator (see {log})"


@pytest.mark.parametrize(
    "why",
    [
        "ModuleNotFoundError: No module named 'torchcodec'",
        "RuntimeError: Could not load libtorchcodec. Likely causes:\n"
        "  1. FFmpeg is not properly installed in your environment.\n"
        "[start of libtorchcodec loading traceback]\n"
        "OSError: Could not load this library: libtorchcodec_core4.so\n"
        "[end of libtorchcodec loading traceback].",
    ],
    ids=["absent", "no FFmpeg"],
)
@pytest.mark.parametrize("last", ["ValueError: no memory for the cache", "Killed"])
def test_last_words_leave_out_a_library_that_vllm_does_without(tmp_path, why, last):
    log = tmp_path / "log"
    start = (
        "Module torchcodec.decoders was found but failed to import\n"
        "Traceback (most recent call last):\n"
        '  File "<frozen importlib.util>", line 94, in find_spec\n'
        f"{why}\n"
    )
    log.write_text(2 * f"{start}{last}\n")  # a restart adds to the log
    assert Program([], {}, log).last_words() == f"{last} (see {log})"
