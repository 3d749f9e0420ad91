"""`rljob samples`: shows what the model wrote."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import msgspec
from rich.console import Console, RenderableType

from rljob.cli.look.query import KEEP_ALL, SampleFinder, SampleQuery
from rljob.cli.sources import RunSource, load_run
from rljob.core.errors import JobError, Reason
from rljob.core.retry import retrying
from rljob.core.text import plain
from rljob.store.layout import SAMPLES, SPEC
from rljob.store.reader import FolderReader
from rljob.store.samples import KeptSamples, SampleFile, SavedSample
from rljob.view import transcript
from rljob.view.ranking import Ranking

MANY_FILES = 500
Found = Iterable[tuple[SampleFile, list[SavedSample]]]


@dataclass(frozen=True)
class SampleListing:
    """How the samples are shown."""

    count: int = 3
    by: str | None = None
    """The figure that ranks them, if not the reward."""
    every: bool = False
    as_json: bool = False


class ReconnectingFolder(FolderReader):
    """A run's folder that stays readable if the pod that serves it ends between two files."""

    def __init__(self, source: RunSource) -> None:
        self._source = source

    @retrying(tries=2)
    def stamps(self, folder: str) -> dict[str, str]:
        with self._source.reading() as reader:
            return reader.stamps(folder)

    @retrying(tries=2)
    def read(self, name: str, start: int = 0) -> bytes | None:
        with self._source.reading() as reader:
            return reader.read(name, start)


def samples(source: RunSource, query: SampleQuery, listing: SampleListing) -> None:
    console = Console(highlight=False)
    remarks = Console(stderr=listing.as_json, highlight=False, markup=False, emoji=False)
    recent = query == SampleQuery() and listing == SampleListing(listing.count)
    run = load_run(source, SPEC, *([SAMPLES] if recent else []))
    kept = KeptSamples(ReconnectingFolder(source))
    if run.total_steps == 0 and not query.evaluation and kept.of_evaluation():
        remarks.print("This run trains on no samples, as training.steps is 0. It evaluated these.")
        query = replace(query, evaluation=True)
    elif recent:
        console.print(transcript.samples(run, listing.count))
        return
    finder = SampleFinder(run, kept, query)
    if len(finder.files) > MANY_FILES and not query.takes_last_step:
        print(f"Reading {len(finder.files):,} files. --step A-B reads fewer", file=sys.stderr)
    search = SampleSearch(finder, query)
    if listing.as_json:
        _print_json(search)
    else:
        for part in _parts(search, query, listing):
            console.print(part)
    damaged = [f"{path} has damaged lines, which are left out." for path in sorted(kept.damaged)]
    for remark in (*search.remarks(), *damaged):
        remarks.print(plain(remark), soft_wrap=True)


class SampleSearch:
    """The found samples whose texts match, and a count of them."""

    def __init__(self, found: Found, query: SampleQuery) -> None:
        self._found, self._query = found, query
        self._counts: dict[SampleFile, tuple[int, int]] = {}
        """For each file, the samples that matched and those that were searched."""

    def __iter__(self) -> Iterator[tuple[SampleFile, list[SavedSample]]]:
        for file, samples in self._found:
            matching = list(filter(self._query.matches, samples))
            self._counts[file] = len(matching), len(samples)
            if matching:
                yield file, matching

    def remarks(self) -> Iterator[str]:
        """What was found, and what was never kept."""
        if self._query.searches:
            matched, searched = map(sum, zip(*self._counts.values(), strict=True))
            steps = {file.step for file, (count, _) in self._counts.items() if count}
            where = f", at {transcript.spans('step', steps)}" if steps else ""
            yield f"{matched:,} of {searched:,} samples match{where}."
        if not all(file.has_whole_groups for file in self._counts):
            yield f"Only a step's best and worst samples were kept, shortened. {KEEP_ALL}."
        elif not all(file.complete for file in self._counts):
            yield f"Only a few groups of a step were kept, the extremes among them. {KEEP_ALL}."


def _parts(found: Found, query: SampleQuery, listing: SampleListing) -> Iterator[RenderableType]:
    """Whole groups for a row or for `--all`, and else each dataset's best and worst."""
    if listing.every or query.row is not None:
        one_step = query.takes_last_step or len(query.steps or ()) == 1
        yield from _groups(found, listing.by, None if listing.every or one_step else listing.count)
        return
    rankings: dict[str | None, Ranking] = defaultdict(lambda: Ranking(listing.by, listing.count))
    for file, samples in found:
        for sample in samples:
            rankings[file.evaluation or sample.dataset].add(sample)
    _check_figure(listing.by, {name for one in rankings.values() for name in one.figures})
    for name, ranking in sorted(rankings.items(), key=lambda item: item[0] or ""):
        yield transcript.ranked(name, ranking)


def _groups(found: Found, by: str | None, count: int | None) -> Iterator[RenderableType]:
    figures: set[str] = set()
    last = None
    for file, samples in found:
        groups = defaultdict(list)
        for sample in samples:
            groups[sample.dataset, sample.epoch, sample.row].append(sample)
        for group in groups.values():
            ranking = Ranking(by, count or len(group))
            for sample in group:
                ranking.add(sample)
            yield transcript.group(file.evaluation or group[0].dataset, ranking, after=last)
            last = group[0]
            figures.update(ranking.figures)
    _check_figure(by, figures)


def _check_figure(by: str | None, figures: set[str]) -> None:
    if by and figures and by not in figures:
        message = f"these samples have no {by}. --by takes {', '.join(sorted(figures))}"
        raise JobError(Reason.INVALID_QUERY, message)


def _print_json(found: Found) -> None:
    """Print an array, a sample a line. It is ASCII, so no text in it can steer a terminal."""
    before = "["
    for file, samples in found:
        for sample in samples:
            record = {"evaluation": file.evaluation} | msgspec.to_builtins(sample)
            print(before, json.dumps(record), sep="\n", end="")
            before = ","
    print("[]" if before == "[" else "\n]")
