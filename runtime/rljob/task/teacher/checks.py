"""Refuses a teacher whose tokens or context are not the policy's."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

from rljob.api.flags import Flags
from rljob.api.spec import Spec
from rljob.api.teacher import Teacher
from rljob.core.errors import JobError
from rljob.models import hub
from rljob.task.code.sites import Site
from rljob.task.data.parts import image_parts
from rljob.task.splits import Split
from rljob.task.teacher.server import ServedModel, TeacherServer, invalid
from rljob.task.text.client import TokenizerPool
from rljob.task.text.tokenizer import Tokenizer, lean_tokenizer

PROBED = 64
"""A server is asked for so many tokens from each end of the vocabulary, and from all over it."""
NO_PICTURES = "it cannot be shown pictures, and a prompt has one"
REMOTE_CODE = Flags("--trust-remote-code")


def check_rows(splits: Iterable[Split]) -> None:
    """Refuse prompts with pictures, as far as some rows from all over each set show any."""
    for row in (row for split in splits for row in split.trial_rows()):
        if image_parts(row.prompt):
            raise invalid(f"{NO_PICTURES} ({row.where})")


async def check_files(spec: Spec, teacher: Teacher, text: TokenizerPool, site: Site) -> str | None:
    """Check a teacher that the job will run, before it does.

    Returns what tells its versions apart, or None if its files are not in this pod.
    """
    assert teacher.model
    if teacher.model.startswith("/") and not Path(teacher.model).exists():
        return None  # only its own pods may have it, and they are checked once they serve
    own = {"name": teacher.model, "revision": teacher.revision}
    trusted = {"trust_remote_code": REMOTE_CODE.found_in(teacher.args)}
    model = spec.model.model_copy(update=own | trusted)
    try:
        commit = await asyncio.to_thread(hub.resolve, model)
        version = commit or await asyncio.to_thread(hub.weights_digest, model)
        tokenizer = await site.start(lean_tokenizer, model, commit)
    except JobError as error:
        raise invalid(error.message.replace("model.name: ", "")) from None
    try:
        theirs = await tokenizer.call(Tokenizer.vocabulary)
    finally:
        await tokenizer.close()
    for token, ours in sorted((await text.call(Tokenizer.vocabulary)).items()):
        if theirs.get(token) != ours:
            raise _other_vocabulary(teacher.model, token, ours, theirs.get(token))
    return version


async def check_server(
    spec: Spec, server: TeacherServer, text: TokenizerPool, seconds: float
) -> ServedModel:
    """Find the teacher among the server's models, and check a sample of its vocabulary."""
    assert spec.teacher
    models, wanted = await server.models(seconds), spec.teacher.base_url and spec.teacher.model
    found = [model for model in models if not wanted or model.id == wanted]
    if len(found) != 1:
        names = ", ".join(model.id for model in models)
        raise invalid(f"{server.name} serves {names:.300}. Name one of these in teacher.model")
    (model,) = found
    _check_length(spec, model.id, model.max_model_len)
    ids = sorted(await text.call(Tokenizer.vocabulary))
    # Tokenizers of one family differ most often in their special tokens, which lie at an end.
    ids = sorted({*ids[:PROBED], *ids[:: len(ids) // PROBED or 1], *ids[-PROBED:]})
    room = spec.model.max_length - 2
    for start in range(0, len(ids), room):
        part = ids[start : start + room]
        scores = await server.score(model.id, [part[0], *part], seconds)
        for token, scored in zip(part, scores, strict=True):
            ours, theirs = await text.call(Tokenizer.show, [token]), scored.decoded_token
            # vLLM adds to a part of a character what its neighbours make of it.
            if "\ufffd" not in ours and (theirs is None or theirs.strip() != ours.strip()):
                raise _other_vocabulary(model.id, token, ours, theirs)
    return model


def _check_length(spec: Spec, name: str, length: int | None) -> None:
    if length and length < spec.model.max_length:
        raise invalid(
            f"{name} reads at most {length} tokens, but model.maxLength is "
            f"{spec.model.max_length}. Lower that"
        )


def _other_vocabulary(name: str, token: int, ours: str, theirs: str | None) -> JobError:
    there = "unknown" if theirs is None else repr(theirs)
    return invalid(
        f"{name} has another vocabulary than the policy: token {token} is {ours!r} to the policy, "
        f"and {there} to the teacher. Use a teacher with the same tokenizer"
    )
