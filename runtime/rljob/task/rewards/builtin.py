"""The rewards that need no code. Each takes its `args`, and returns a function of one episode."""

import re
from collections.abc import Callable
from decimal import Decimal
from difflib import SequenceMatcher
from typing import Any

Builtin = Callable[[str, int, Any], float]
"""Scores a completion, given its text, its length in tokens, and one right answer."""

NEED_ANSWER = ("exact", "math", "similarity")
WORDS = re.compile(r"[^\W\d]{2} +[^\W\d]{2}|^[-\d,.]+ +[^\W\d]{3,}\.?$")
"""Two words in a row, or a number of things: `18 dollars`."""


def exact(ignoreCase: bool = False) -> Builtin:
    def plain(value: Any) -> str:
        text = str(value).strip()
        return text.casefold() if ignoreCase else text

    def score(text: str, tokens: int, answer: Any) -> float:
        spellings = [answer]
        if isinstance(answer, float) and answer.is_integer():
            spellings.append(int(answer))  # one fraction makes a whole column floats
        if isinstance(answer, bool):
            spellings.append(str(answer).lower())
        return float(plain(text) in map(plain, spellings))

    return score


def math() -> Builtin:
    from math_verify import parse, verify

    def read(text: str) -> Any:
        """Parse a completion. math-verify finds bare LaTeX only between dollar signs."""
        marked_or_prose = r"\$|\\[\[(]|\\boxed|\n|(?<![\\\w])[^\W\d]{2}"
        bare = len(text) < 200 and not re.search(marked_or_prose, text)
        return (parse(f"${text}$") if bare else None) or parse(text)

    def read_answer(answer: str) -> Any:
        """Parse an answer: as bare LaTeX, unless it marks its mathematics or is a sentence."""
        marked = re.search(r"(?<!\\)(\$|\\[\[(])|\\boxed", answer)
        sentence = "\\" not in answer and WORDS.search(answer)
        found = parse(answer) if marked or sentence else None
        if not (found := found or parse(f"${' '.join(answer.split())}$")):
            raise ValueError(f"math-verify cannot read the answer {answer!r:.80}")
        return found

    def score(text: str, tokens: int, answer: Any) -> float:
        if isinstance(answer, float):
            answer = f"{Decimal(str(answer)):f}"  # as LaTeX, 1e-05 would be e minus 5
        text, answer = text.strip(), str(answer).rpartition("####")[2].strip()
        return float(verify(read_answer(answer), read(text)) or text == answer)

    return score


def regex(pattern: str) -> Builtin:
    compiled = re.compile(pattern, re.DOTALL)
    return lambda text, tokens, answer: float(compiled.search(text) is not None)


def similarity() -> Builtin:
    def score(text: str, tokens: int, answer: Any) -> float:
        # By default difflib ignores the commonest characters of a text longer than 200.
        return SequenceMatcher(None, text.strip(), str(answer).strip(), autojunk=False).ratio()

    return score


def length(limit: int, target: int = 0) -> Builtin:
    if not 0 <= target < limit:
        raise ValueError(f"target ({target}) must be at least 0 and under limit ({limit})")
    return lambda text, tokens, answer: min(1.0, max(0.0, (limit - tokens) / (limit - target)))


BUILTINS: dict[str, Callable[..., Builtin]] = {
    make.__name__: make for make in (exact, math, regex, similarity, length)
}
