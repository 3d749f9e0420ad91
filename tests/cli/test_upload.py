"""`upload`'s two ends, with the receiver as a process here. tests/operator has its pod."""

import json

import pytest

from rljob.cli.cluster.sender import Sender
from rljob.core.errors import JobError, TransientError
from rljob.store.layout import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS
from tests.cli.helpers import entering, rljob, write_peft_adapter

PLACE = "pvc://claim/first/sft"


@pytest.fixture
def sft(tmp_path):
    return write_peft_adapter(tmp_path / "sft")


@pytest.fixture
def volume(tmp_path):
    return tmp_path / "volume"


def send(folder, enter, progress=lambda _: None):
    return Sender(folder, ADAPTER_FILES).send(enter, PLACE, progress)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def names(folder):
    return [path.name for path in folder.iterdir()]


def test_an_adapter_arrives_once_and_is_never_overwritten(sft, volume, tmp_path):
    sent = []
    assert send(sft, entering(volume, "umask 077;"), sent.append)
    assert contents(stored := volume / "first/sft") == contents(sft)
    assert all(path.stat().st_mode & 0o004 for path in volume.rglob("*"))
    assert not send(sft, entering(volume), sent.append)
    assert sum(sent) == sum(map(len, contents(sft).values()))
    with pytest.raises(JobError, match=f"{PLACE} exists, and holds something else"):
        send(write_peft_adapter(tmp_path / "other", seed=1), entering(volume))
    assert contents(stored) == contents(sft) and names(volume / "first") == ["sft"]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("dd bs=4096 count=300 status=none |", "does not match the files' digests"),
        ("ulimit -f 1000;", f"cannot write {PLACE}: File too large"),
    ],
)
def test_what_arrives_in_part_is_discarded(sft, volume, fault, said):
    with pytest.raises(JobError, match=said):
        send(sft, entering(volume, fault))
    assert not names(volume / "first")


def test_other_bytes_than_those_that_were_announced_are_discarded(sft, volume, tmp_path):
    sender = Sender(sft, ADAPTER_FILES)
    (write_peft_adapter(tmp_path / "other", seed=1) / ADAPTER_WEIGHTS).replace(
        sft / ADAPTER_WEIGHTS
    )
    with pytest.raises(JobError, match="does not match the files' digests"):
        sender.send(entering(volume), PLACE, lambda _: None)
    assert not names(volume / "first")


def test_the_next_upload_clears_away_one_that_was_killed(sft, volume):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        send(sft, entering(volume, "exec"), interrupt)
    (left,) = names(volume / "first")
    assert left.startswith(".sft.upload-")
    assert send(sft, entering(volume)) and names(volume / "first") == ["sft"]


def test_of_two_uploads_at_once_the_later_is_stored_whole(sft, volume, tmp_path):
    other = write_peft_adapter(tmp_path / "other", seed=1)
    with pytest.raises(JobError):
        send(sft, entering(volume), lambda _: send(other, entering(volume)))
    assert contents(volume / "first/sft") == contents(other) and names(volume / "first") == ["sft"]


def test_a_file_that_shrinks_meanwhile_is_not_waited_for(sft, volume):
    with pytest.raises(JobError, match="has changed meanwhile"):
        send(sft, entering(volume, "exec"), lambda _: (sft / ADAPTER_WEIGHTS).write_bytes(b""))
    assert not (volume / "first/sft").exists()


@pytest.mark.parametrize(
    ("pod", "said"),
    [
        ("echo 'error: container not found' >&2; exit 1", "container not found"),
        ("echo Welcome to this image", "something else in the pod"),
        (r"printf '?\0\0\0\0'; exec sleep 60", "no answer for 1 s"),
    ],
)
def test_a_pod_that_fails_or_stalls_breaks_the_upload_off(sft, monkeypatch, pod, said):
    monkeypatch.setattr("rljob.cli.cluster.sender.SILENCE_SECONDS", 1)
    with pytest.raises(TransientError, match=f"the upload broke off: {said}"):
        send(sft, ("sh", "-c", pod))


def test_bad_input_is_refused_before_the_cluster_is_asked(sft):
    for place in ("s3://b/sft", "pvc://claim", "pvc://claim/../sft", "pvc://Claim/sft", "sft"):
        assert "is not a folder on a claim" in rljob("upload", sft, place, code=2)
    assert "no kubeconfig" in rljob("upload", sft, f"{PLACE}/", code=2)
    assert f"has no {ADAPTER_CONFIG}" in rljob("upload", sft.parent, PLACE, code=2)
    config = json.loads((sft / ADAPTER_CONFIG).read_text())
    for changes, said in [({"use_dora": True}, "uses use_dora"), ({"r": None}, "not a LoRA")]:
        (sft / ADAPTER_CONFIG).write_text(json.dumps(config | changes))
        assert said in rljob("upload", sft, PLACE, code=2)
    (sft / ADAPTER_WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in rljob("upload", sft, PLACE, code=2)
