"""What a job with full weights is refused for before it trains."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from rljob.api.errors import JobError
from rljob.api.workload import bytes_in
from rljob.models import support
from rljob.models.parameters import count_parameters
from rljob.store.backends import open_backend
from rljob.store.room import Room

GIB = 2**30
COUNT = 100_000
EVALUATED = {"evaluation": {"everySteps": 5, "datasets": [{"name": "test"}]}}


@pytest.fixture(autouse=True)
def full(rig):
    rig.set(training={"weights": "Full", "steps": 4}, checkpoint={"everySteps": 2})
    tensors = {"model.embed_tokens.weight": np.zeros((1000, 100), np.float32)}
    safetensors.numpy.save_file(tensors, rig.model / "model.safetensors")


@pytest.fixture
def disk(monkeypatch):
    disk = SimpleNamespace(free=0)
    monkeypatch.setattr("rljob.store.room.shutil", SimpleNamespace(disk_usage=lambda _: disk))
    return disk


def test_parameters_are_counted_by_header_or_else_by_size(rig):
    model, file = rig.set().spec.model, rig.model / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file(tensors | {"lm_head.weight": np.zeros((1000, 100))}, file)
    assert count_parameters(model, None) == 2 * COUNT
    (rig.model / "config.json").write_text('{"tie_word_embeddings": true, "dtype": "float32"}')
    assert count_parameters(model, None) == COUNT

    file.unlink()
    index = {"metadata": {"total_size": 4 * GIB}, "weight_map": {"a": "not-yet-here.safetensors"}}
    (rig.model / "model.safetensors.index.json").write_text(json.dumps(index))
    assert count_parameters(model, None) == GIB


@pytest.mark.parametrize(
    ("changes", "storage", "trainer"),
    [
        ({}, 4 * 14 + 2, 5 * 2 + 14),
        ({"model": {"dtype": "float32"}}, 4 * 16 + 4, 5 * 4 + 16),
        (EVALUATED, 8 * 14 + 2, 8 * 2 + 14),
        ({"training": {"steps": 2}, "sync": {"verify": False}}, 2 * 14 + 2, 4 * 2 + 14),
    ],
)
def test_the_bytes_needed_for_each_parameter(rig, changes, storage, trainer):
    rig.set(training={"steps": 100})
    room = Room(rig.set(**changes).spec, 1)
    assert (room.storage, room.trainer) == (storage, trainer)


def test_the_sizes_that_a_refusal_names_are_enough(rig):
    with pytest.raises(JobError, match=r"storage.size is 20Gi. Set storage.size to 49Gi"):
        Room(rig.set().spec, GIB).check_manifest()
    spec = rig.set(storage={"size": "49Gi"}, trainer={"resources": {"limits": {}}}).spec
    Room(spec, GIB).check_manifest()
    spec = rig.set(trainer={"resources": {"limits": {"ephemeral-storage": "24G"}}}).spec
    with pytest.raises(JobError, match=r"ephemeral-storage is 24G. Raise it to 24Gi"):
        Room(spec, GIB).check_manifest()


def test_quantities():
    given = (7, "7", "2k", "2Ki", "1.5Gi", "1E", "1E3", "2e3", "3000m")
    assert list(map(bytes_in, given)) == [7, 7, 2000, 2048, 1.5 * GIB, 10**18, 1000, 2000, 3]


@pytest.mark.parametrize(
    ("storage", "words"), [({}, "storage.size to 49Gi"), ({"claimName": "c"}, "storage.claimName")]
)
def test_a_full_claim_names_its_field(rig, disk, storage, words):
    room, backend = Room(rig.set(storage=storage).spec, GIB), open_backend(str(rig.output), "")
    with pytest.raises(JobError, match=f"44.0 GiB of storage .* pvc://c/run has room .*{words}"):
        room.check_disks(backend, "pvc://c/run", rig.folder)


async def test_the_trainers_own_disk_is_checked_and_a_bucket_is_not(rig, disk):
    await rig.replica()
    output, disk.free = f"memory://{rig.folder.name}", 24 * COUNT - 1
    trainer = rig.trainer(output=output)
    assert "requests.ephemeral-storage" in await trainer.fails("DiskTooSmall")
    disk.free += 1
    await rig.trainer(output=output).succeeds()


async def test_a_resume_counts_what_it_holds_and_is_refused_before_it_downloads(rig, disk):
    await rig.replica()
    disk.free = (44 + 24) * COUNT - 1
    assert "on the same disk" in await rig.trainer().fails("DiskTooSmall")
    disk.free += 1
    await rig.trainer().succeeds()

    (rig.output / "model/large").write_bytes(bytes(COUNT))
    disk.free -= COUNT
    await rig.trainer().succeeds()
    shutil.rmtree(rig.output / "model")
    await rig.trainer().fails("DiskTooSmall")
    assert [path.name for path in rig.folder.glob("scratch-4/restored/*")] == ["state.json"]


async def test_lora_is_never_refused_for_room(rig, disk):
    rig.set(training={"weights": "LoRA"})
    await rig.replica()
    await rig.trainer().succeeds()


async def test_full_weights_do_not_continue_lora(rig):
    rig.set(training={"weights": "LoRA"})
    await rig.replica()
    await rig.trainer().succeeds()
    state = json.loads(next(rig.output.glob("checkpoints/*/state.json")).read_text())
    assert "fullWeights" not in state["identity"]
    rig.set(training={"weights": "Full"})
    assert "is Full, but the checkpoint has LoRA" in await rig.trainer().fails("InvalidResume")


def test_quantisation_is_refused_and_a_family_without_lora_is_not(rig):
    support.check(rig.set().spec, {"model_type": "gemma3n"})
    for method in "fp8", "awq":
        with pytest.raises(JobError, match=r"is quantised, and training.weights: Full"):
            support.check(rig.set().spec, {"quantization_config": {"quant_method": method}})
    for args in ["--quantization=fp8"], ["-q", "fp8"]:
        with pytest.raises(JobError, match="Remove --quantization"):
            support.check(rig.set(inference={"args": args}).spec, {"model_type": "qwen3"})
