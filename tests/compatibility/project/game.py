"""A user's task. The recorded runs hold a copy of this folder, so an edit needs a new recording."""

import os
import time
from pathlib import Path

from rljob.task.environment import Environment, Prompt, Step


class Game(Environment):
    """Asks twice. A row waits while the folder `HELD_ROWS` has a file named for it."""

    def __init__(self, bonus):
        self.bonus, self.turns = bonus, 0

    def start(self, prompt: Prompt, row):
        while Path(os.environ["HELD_ROWS"], str(row["number"])).exists():
            time.sleep(0.05)
        self.answer = row["answer"]
        return f"Play. {prompt}"

    async def step(self, text):
        self.turns += 1
        right = float(text == self.answer)
        return Step(" Again:", right / 2, self.turns == 2, metrics={f"turn{self.turns}": right})

    def finish(self):
        return {"score": self.bonus, "turns": self.turns}


def high(completion_ids, **_):
    return [sum(token >= 128 for token in ids) / len(ids) for ids in completion_ids]
