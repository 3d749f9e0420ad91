"""Downloads, through fsspec."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rljob.api.errors import JobError

UNAVAILABLE = "SourceUnavailable"
"""The reason for a fault that may pass."""


def public_name(url: str) -> str:
    """The URL without its password and its query, which may hold a signature."""
    if "://" not in url:
        return url
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def unavailable(error: BaseException, otherwise: str) -> str:
    """UNAVAILABLE if the network or a server's trouble is behind the error."""
    cause: BaseException | None = error
    while cause is not None:
        kinds = " ".join(kind.__name__ for kind in type(cause).__mro__)
        status = getattr(getattr(cause, "response", None), "status_code", None)
        status = status or getattr(cause, "status", None)
        if "Connect" in kinds or "Timeout" in kinds or status in (429, 500, 502, 503, 504):
            return UNAVAILABLE
        cause = cause.__cause__ or cause.__context__
    return otherwise


@contextmanager
def _explained(url: str, reason: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        problem = f"{public_name(url)}: cannot fetch it: {type(cause).__name__}: {cause}"
        parts = urlsplit(url)
        for secret in filter(None, (parts.query, parts.password)):
            problem = problem.replace(secret, "...")
        # A client may spell the URL its own way, or name the one that it was redirected to.
        problem = re.sub(r"(://)[^\s/]*@", r"\1", problem)
        problem = re.sub(r"(://[^\s?]*)\?\S*", r"\1", problem)
        raise JobError(unavailable(error, reason), problem[:1000]) from None


def _locate(url: str) -> Any:
    import fsspec
    from aiohttp import ClientTimeout

    if not url.startswith(("http://", "https://")):
        return fsspec.url_to_fs(url)
    # By default aiohttp ends a request after five minutes, however well it is going.
    timeout = ClientTimeout(total=None, sock_connect=30, sock_read=120)
    return fsspec.url_to_fs(url, client_kwargs={"timeout": timeout})


def download(url: str, target: Path, reason: str) -> Path:
    with _explained(url, reason):
        filesystem, path = _locate(url)
        if url.startswith(("http://", "https://")):
            filesystem.get_file(path, str(target))  # one GET: a signed URL may allow no HEAD
        else:
            with filesystem.open(path) as source, target.open("wb") as file:
                shutil.copyfileobj(source, file, 1 << 24)
    return target


def list_files(url: str, reason: str) -> list[str]:
    """The files below a folder, relative to it."""
    with _explained(url, reason):
        filesystem, path = _locate(url)
        return [name.removeprefix(path).lstrip("/") for name in filesystem.find(path)]
