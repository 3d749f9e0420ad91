"""Damaged archives, and whole ones with odd entries."""

import bz2
import gzip
import io
import lzma
import tarfile
import warnings
import zipfile

from rljob.api.manifest import ARCHIVE
from rljob.api.spec import Spec
from rljob.core.workspace import Workspace
from rljob.task.code.archive import prepare
from tests.api.samples import SPEC
from tests.fuzz.engine import mutate_bytes

JOB = Spec.model_validate(SPEC | {"rewards": [{"name": "a", "function": "a:score"}]})
USUAL = ("a.py", "d", "d/b.py", "d/e/c.txt", "é.py")
ODD = ("", ".", "..", "../a", "d/../a.py", "d/", "a.py/b", "x" * 255, "x" * 256, "d/" * 99 + "a")
KINDS = (tarfile.REGTYPE,) * 8 + (tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE) * 2
METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
CONTENT = b"def score(): ...\n"


def _name(rng):
    return rng.choice(ODD if rng.random() < 0.15 else USUAL)


def _tar(rng):
    buffer, layout = io.BytesIO(), rng.choice((tarfile.GNU_FORMAT, tarfile.PAX_FORMAT))
    with tarfile.open(fileobj=buffer, mode="w", format=layout) as tar:
        for _ in range(rng.randint(0, 4)):
            entry = tarfile.TarInfo(_name(rng) + "\udcff" * (rng.random() < 0.05))
            entry.type, entry.linkname = rng.choice((*KINDS, tarfile.FIFOTYPE)), _name(rng)
            entry.mode, entry.mtime = rng.randrange(0o7777), rng.choice((0, 1, 2, -1, 2**70))
            entry.size = len(CONTENT) if entry.isreg() else 0
            tar.addfile(entry, io.BytesIO(CONTENT))
        data = buffer.getvalue()
    if rng.random() < 0.3:
        data = mutate_bytes(rng, data, (b"9", b"-", b"size=", b"GNU.sparse.map="))
    return rng.choice((bytes, bytes, gzip.compress, bz2.compress, _xz))(data + bytes(1024))


def _xz(data):
    return lzma.compress(data, preset=0)


def _zip(rng):
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(buffer, "w") as archive:
        for _ in range(rng.randint(0, 4)):
            archive.writestr(zipfile.ZipInfo(_name(rng) or "a"), CONTENT, rng.choice(METHODS))
    return buffer.getvalue()


def read(rng, folder):
    data = rng.choice((_tar, _zip))(rng)
    (folder / "mount").mkdir()
    (folder / "mount" / ARCHIVE).write_bytes(rng.choice((data, mutate_bytes(rng, data))))
    prepare(JOB, folder / "mount", None, Workspace(folder / "code", folder / "packages"))
    assert not (folder / "a").exists()
