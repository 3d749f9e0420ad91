"""`rljob fetch`: copies a run's files to this computer, where every command can read them."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from rljob.cli.sources import RunSource
from rljob.core.errors import JobError, Reason
from rljob.core.redact import public_name
from rljob.core.retry import retrying
from rljob.core.text import plain, size
from rljob.store import mirror
from rljob.store.layout import MARKS, STATUS
from rljob.store.mirror import FetchedFolder

MOST_LISTED = 5


def fetch(source: RunSource, output: Path, parts: Collection[str], *, everything: bool) -> None:
    copied: dict[str, int] = {}

    @retrying(tries=3)  # a trainer may end as we read. What is copied stays
    def update() -> dict[str, int]:
        """Bring the copy up to date, and return the sizes of the files that are left out."""
        status = source.status()  # first, so that a copy that says Succeeded is complete
        with source.reading() as folder:
            files = folder.files("")
            if not MARKS & files.keys():
                raise JobError(Reason.NO_RESULTS, f"{source.name} has written nothing yet")
            origin = mirror.origin_of(public_name(source.location), files)
            files = {name: file for name, file in files.items() if not mirror.is_private(name)}
            safe = mirror.safe_names(files)
            wanted = {
                name: files[name].stamp
                for name in safe
                if everything or mirror.part_of(name) in (None, *parts)
            }
            with FetchedFolder.open(output, origin) as copy:
                for name, count in copy.update(
                    folder, wanted, status.model_dump_json(indent=1, exclude_none=True)
                ):
                    copied[name] = count
                there = copy.names
        if unsafe := sorted(files.keys() - safe):
            names = ", ".join(f"{name!r:.80}" for name in unsafe[:MOST_LISTED])
            print(plain(f"Left out {len(unsafe)} with names that are not safe here: {names}"))
        return {name: files[name].size for name in safe if name not in wanted.keys() | there}

    left_out = update()
    copied.pop(STATUS, None)
    if copied:
        count = f"{len(copied):,} file{'s' * (len(copied) > 1)} ({size(sum(copied.values()))})"
        print(plain(f"Copied {count} of {source.name} to {output}"))
    else:
        print(plain(f"{output} is up to date"))
    sizes: Counter[str] = Counter()
    for name, length in left_out.items():
        sizes[mirror.part_of(name) or mirror.OTHER] += length
    for part, total in sorted(sizes.items()):
        flag = "--all" if part == mirror.OTHER else f"--with {part}"
        print(f"Left out: {part} ({size(total)}). Add {flag}")
