"""Finds the records behind `dataset.source`: a file, a folder, a URL or a hub id."""

import re
import tempfile
from pathlib import Path
from typing import Any

from rljob.api.task import Dataset
from rljob.core.errors import ClassifiedError, Reason, classify
from rljob.core.inputs import OWN_FILE
from rljob.core.redact import public_name
from rljob.task.data import formats
from rljob.task.data.files import SUFFIXES, DataFile, Record, Records, invalid, suffix
from rljob.task.data.parts import is_pil
from rljob.task.download import download, list_files

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|validation|val|dev|eval)(?![a-z])")


def records(dataset: Dataset, code: Path, scratch: Path, notes: list[str]) -> Records:
    source = dataset.source
    assert source
    if "://" in source:
        files = _download(source, dataset, scratch, notes)
    elif (path := code / Path(source).expanduser()).is_file():
        files = [DataFile(path, source)]
    elif path.is_dir() and not _saved_by_datasets(path):
        names = [str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()]
        names = _choose(source, dataset, names, notes)
        files = [DataFile(path / name, f"{source}/{name}") for name in names]
    elif path.is_dir() or (HUB_ID.fullmatch(source) and suffix(source) not in SUFFIXES):
        yield from _through_datasets(source, dataset, path, scratch)
        return
    else:
        beside = ", ".join(sorted(file.name for file in code.iterdir())[:20]) or "no files"
        raise invalid(source, f"no such file or folder. The job's code has {beside}")
    for file in files:
        try:
            folder = file.name.rpartition("/")[0]
            yield from (found._replace(folder=folder) for found in formats.read(file, dataset))
        except ClassifiedError:
            raise
        except Exception as error:  # damage makes Arrow and the decompressors raise many kinds
            problem = f"{file.name}: cannot be read: {error!s:.300}"
            raise classify(error, Reason.INVALID_DATASET, problem) from None
        notes += file.notes[:5]


def _download(source: str, dataset: Dataset, scratch: Path, notes: list[str]) -> list[DataFile]:
    urls = [source]
    if suffix(public_name(source)) not in SUFFIXES:
        names = _choose(source, dataset, list_files(source, Reason.INVALID_DATASET), notes)
        urls = [f"{source.rstrip('/')}/{name}" for name in names]
    folder = Path(tempfile.mkdtemp(dir=scratch))
    return [
        DataFile(download(url, folder / str(number), Reason.INVALID_DATASET), public_name(url))
        for number, url in enumerate(urls)
    ]


def _choose(source: str, dataset: Dataset, names: list[str], notes: list[str]) -> list[str]:
    """Choose the split's files. Warn unless they are numbered shards: one may not be data."""
    chosen = _split(source, dataset, names)
    kinds = {re.sub(r"\d+", "", name): name for name in reversed(chosen)}
    if len(kinds) > 1:
        listed = ", ".join(sorted(kinds.values())[:10])
        notes.append(f"{public_name(source)}: all of these unlike files are read: {listed}")
    return chosen


def _split(source: str, dataset: Dataset, names: list[str]) -> list[str]:
    """A folder's files that are named for the split, or all if none is named for any split."""
    names = sorted(n for n in names if suffix(n) in SUFFIXES and "/." not in f"/{n}")
    where = public_name(source)
    if not names:
        raise invalid(where, f"found no file whose name ends in {', '.join(SUFFIXES)}")
    word = re.compile(rf"(?<![a-z]){re.escape(dataset.split.lower())}(?![a-z])")

    def belongs(name: str) -> bool:
        """Whether it is in the split. The last split in `train_test_split/test.csv` counts."""
        parts = name.lower().split("/")
        if SPLIT_NAME.fullmatch(dataset.split.lower()):
            parts = [part for part in parts if SPLIT_NAME.search(part)][-1:]
        return bool(word.search("/".join(parts)))

    if chosen := list(filter(belongs, names)):
        return chosen
    if dataset.split == "train" and not any(SPLIT_NAME.search(name.lower()) for name in names):
        return names
    raise invalid(where, f"no file is named for the split {dataset.split}: {', '.join(names[:10])}")


def _saved_by_datasets(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()


def _through_datasets(source: str, dataset: Dataset, path: Path, scratch: Path) -> Records:
    import datasets

    from rljob.task.data.arrow import decoder

    datasets.disable_progress_bars()
    try:
        if path.is_dir():
            table = datasets.load_from_disk(str(path))
            if isinstance(table, datasets.DatasetDict):
                table = table[dataset.split]
        else:
            table = datasets.load_dataset(
                source,
                dataset.config,
                split=dataset.split,
                revision=dataset.revision,
                cache_dir=_cache(Path(datasets.config.HF_DATASETS_CACHE), scratch),
            )
        decode = decoder(table.data.schema)
        pictures = [name for name, kind in table.features.items() if _is_image_feature(kind)]
        undecoded = table.select_columns(pictures).with_format("arrow")
        for index, record in enumerate(table):
            for name in pictures:
                _keep_files(record[name], undecoded[index][name][0].as_py())
            yield Record(f"{source}, row {index}", record, decode, source)
    except Exception as error:
        problem = f"{source}: cannot load it: {type(error).__name__}: {error}"
        raise classify(error, Reason.INVALID_DATASET, problem) from None


def _is_image_feature(feature: object) -> bool:
    """Whether a feature of `datasets` is a picture, or a list of them."""
    return getattr(getattr(feature, "feature", feature), "_type", None) == "Image"


def _keep_files(decoded: Any, stored: Any) -> None:
    """Let the PIL images that `datasets` has decoded keep their files, to save encoding them."""
    if isinstance(decoded, list):
        for pair in zip(decoded, stored, strict=True):
            _keep_files(*pair)
    elif is_pil(decoded):
        setattr(decoded, OWN_FILE, stored["bytes"])


def _cache(usual: Path, scratch: Path) -> str:
    """The usual cache, unless it is on a read-only file system."""
    try:
        usual.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=usual).close()
    except OSError:
        return str(scratch / "datasets")
    return str(usual)
