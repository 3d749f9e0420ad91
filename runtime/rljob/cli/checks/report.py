"""How the checks tell what they find."""

from rljob.core.text import plain


def say(text: str) -> None:
    print(plain(text))


def skip(what: str, why: str) -> None:
    say(f"skipped: {what}, as {why}")
