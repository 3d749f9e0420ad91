"""Gives an export the tokenizer and the chat template that it was trained with."""

import importlib.util
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rljob.api.training import Model
from rljob.cli.checks.report import say
from rljob.cli.results.base_model import BaseModelSource
from rljob.core.errors import ClassifiedError, JobError, Reason
from rljob.core.redact import MASK

SETTINGS, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
VOCABULARIES = ["tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.tiktoken"]
TOKENIZER_FILES = [
    *(*VOCABULARIES, "tokenizer*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*", "*processor_config.json"),
    *("tokenization*.py", "*processing*.py"),
]
"""Fewer than a whole model takes over: the base's licence and records are not an adapter's."""


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in VOCABULARIES)


def add_tokenizer(adapter: Path, base: BaseModelSource, *, required: bool) -> None:
    """Copy the base's tokenizer and processor. Unless they are `required`, a failure only warns."""
    try:
        folder = _folder(*base.locate())
    except ClassifiedError as error:
        cause = error.message.removeprefix("model.name: ")
        if required:
            raise JobError(Reason.INVALID_MODEL, f"--base gives no tokenizer: {cause}") from None
        remedy = "" if "--base" in cause else ". Or name a copy of the model with --base"
        say(f"warning: the adapter comes without a tokenizer: {' '.join(cause.split())}{remedy}")
        return
    for path in {path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)}:
        if path.is_file():
            (target := adapter / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def own_template(template_args: Mapping[str, Any]) -> str | None:
    """The job's own chat template. The same argument may instead name one of the model's."""
    source = template_args.get("chat_template")
    return source if isinstance(source, str) and "{" in source else None


def add_own_template(folder: Path, template_args: Mapping[str, Any]) -> None:
    """Put the job's own chat template in place of the base's, if it has one."""
    if not (source := own_template(template_args)):
        return
    if "://" in source and MASK in source:
        say(
            f"warning: the run's spec hides a URL in the job's chat template. Mend it in {TEMPLATE}"
        )
    (folder / TEMPLATE).write_text(source, encoding="utf-8")
    (folder / "chat_template.json").unlink(missing_ok=True)  # a processor would prefer it


def _folder(name: str, commit: str | None) -> Path:
    folder = Path(name) if name.startswith("/") else _download(name, commit)
    if not has_tokenizer(folder):
        raise JobError(Reason.INVALID_MODEL, f"none of {name} is found")
    return folder


def _download(name: str, commit: str | None) -> Path:
    if not importlib.util.find_spec("huggingface_hub"):
        message = f"fetching that of {name} needs huggingface_hub. Install rljob's `hub` extra"
        raise JobError(Reason.NOT_INSTALLED, message)
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    from rljob.models import hub

    base = Model.model_construct(name=name)
    try:
        with hub.explained(base, commit, SETTINGS), disable_progress_bars():
            return Path(snapshot_download(name, revision=commit, allow_patterns=TOKENIZER_FILES))
    except ClassifiedError:
        cached = try_to_load_from_cache(name, SETTINGS, revision=commit)
        if isinstance(cached, str) and has_tokenizer(Path(cached).parent):
            return Path(cached).parent
        raise
