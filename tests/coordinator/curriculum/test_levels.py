"""Which rows the adaptive curriculum tries, given what they have shown."""

import json
import random

import pytest

from rljob.coordinator.prompts.curriculum import Curriculum, Observation
from rljob.coordinator.prompts.ledger import Ledger
from rljob.core.types import Draw
from rljob.store.checkpoints import LedgerState

MIXED = Observation(True, (0.0, 1.0))
RIGHT, WRONG = Observation(False, (1.0, 1.0)), Observation(False, (0.0, 0.0))
OUTAGE = Observation(False, (1.0, 1.0), reward_failed=True)


def tries(curriculum, row=0):
    """In how many of 16 epochs the row is tried."""
    return sum(not curriculum.rests(Draw(0, epoch, row)) for epoch in range(5, 21))


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([WRONG] * 6, [8, 4, 2, 1, 1, 1]),
        ([RIGHT, RIGHT], [1, 1]),
        ([MIXED, *[WRONG] * 5], [16, 16, 16, 16, 16, 8]),
        ([*[WRONG] * 4, MIXED], [8, 4, 2, 1, 16]),  # it has become learnable
        ([RIGHT, MIXED], [1, 16]),  # it is being forgotten
        ([OUTAGE, WRONG, OUTAGE], [16, 8, 8]),
        ([RIGHT, Observation(True, (0.0, 1.0), reward_failed=True)], [1, 16]),
        ([Observation(), Observation()], [8, 4]),  # its prompt cannot be used
    ],
)
def test_a_row_is_tried_by_what_it_lately_gave(history, expected):
    curriculum, found = Curriculum(2, seed=0), []
    assert tries(curriculum) == 16
    for trial in history:
        curriculum.observe({Draw(0, 0, 0): trial, Draw(1, 0, 1): MIXED})
        found.append(tries(curriculum))
    assert found == expected


def test_a_step_of_one_reward_shows_no_row_to_be_solved():
    curriculum = Curriculum(2, seed=0)
    curriculum.observe({Draw(0, 0, 0): WRONG, Draw(1, 0, 1): WRONG})
    assert tries(curriculum) == 8


def test_a_rows_last_draw_in_a_step_decides_whichever_arrives_first():
    curriculum = Curriculum(1, seed=0)
    curriculum.observe({Draw(1, 1, 0): MIXED, Draw(0, 0, 0): RIGHT})
    assert tries(curriculum) == 16


def test_resting_rows_are_spread_over_the_epochs():
    curriculum, rows = Curriculum(3200, seed=0), range(0, 3200, 2)
    curriculum.observe({Draw(row, 0, row): MIXED if row % 2 else RIGHT for row in range(3200)})
    counts = [sum(not curriculum.rests(Draw(0, epoch, row)) for row in rows) for epoch in range(16)]
    assert sum(counts) == 1600 and 60 < min(counts) <= max(counts) < 140


def test_a_million_rows_are_stored_whole_in_half_a_megabyte():
    levels = bytes(random.Random(0).choices([0, 4, 8], k=1_000_000))
    ledger = Ledger(len(levels), 0, LedgerState(curriculum=levels), adaptive=True)
    text = ledger.state().model_dump_json()
    assert len(text) < 500_000
    assert LedgerState.model_validate_json(text).curriculum == levels


def test_a_uniform_ledger_is_stored_as_it_was_released():
    ledger = Ledger(3, 0, LedgerState(curriculum=bytes(3)))
    ledger.draw()
    assert json.loads(ledger.state().model_dump_json()) == {"drawn": 1, "unsettled": [0]}
