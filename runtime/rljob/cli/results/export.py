"""`rljob export`: writes an adapter or a model with all that it needs, or nothing at all."""

import contextlib
import importlib.util
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rljob.cli.checks.report import say
from rljob.cli.results.base_model import BaseModelSource
from rljob.cli.results.card import CARD, ModelCard, TrainingRecord
from rljob.cli.results.tokenizer import add_own_template, add_tokenizer
from rljob.cli.results.weights import fetch_weights, kind_of
from rljob.cli.sources import RunSource
from rljob.core.errors import JobError, Reason, fail_as
from rljob.core.text import size
from rljob.store.layout import ADAPTER, MODEL

if TYPE_CHECKING:
    from rljob.cli.results.push import HubRepository


@dataclass(frozen=True)
class MergeOptions:
    dtype: str | None
    trust_remote_code: bool


@dataclass(frozen=True)
class PushOptions:
    repository: str
    public: bool
    overwrite: bool


def export(
    source: RunSource,
    output: Path | None,
    checkpoint: str | None,
    merging: MergeOptions | None,
    base: str | None = None,
    pushing: PushOptions | None = None,
) -> None:
    """`base` is the base model, if it is not where the run found it."""
    if checkpoint and not re.fullmatch(r"newest|best|[0-9]+", checkpoint):
        raise JobError(Reason.INVALID_CHECKPOINT, "--checkpoint takes newest, best or a step")
    kind = kind_of(source, checkpoint)
    if kind == MODEL and (base or (merging and merging.dtype)):
        message = f"{source.name} trained full weights, which take no --base or --dtype"
        raise JobError(Reason.INVALID_RUN, f"{message}. Export it without them")
    if kind == MODEL and merging:
        print(f"{source.name} trained full weights, so there is nothing to merge")
        merging = None
    for library in ("torch", "transformers", "peft") if merging else ():
        if not importlib.util.find_spec(library):
            raise ModuleNotFoundError(f"--merge needs {library}")
    output = output or Path(f"{source.name}-{'merged' if merging else kind}")
    with _draft_folder(output) as draft:
        repository = pushing and _open_repository(pushing)
        fetched = draft.with_name(ADAPTER) if merging else draft
        weights = fetch_weights(source, checkpoint, fetched)
        record = TrainingRecord.read(source, weights)
        source.close()  # what follows may take long, and needs no pod
        model = record.run.spec.get("model", {})
        base_model = BaseModelSource.of(fetched, base) if kind == ADAPTER else record.base_model
        if merging:
            from rljob.cli.results.merge import merge

            dtype = merging.dtype or model.get("dtype", "auto")
            merge(fetched, draft, base_model, dtype, trust_remote_code=merging.trust_remote_code)
        elif kind == ADAPTER:
            add_tokenizer(draft, base_model, required=bool(base))
        add_own_template(draft, model.get("chatTemplateArgs", {}))
        card = ModelCard(record, base_model, draft, repository.id if repository else None)
        (draft / CARD).write_text(card.text(), encoding="utf-8")
        total = size(sum(path.stat().st_size for path in draft.rglob("*")))
    result = f"{'merged model' if merging else kind} of {weights.origin}"
    say(f"Wrote the {result} to {output} ({total})")
    if repository:
        say(repository.upload(output, f"Add the {result} of {source.name}"))


def _open_repository(pushing: PushOptions) -> "HubRepository":
    if not importlib.util.find_spec("huggingface_hub"):
        message = "--push needs huggingface_hub. Install rljob with its `hub` extra"
        raise JobError(Reason.NOT_INSTALLED, message)
    from rljob.cli.results.push import HubRepository

    return HubRepository(pushing.repository, public=pushing.public, overwrite=pushing.overwrite)


@contextlib.contextmanager
def _draft_folder(output: Path) -> Iterator[Path]:
    """Yield a folder that takes the name `output` once it is complete."""
    output = output.resolve()
    with fail_as(Reason.INVALID_OUTPUT, f"cannot write {output}", OSError):
        if output.exists() and (output == Path.cwd() or output.is_file() or any(output.iterdir())):
            message = f"{output} exists. Remove it, or choose another --output"
            raise JobError(Reason.INVALID_OUTPUT, message)
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".rljob-", dir=output.parent)
    with scratch:
        yield (draft := Path(scratch.name, "result"))
        draft.rename(output)
