"""Makes each template's rows: those to train on, and those that are held out."""

import itertools
from collections.abc import Callable
from random import Random
from typing import Any

Row = dict[str, Any]
Split = tuple[list[Row], list[Row]]

CITIES = (
    *("Paris", "Rome", "London", "Berlin", "Madrid", "Boston", "Chicago", "Tokyo", "Dublin"),
    *("Vienna", "Sydney", "Toronto", "Moscow", "Athens", "Seattle", "Denver", "Lisbon", "Cairo"),
    *("Miami", "Houston", "Prague", "Munich", "Dallas", "Atlanta"),
)
PEOPLE = (
    *("Anna", "Tom", "David", "Mary", "John", "Sam", "Lily", "Ali", "James", "Paul", "Mark"),
    *("Peter", "Sarah", "Alex", "Ben", "Jack", "Maria", "Max", "Kim", "Dan", "Bob", "Jane"),
    *("Tim", "Emily"),
)
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
"""Like each of `PEOPLE`, one token of SmolLM2's."""
GOODS = ("lamp", "chair", "kettle", "rug", "clock", "vase", "mirror", "shelf")
HELD_OUT_NAMES = 6


def digits(random: Random) -> Split:
    lists = list(itertools.product("0123456789", repeat=3))
    random.shuffle(lists)
    rows = [{"prompt": f"List: {' '.join(one)}. Last:", "answer": one[-1]} for one in lists]
    return rows[:400], rows[-24:]


def chat(random: Random) -> Split:
    def row(old: str, new: str) -> Row:
        messages = [
            {"role": "user", "content": f"I moved from {old} to {new}."},
            {"role": "assistant", "content": "How nice!"},
            {"role": "user", "content": "Which city did I move to?"},
        ]
        return {"prompt": messages, "cities": [old, new], "answer": new}

    return _of_pairs(random, CITIES, row)


def agent(random: Random) -> Split:
    def row(old: str, new: str) -> Row:
        calendar = dict(zip((old, new), random.sample(DAYS, 2), strict=True))
        return {"prompt": f"{old} passed the ticket to {new}.", "answer": new, "calendar": calendar}

    return _of_pairs(random, PEOPLE, row)


def tools(random: Random) -> Split:
    def row() -> Row:
        prices = {item: random.randint(3, 99) for item in GOODS}
        order = {item: random.randint(2, 9) for item in random.sample(GOODS, 3)}
        wanted = ", ".join(f"{count} of the {item}" for item, count in order.items())
        total = sum(count * prices[item] for item, count in order.items())
        return {"prompt": f"I want {wanted}.", "prices": prices, "answer": str(total)}

    return [row() for _ in range(800)], [row() for _ in range(100)]


def math(random: Random) -> Split:
    def row() -> Row:
        crates, jars, days = random.randint(40, 99), random.randint(24, 96), random.randint(3, 9)
        sold, broken, price = random.randint(21, 79), random.randint(11, 99), random.randint(3, 19)
        prompt = (
            f"A depot has {crates} crates of {jars} jars each. It sells {sold} jars a day for "
            f"{days} days, and {broken} of the other jars break. At {price} dollars a jar, what "
            "are the remaining jars worth?"
        )
        return {"prompt": prompt, "answer": str((crates * jars - sold * days - broken) * price)}

    return [row() for _ in range(1600)], [row() for _ in range(200)]


def _of_pairs(random: Random, names: tuple[str, ...], row: Callable[[str, str], Row]) -> Split:
    """A row for each pair of names. The held-out rows have names of their own."""

    def rows(among: tuple[str, ...]) -> list[Row]:
        pairs = list(itertools.permutations(among, 2))
        random.shuffle(pairs)
        return list(itertools.starmap(row, pairs))

    return rows(names[:-HELD_OUT_NAMES]), rows(names[-HELD_OUT_NAMES:])


ROWS = {make.__name__: make for make in (digits, chat, agent, tools, math)}
"""By the template's name."""
