"""Downloads, through fsspec."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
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
        raise JobError(unavailable(error, reason), problem[:1000]) from None


def download(url: str, target: Path, reason: str) -> Path:
    import fsspec

    with _explained(url, reason):
        filesystem, path = fsspec.url_to_fs(url)
        if url.startswith(("http://", "https://")):
            filesystem.get_file(path, str(target))  # one GET: a signed URL may allow no HEAD
        else:
            with filesystem.open(path) as source, target.open("wb") as file:
                shutil.copyfileobj(source, file, 1 << 24)
    return target


def list_files(url: str, reason: str) -> list[str]:
    """The files below a folder, relative to it."""
    import fsspec

    with _explained(url, reason):
        filesystem, path = fsspec.url_to_fs(url)
        return [name.removeprefix(path).lstrip("/") for name in filesystem.find(path)]
