"""What one trainer has compiled reaches the next, and nothing else does."""

import errno
import functools
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rljob.core.processes.process import Process
from rljob.learner.compile_cache import local, stored
from rljob.learner.compile_cache.stored import StoredCache
from rljob.store.folder import RunFolder
from rljob.store.layout import COMPILE_CACHE
from tests.fakes.learner import FakeLearner
from tests.rig import until


@pytest.fixture(autouse=True)
def caches(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    for variable in (*local.VARIABLES, local.TAG):
        monkeypatch.setenv(variable, "")  # so that it is put back afterwards
        monkeypatch.delenv(variable)


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(str(tmp_path / "run"), 1, tmp_path)
    folder.claim()
    return folder


def compiled(*names):
    for name in names:
        (local.folder() / name).parent.mkdir(parents=True, exist_ok=True)
        (local.folder() / name).write_text(name)


def new_pod():
    shutil.rmtree(local.folder(), ignore_errors=True)


async def save(cache):
    cache.save_soon()
    await cache.close()


async def in_next_pod(folder, token="token"):
    new_pod()
    await StoredCache(folder, token).restore()
    return set(local.listing())


class Compiles(FakeLearner):
    """It compiles at its start, and again in its third step."""

    def start(self, *args):
        self.found = set(local.listing())
        compiled("inductor/first")
        super().start(*args)

    def update(self, training, step, last):
        if step == 3:
            compiled("inductor/wider")
        return super().update(training, step, last)


@pytest.mark.soak
async def test_a_trainer_in_a_new_pod_compiles_nothing_again(rig, monkeypatch):
    pytest.importorskip("triton")
    from tests.learner.compiling import CompilingLearner

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    rig.set(training={"steps": 100_000})
    (await rig.replica()).engine.token_seconds = lambda prompt: 0.01
    reports = []
    for pod in ("first", "second"):
        new_pod()
        (home := rig.folder / pod).mkdir()
        for variable in ("HOME", "TMPDIR"):
            monkeypatch.setenv(variable, str(home))
        start = functools.partial(Process.start, CompilingLearner, report := home / "report.json")
        trainer = rig.trainer(start_learner=start)
        await until(lambda t=trainer: t.report.state == "Running" or t.task.done(), 800)
        await trainer.kill()
        reports.append(json.loads(report.read_text()))
    assert reports == [
        {"graphs": {"hit": 0, "miss": 2}, "kernelHits": [False]},
        {"graphs": {"hit": 2, "miss": 0}, "kernelHits": [True]},
    ]


OPERATOR = """
from pathlib import Path
from rljob.learner.compile_cache import local

local.SOURCE = Path(__file__).parent
local.use()
import torch._inductor.config

torch._inductor.config.cpp.vec_isa_ok = False  # saves looking for a compiler

@torch.library.custom_op("test::scale", mutates_args=())
def scale(x: torch.Tensor, by: float) -> torch.Tensor:
    return x * by

scale.register_fake(lambda x, by: torch.empty_like(x))
scale.register_autograd(lambda _, gradient: (scale(gradient, SLOPE), None))
x = torch.ones(1, requires_grad=True)
torch.compile(lambda x: scale(x, 1.0))(x).backward(torch.ones(1))
print(x.grad.item())
"""


@pytest.mark.slow
def test_an_edited_backward_pass_is_not_taken_from_the_cache(tmp_path):
    (script := tmp_path / "source/edited.py").parent.mkdir()
    for slope in ("2.0", "3.0"):
        script.write_text(OPERATOR.replace("SLOPE", slope))
        assert subprocess.check_output([sys.executable, script], text=True).strip() == slope


@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
async def test_it_is_kept_up_to_date_until_the_run_has_finished(rig, request, place):
    output = request.getfixturevalue("s3") if place == "s3" else rig.output
    rig.set(training={"steps": 100_000})
    (await rig.replica()).engine.token_seconds = lambda prompt: 0.01
    trainer = rig.trainer(learner=Compiles(), output=output)
    await trainer.reaches(17)
    await trainer.kill()
    new_pod()
    rig.set(training={"steps": len(trainer.learner.steps) + 2})
    trainer = rig.trainer(learner=Compiles(), output=output)
    await trainer.succeeds()
    assert trainer.learner.found == {"inductor/first", "inductor/wider"}
    assert trainer.attempt.folder.read_compile_cache() is None


async def test_steps_do_not_wait_for_it_and_a_storage_may_refuse_it(rig, monkeypatch):
    asked, freed = threading.Event(), threading.Event()

    def refuse(*_):
        asked.set()
        freed.wait(300)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(RunFolder, "read_compile_cache", lambda _: Path("/").read_bytes())
    monkeypatch.setattr(RunFolder, "write_compile_cache", refuse)
    await rig.replica()
    trainer = rig.trainer(learner=Compiles())
    try:
        await until(asked.is_set)
        await trainer.reaches(8)
    finally:
        freed.set()
    assert not (await trainer.succeeds()).warnings


@pytest.mark.parametrize("fault", ["cut", "flipped", "empty", "unsigned", "job", "version"])
async def test_only_a_whole_copy_of_this_job_and_version_is_used(folder, monkeypatch, fault):
    cache = StoredCache(folder, "token")
    compiled("triton/key/kernel.cubin")
    await save(cache)
    assert await in_next_pod(folder) == {"triton/key/kernel.cubin"}
    data = folder.read_compile_cache()
    damaged = {
        "cut": data[:-1],
        "flipped": data[:70] + bytes([data[70] ^ 1]) + data[71:],
        "empty": b"",
        "unsigned": bytes(stored.SIGNATURE_BYTES) + local.pack(local.listing()),
    }
    folder.write(COMPILE_CACHE, damaged.get(fault, data))
    if fault == "version":
        monkeypatch.setattr(stored, "LIBRARIES", ("pytest",))
    assert not await in_next_pod(folder, "another" if fault == "job" else "token")


async def test_it_leaves_out_drafts_stages_and_the_files_of_earlier_runs(folder):
    compiled("inductor/old")
    os.utime(local.folder() / "inductor/old", (0, 0))
    cache = StoredCache(folder, "token")
    await save(cache)
    assert folder.read_compile_cache() is None
    compiled(
        "triton/k/a.cubin", "triton/k/a.ptx", "triton/k/tmp.pid_1_x/b.cubin", "inductor/a.lock"
    )
    await save(cache)
    new_pod()
    await StoredCache(folder, "token").restore()
    assert [file.name for file in local.folder().rglob("*") if file.is_file()] == ["a.cubin"]


async def test_it_is_written_only_if_it_has_grown_and_not_beyond_its_limit(folder, monkeypatch):
    cache = StoredCache(folder, "token")
    compiled("inductor/a")
    await save(cache)
    new_pod()
    await (cache := StoredCache(folder, "token")).restore()
    folder.write(COMPILE_CACHE, b"untouched")
    await save(cache)
    compiled("inductor/b")
    with monkeypatch.context() as patch:
        patch.setattr(local, "ARCHIVE_BYTES", 15)
        await save(cache)
    assert folder.read_compile_cache() == b"untouched"
    await save(cache)
    assert await in_next_pod(folder) == {"inductor/a", "inductor/b"}


async def test_only_the_attempt_that_has_the_folder_writes(folder, tmp_path):
    later = RunFolder(folder.location, 2, tmp_path)
    caches = StoredCache(later, "token"), StoredCache(folder, "token")
    compiled("inductor/a")
    await save(caches[0])
    later.claim()
    await save(caches[1])
    assert folder.read_compile_cache() is None


def test_a_disk_that_fills_up_leaves_no_kernel_half_there():
    compiled("triton/k/__grp__a.json", "triton/k/a.cubin", "triton/k/z/a")
    archive = local.pack(local.listing())
    new_pod()
    compiled("triton/k/z")  # a file in a folder's place, at which unpacking fails
    with pytest.raises(OSError):
        local.unpack(archive)
    assert set(local.listing()) == {"triton/k/a.cubin", "triton/k/z"}


def test_the_users_own_folders_stand_and_so_do_the_defaults_if_ours_cannot_be_made(
    tmp_path, monkeypatch
):
    (tmp_path / "caches").touch()
    local.use()
    with local.held():
        assert not local.VARIABLES.keys() & os.environ.keys()
    (tmp_path / "caches").unlink()
    monkeypatch.setenv("TRITON_CACHE_DIR", "/mine")
    local.use()
    assert os.environ["TRITON_CACHE_DIR"] == "/mine"
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(local.folder() / "inductor")


def test_a_local_run_empties_a_folder_that_is_too_large_unless_another_uses_it(monkeypatch):
    compiled("inductor/a")
    with local.held():
        monkeypatch.setattr(local, "FOLDER_BYTES", 5)
        with local.held():
            assert local.listing()
    with local.held():
        assert not local.listing()


async def test_storage_that_hangs_holds_up_neither_the_start_nor_the_end(folder, monkeypatch):
    hung, released = [], threading.Event()
    for name in ("read_compile_cache", "write_compile_cache"):
        monkeypatch.setattr(folder, name, lambda *_, n=name: hung.append(n) or released.wait())
    for limit in ("RESTORE_SECONDS", "CLOSE_SECONDS"):
        monkeypatch.setattr(stored, limit, 0.01)
    cache = StoredCache(folder, "token")
    await cache.restore()
    compiled("inductor/first")
    await save(cache)
    await until(lambda: len(hung) == 2)
    released.set()
