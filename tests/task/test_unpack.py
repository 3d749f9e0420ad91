"""Archives of the user's files: whole, damaged, and past a limit."""

import gzip
import io
import shutil
import tarfile
import zipfile

import pytest

from rljob.api import limits
from rljob.core.bundle import write_tar
from rljob.core.errors import JobError
from rljob.task.code.unpack import unpack
from tests.task.helpers import write

TWO = write_tar([("a.py", b"a = 1", False), ("b.py", b"b = 2", False)])


def zipped(*names, content=b"a"):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


def header(name, **fields):
    entry = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(entry, field, value)
    return entry.tobuf()


def inflating(start):
    return gzip.compress(start) + gzip.compress(bytes(limits.MIB)) * 400


def claiming(size):
    """A zip archive whose directory gives its one file this size."""
    data = zipped("a")
    at = data.index(b"PK\x01\x02") + 24
    return data[:at] + size.to_bytes(4, "little") + data[at + 4 :]


@pytest.mark.parametrize("kind", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_each_kind_of_archive_is_unpacked(tmp_path, kind):
    name = "/".join(["d"] * 98 + ["é" * 127])
    write(tmp_path / "sent", {name: "a = 1"})
    (tmp_path / "file").symlink_to(shutil.make_archive(tmp_path / "code", kind, tmp_path / "sent"))
    assert (unpack(tmp_path / "file", tmp_path / "got", "code") / name).read_text() == "a = 1"


PAST_A_LIMIT = {
    "a long name": (lambda: zipped("a", "x" * 300), "name of more than 255 bytes"),
    "in a tar archive": (lambda: header("é" * 128), "name of more than 255 bytes"),
    "a long path": (lambda: zipped("/".join(["x" * 200] * 30)), "more than 2,048 bytes"),
    "a deep path": (lambda: zipped("a/" * 1000 + "a"), "more than 100 deep"),
    "a zip bomb": (lambda: claiming(400 << 20), "more than 256 MiB and more than 200 times"),
    "a tar bomb": (lambda: inflating(header("a", size=400 << 20)), "more than 256 MiB"),
    "a sparse file": (
        lambda: header("a", pax_headers={"GNU.sparse.map": "0,0", "GNU.sparse.size": str(2**40)}),
        "more than 256 MiB",
    ),
    "many entries": (lambda: zipped(*"abcdef"), "more than 5 entries"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_an_archive_past_a_limit_is_refused_before_anything_is_written(tmp_path, monkeypatch, case):
    monkeypatch.setattr(limits, "ARCHIVE_ENTRIES", 5)
    make, words = PAST_A_LIMIT[case]
    (tmp_path / "file").write_bytes(make())
    with pytest.raises(JobError, match=f"^code: .*{words}.* the limit") as raised:
        unpack(tmp_path / "file", tmp_path / "got", "code")
    assert (raised.value.reason, list((tmp_path / "got").iterdir())) == ("InvalidCode", [])


DAMAGED = {
    "a later header": TWO[:1024] + b"?" + TWO[1025:],
    "cut within a header": TWO[:1100],
    "a checksum": gzip.compress(TWO, 0).replace(b"b = 2", b"b = 3"),
    "a file as a folder": zipped("a", "a/b"),
    "a link to nothing": header("a", type=tarfile.LNKTYPE, linkname="b"),
    "encrypted": zipped("a").replace(b"\x14\x00\x00\x00\x08", b"\x14\x00\x01\x00\x08"),
    "a web page": b"<html>",
}


@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_archive_is_refused(tmp_path, case):
    (tmp_path / "file").write_bytes(DAMAGED[case])
    with pytest.raises(JobError, match=r"^code is not a usable tar or zip archive: ."):
        unpack(tmp_path / "file", tmp_path / "got", "code")
