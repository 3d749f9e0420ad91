"""What makes a reply good. The model learns to do more of whatever scores higher."""

from collections.abc import Callable

Messages = list[dict[str, str]]


def correct(
    completions: list[Messages],
    answer: list[str],
    cities: list[list[str]],
    log_extra: Callable[[str, list[str]], None],
    **columns: object,
) -> list[float]:
    """1 for each reply that names the right city and no other, so that listing all does not pay.

    Each argument but `log_extra` is a list with an entry for each sample. `answer` and `cities`
    are columns of the dataset.
    """
    named = [
        " and ".join(city for city in mentioned if city in reply[-1]["content"])
        for reply, mentioned in zip(completions, cities, strict=True)
    ]
    log_extra("named", named)  # `kubectl rljob samples` and trackers show it beside each sample
    return [float(city == wanted) for city, wanted in zip(named, answer, strict=True)]
