"""A seeded fuzzer that mutates valid files. A reader must return, or raise a JobError.

`RLJOB_FUZZ_SECONDS` makes each test run that long, from `RLJOB_FUZZ_SEED` or a random seed.
"""

import itertools
import os
import random
import shutil
import time
from collections import Counter

from rljob.core.errors import JobError

SECONDS = float(os.environ.get("RLJOB_FUZZ_SECONDS", 0))
QUICK_CASES = 300
LONGEST_MESSAGE = 10_000
BYTES = (b"\0", b"\xff", b"\xef\xbb\xbf", b"\xff\xfe", b"\x1f\x8b", b"\r", b"\n", b"\xff" * 8)
ODD = (
    *(None, True, 0, -1, 0.5, 2**63, 10**400, float("nan"), float("inf")),
    *("", " ", "é", "\0", "\ud800", "a" * 50_000, "1", "a.b", "../a"),
    *([], {}, [None], [[]], {"": None}, [{"role": "user"}], {"items": [{}]}),
)


def mutate_bytes(rng, data, tokens=()):
    """Flip, cut, repeat and insert, a few times over."""
    for _ in range(rng.choice((1, 1, 1, 2, 3, 8))):
        start = rng.randint(0, len(data))
        end = start + rng.choice((0, 1, 1, 2, 4, 16, 200))
        token, piece = rng.choice((*BYTES, *tokens)), data[start:end]
        new = rng.choice(
            (b"", token, token + piece, token * rng.choice((2, 150, 5000)), piece * 3)
            + (rng.randbytes(len(piece)),) * 3
        )
        data = data[:start] + new + (b"" if rng.random() < 0.03 else data[end:])
    return data


def mutate_value(rng, value):
    """A copy in which one part, at any depth, is replaced, wrapped, renamed or removed."""
    if isinstance(value, dict) and value and rng.random() < 0.9:
        key = rng.choice(list(value))
        rest = {other: item for other, item in value.items() if other != key}
        if rng.random() < 0.1:
            return rest | rng.choice(({}, {str(rng.choice(ODD)): value[key]}))
        return value | {key: mutate_value(rng, value[key])}
    if isinstance(value, list) and value and rng.random() < 0.9:
        at = rng.randrange(len(value))
        return [*value[:at], mutate_value(rng, value[at]), *value[at + 1 :]]
    return rng.choice((*ODD, [value], {"a": value}))


def fuzz(folder, read, soak):
    """Call `read(rng, folder)` with one seed after another. A failing case's files are kept."""
    seconds = SECONDS or (600 if soak else 0)
    first = int(os.environ.get("RLJOB_FUZZ_SEED", random.randrange(10**12) if seconds else 0))
    end, outcomes = time.monotonic() + seconds, Counter()
    for seed in itertools.count(first):
        if outcomes.total() >= QUICK_CASES and time.monotonic() >= end:
            break
        (case := folder / "case").mkdir()
        try:
            try:
                read(random.Random(seed), case)
                outcomes["read"] += 1
            except JobError as error:
                assert error.reason.blames_input and len(error.message) < LONGEST_MESSAGE
                outcomes["refused"] += 1
        except BaseException as error:
            error.add_note(f"RLJOB_FUZZ_SEED={seed} repeats this. Its files are in {case}")
            raise
        shutil.rmtree(case)
    print(f"from seed {first}: {dict(outcomes)}")
    return outcomes
