"""Downloads, through fsspec."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rljob.core.errors import Reason, classify
from rljob.core.redact import public_name, redact


@contextmanager
def _explained(url: str, reason: Reason) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        problem = f"{public_name(url)}: cannot fetch it: {type(cause).__name__}: {cause}"
        parts = urlsplit(url)
        for secret in filter(None, (parts.query, parts.password)):
            problem = problem.replace(secret, "...")
        # A client may spell the URL its own way, or name the one that it was redirected to.
        raise classify(error, reason, redact(problem)) from None


def _locate(url: str) -> Any:
    import fsspec
    from aiohttp import ClientTimeout

    if not url.startswith(("http://", "https://")):
        return fsspec.url_to_fs(url)
    # By default aiohttp ends a request after five minutes, however well it is going.
    timeout = ClientTimeout(total=None, sock_connect=30, sock_read=120)
    return fsspec.url_to_fs(url, client_kwargs={"timeout": timeout})


def download(url: str, target: Path, reason: Reason) -> Path:
    with _explained(url, reason):
        filesystem, path = _locate(url)
        if url.startswith(("http://", "https://")):
            filesystem.get_file(path, str(target))  # one GET: a signed URL may allow no HEAD
        else:
            with filesystem.open(path) as source, target.open("wb") as file:
                shutil.copyfileobj(source, file, 1 << 24)
    return target


def list_files(url: str, reason: Reason) -> list[str]:
    """The files below a folder, relative to it."""
    with _explained(url, reason):
        filesystem, path = _locate(url)
        return [name.removeprefix(path).lstrip("/") for name in filesystem.find(path)]
