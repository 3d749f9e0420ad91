"""Gives each picture in a rendered chat the tokens that stand for it."""

from collections.abc import Callable

import numpy as np

from rljob.core.errors import Reason, SkipRow
from rljob.core.inputs import ModelInput, PlacedImage, Tokens
from rljob.task.data.parts import Part


def place_images(text: str, parts: list[Part], encode: Callable[[str], Tokens]) -> ModelInput:
    """Expand the template's marks in the text, as the processor would, and encode both forms.

    If `encode` cuts the text short, it cannot fit the model, and the pictures are left out.
    """
    expansions = [part["expansion"] for part in parts]
    mark, placeholder = expansions[0].mark, expansions[0].placeholder
    first, *rest = text.split(mark)
    stray = f"the text has the model's own token for a picture ({mark}), and no picture for it"
    if len(rest) != len(parts):
        raise SkipRow(Reason.IMAGE_FAILED, stray)
    pieces = (one.text + after for one, after in zip(expansions, rest, strict=True))
    tokens = encode(first + "".join(pieces))
    places, bounds = np.flatnonzero(tokens == placeholder), np.cumsum([e.count for e in expansions])
    if len(places) > bounds[-1]:
        raise SkipRow(Reason.IMAGE_FAILED, stray)
    if len(places) < bounds[-1]:
        return ModelInput(tokens)
    images = tuple(
        PlacedImage(part["image"], int(own[0]), int(own[-1]) + 1)
        for part, own in zip(parts, np.split(places, bounds[:-1]), strict=True)
    )
    return ModelInput(tokens, images, encode(text))
