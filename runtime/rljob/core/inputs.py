"""What a model reads: tokens, and the pictures that some of them stand for."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import PIL.Image

Tokens = NDArray[np.int32]
OWN_FILE = "rljob_file"
"""The attribute in which a PIL image keeps the bytes that it was opened from."""


@dataclass(frozen=True)
class Image:
    """A picture as an upright RGB file, PNG or JPEG, so that every reader gets the same pixels."""

    digest: str
    """The file's SHA-256."""
    data: bytes = field(compare=False, repr=False)
    thumbnail: bytes = field(default=b"", compare=False, repr=False)

    def open(self) -> "PIL.Image.Image":
        import PIL.Image

        opened = PIL.Image.open(io.BytesIO(self.data))
        setattr(opened, OWN_FILE, self.data)
        return opened


def data_url(file: bytes) -> str:
    kind = "png" if file.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(file).decode()}"


@dataclass(frozen=True)
class PlacedImage:
    """A picture within a sequence. The placeholders in `tokens[start:end]` stand for it."""

    image: Image
    start: int
    end: int


Images = tuple[PlacedImage, ...]


@dataclass(frozen=True, eq=False)
class ModelInput:
    """A prompt. Two are equal only if their pictures are, since their placeholders always are."""

    tokens: Tokens
    images: Images = ()
    unexpanded: Tokens | None = None
    """With one token for each picture, as vLLM takes it. None if there is no picture."""

    def __len__(self) -> int:
        return len(self.tokens)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelInput) and len(self) == len(other) and self.extends(other)

    def __add__(self, other: "ModelInput") -> "ModelInput":
        return ModelInput.join([self, other])

    @staticmethod
    def join(parts: Sequence["ModelInput"]) -> "ModelInput":
        tokens = np.concatenate([part.tokens for part in parts])
        if not any(part.images for part in parts):
            return ModelInput(tokens)
        images = tuple(
            replace(one, start=one.start + shift, end=one.end + shift)
            for part, shift in zip(parts, accumulate(map(len, parts), initial=0), strict=False)
            for one in part.images
        )
        return ModelInput(tokens, images, np.concatenate([part.for_vllm for part in parts]))

    @property
    def for_vllm(self) -> Tokens:
        return self.tokens if self.unexpanded is None else self.unexpanded

    def extends(self, other: "ModelInput") -> bool:
        """Whether it begins with all of `other`."""
        ours = tuple(one for one in self.images if one.start < len(other))
        return ours == other.images and np.array_equal(self.tokens[: len(other)], other.tokens)


@dataclass(frozen=True)
class Candidates:
    """For each of some sampled tokens, the ids that top-p and top-k let the sampler choose from."""

    ids: Tokens
    """One token's after another."""
    counts: NDArray[np.int32]

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]]) -> "Candidates":
        ids = np.fromiter(chain.from_iterable(lists), np.int32)
        return cls(ids, np.fromiter(map(len, lists), np.int32))

    @classmethod
    def join(cls, parts: Sequence["Candidates | None"]) -> "Candidates | None":
        """The parts in a row, or None if there are none. A job's turns all have them, or none."""
        if not (given := [part for part in parts if part]):
            return None
        ids, counts = [part.ids for part in given], [part.counts for part in given]
        return cls(np.concatenate(ids), np.concatenate(counts))
