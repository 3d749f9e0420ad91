"""Uploads an export to the Hugging Face hub, in one commit or not at all."""

import contextlib
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelInfo,
    errors,
    get_token,
)
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from rljob.core.errors import JobError, Reason, fail_as
from rljob.core.redact import redact

ATTRIBUTES = ".gitattributes"
"""The hub puts it in every new repository."""
LOG_IN = "Set HF_TOKEN, or run `hf auth login`, with a token that may write"


class HubRepository:
    """A repository that is known to take our files. It is created if need be."""

    def __init__(self, name: str, *, public: bool, overwrite: bool) -> None:
        with fail_as(Reason.INVALID_REPOSITORY, "--push takes OWNER/NAME", ValueError):
            validate_repo_id(name)
        if not get_token():
            raise JobError(Reason.UNAUTHORIZED, f"--push needs a token for the hub. {LOG_IN}")
        self._hub = HfApi(library_name="rljob")
        with _explained(f"cannot write to {name}"):
            user = self._hub.whoami()["name"]
            self.id = name if "/" in name else f"{user}/{name}"
            found = self._find_or_create(public)
            self._hub.auth_check(self.id, write=True)
        self._head, self._private = found.sha, found.private
        self._files = {one.rfilename for one in found.siblings or ()} - {ATTRIBUTES}
        if not (found.private or public):
            message = f"{self.id} is public. Give --public if anyone may read this export"
            raise JobError(Reason.INVALID_REPOSITORY, message)
        if found.private and public:
            message = f"{self.id} is private. Leave out --public, or make it public on the hub"
            raise JobError(Reason.INVALID_REPOSITORY, message)
        if self._files and not overwrite:
            message = (
                f"{self.id} has files already, such as {min(self._files)}. Name a new repository, "
                "or give --overwrite to replace them all. Its history would keep them"
            )
            raise JobError(Reason.INVALID_REPOSITORY, message)

    def upload(self, folder: Path, title: str) -> str:
        """Make the folder's files the repository's only ones, and say where they are."""
        files = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
        by_hand = shlex.join(["hf", "upload", self.id, str(folder)])
        by_hand += " --delete '*'" if self._files else ""
        kept = f". The export is whole in {folder}, and `{by_hand}` uploads it"
        progress = contextlib.nullcontext() if sys.stderr.isatty() else disable_progress_bars()
        with _explained(f"the upload to {self.id} failed", kept), progress:
            commit = self._hub.create_commit(
                self.id,
                [
                    *(CommitOperationDelete(name) for name in sorted(self._files - files.keys())),
                    *(CommitOperationAdd(name, path) for name, path in sorted(files.items())),
                ],
                commit_message=title,
                parent_commit=self._head,  # or else we could mix with what was pushed meanwhile
            )
        return (
            f"Pushed it to {commit.repo_url}, which is {'private' if self._private else 'public'}"
        )

    def _find_or_create(self, public: bool) -> ModelInfo:
        with contextlib.suppress(errors.RepositoryNotFoundError):
            return self._hub.model_info(self.id)
        self._hub.create_repo(self.id, private=not public)
        return self._hub.model_info(self.id)


@contextlib.contextmanager
def _explained(failure: str, remark: str = "") -> Iterator[None]:
    """Turn whatever the hub's client raises into an error that names the remedy."""
    try:
        yield
    except Exception as problem:  # its transports have no common class
        status = getattr(getattr(problem, "response", None), "status_code", None)
        said = getattr(problem, "server_message", None) or problem.__cause__ or problem
        cause, reason = redact(" ".join(str(said).split()))[:300].rstrip("."), Reason.PUSH_FAILED
        if status == 401:
            cause, reason = f"the hub does not accept the token. {LOG_IN}", Reason.UNAUTHORIZED
        elif status == 403:
            cause, reason = f"{cause}. Check the owner's name. {LOG_IN} there", Reason.FORBIDDEN
        elif status == 412:
            cause = "somebody else has changed it meanwhile, so look at it first"
        raise JobError(reason, f"{failure}: {cause}{remark}") from None
