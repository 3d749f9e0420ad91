"""Packs sequences into micro-batches, in which a shared beginning appears once.

A pack is a forest in depth-first order, and each sequence is a path from a root. So token `k` is
visible to token `q` exactly when `k <= q < ends[k]`.
"""

from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from rljob.core.inputs import Candidates, Images
from rljob.core.types import Datum

Indices = NDArray[np.int64]
NO_RECORD = -1
"""In place of expert ids: the live router decides."""


@dataclass(frozen=True)
class Pack:
    """One micro-batch: what goes through the model in one forward pass."""

    sequences: int
    images: Images
    """With their places in the pack, in order."""
    supervised: bool

    # One entry for each token of the pack:
    tokens: Indices
    positions: Indices
    ends: Indices
    """One past the last token that continues this one."""
    readers: Indices
    """How many sequences it is part of."""
    routing: NDArray[np.int32] | None
    """[tokens, layers, top k]"""

    # One entry for each trained token, sequence by sequence:
    sources: Indices
    """The token of the pack that predicts it."""
    targets: Indices
    owners: Indices
    """Its sequence, counted from 0."""
    logprobs: NDArray[np.float32]
    weights: NDArray[np.float32]
    advantages: NDArray[np.float32]
    candidates: Candidates | None


@dataclass(frozen=True)
class Branch:
    """A sequence's place in a pack."""

    datum: Datum
    length: int
    """The tokens that the model must read: all before the last trained one."""
    shared: int
    """How many of those it has in common with the branch before it."""


def plan(data: list[Datum], budget: int, *, share: bool = True) -> list[list[Branch]]:
    """Fill packs of at most `budget` tokens. A longer sequence gets its own, as all do at 0."""
    packs: list[list[Branch]] = []
    used = 0
    # Sorting puts like beginnings side by side, and makes the order of arrival irrelevant.
    for datum in sorted(data, key=_order):
        length = int(np.flatnonzero(datum.trained)[-1])
        shared = _shared(packs[-1][-1], datum, length) if packs and share else 0
        if not packs or used + length - shared > budget:
            packs.append([])
            used = shared = 0
        packs[-1].append(Branch(datum, length, shared))
        used += length - shared
    return packs


def _order(datum: Datum) -> tuple[list[str], bytes, bytes]:
    pictures = [placed.image.digest for placed in datum.images]
    return pictures, datum.tokens.tobytes(), datum.advantages.tobytes()


def single_sequence(tokens: list[int], images: Images = ()) -> list[Branch]:
    """Plan a pack of just these tokens, with no advantage."""
    zeros, trained = np.zeros(len(tokens), np.float32), np.arange(len(tokens)) > 0
    return plan([Datum(np.array(tokens, np.int32), trained, zeros, zeros, None, images)], 0)[0]


def _shared(previous: Branch, datum: Datum, length: int) -> int:
    """How many leading tokens two sequences share. A picture is shared whole, or not at all."""
    shared = _same_tokens(previous, datum, length)
    for ours, theirs in zip_longest(datum.images, previous.datum.images):
        if ours != theirs or ours.end > shared:
            return min(shared, *(placed.start for placed in (ours, theirs) if placed))
    return shared


def _same_tokens(previous: Branch, datum: Datum, length: int) -> int:
    """How many leading tokens are equal, and take the same experts."""
    limit = min(previous.length, length)
    shared = _common_prefix(previous.datum.tokens[:limit], datum.tokens[:limit])
    ours, theirs = datum.routing, previous.datum.routing
    if ours is None or theirs is None:
        return shared if ours is theirs else 0
    if ours.shape[1:] != theirs.shape[1:]:
        return 0  # One is malformed, which replay will say.
    ours, theirs = ours[:shared], theirs[:shared]
    recorded = min(len(ours), len(theirs))
    equal = _common_prefix(ours[:recorded], theirs[:recorded])
    return shared if equal == len(ours) == len(theirs) else equal


def _common_prefix(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    differs = (first != second).any(axis=tuple(range(1, first.ndim)))
    return int(differs.argmax()) if differs.any() else len(first)


def data_of(packs: list[list[Branch]]) -> list[Datum]:
    return [branch.datum for branches in packs for branch in branches]


def size_of(branches: list[Branch]) -> int:
    return sum(branch.length - branch.shared for branch in branches)


def build(branches: list[Branch], width: int = 0) -> Pack:
    """Lay a pack out, padded to `width` with tokens that see only themselves."""
    width = max(width, size_of(branches))
    tokens, positions = np.zeros(width, np.int64), np.zeros(width, np.int64)
    ends, readers = np.arange(1, width + 1), np.zeros(width, np.int64)
    data = [branch.datum for branch in branches]
    record = next((d.routing for d in data if d.routing is not None), None)
    routing = None if record is None else np.full((width, *record.shape[1:]), NO_RECORD, np.int32)

    sources, images, path, start = [], [], np.arange(0), 0
    for branch in branches:
        datum, new = branch.datum, slice(branch.shared, branch.length)
        stop = start + branch.length - branch.shared
        tokens[start:stop] = datum.tokens[new]
        positions[start:stop] = np.arange(branch.shared, branch.length)
        if routing is not None and datum.routing is not None:
            experts = datum.routing[new]
            routing[start : start + len(experts)] = experts
        shift = start - branch.shared
        for placed in datum.images:
            if branch.shared <= placed.start < branch.length:
                images.append(replace(placed, start=placed.start + shift, end=placed.end + shift))
        path = np.concatenate([path[: branch.shared], np.arange(start, stop)])
        ends[path] = stop
        readers[path] += 1
        sources.append(path[np.flatnonzero(datum.trained) - 1])
        start = stop

    owners = np.repeat(np.arange(len(data)), [len(part) for part in sources])
    return Pack(
        sequences=len(data),
        images=tuple(images),
        supervised=data[0].supervised,
        tokens=tokens,
        positions=positions,
        ends=ends,
        readers=readers,
        routing=routing,
        sources=np.concatenate(sources),
        targets=np.concatenate([d.tokens[d.trained] for d in data], dtype=np.int64),
        owners=owners,
        logprobs=np.concatenate([d.logprobs[d.trained] for d in data], dtype=np.float32),
        weights=np.concatenate([d.weights[d.trained] for d in data], dtype=np.float32),
        advantages=np.concatenate([d.advantages[d.trained] for d in data], dtype=np.float32),
        candidates=Candidates.join([d.candidates for d in data]),
    )
