"""A vision model's processor, which turns a picture into tensors and placeholder tokens."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from rljob.api.training import Model
from rljob.core.errors import Reason, classify
from rljob.core.inputs import Image
from rljob.models import hub
from rljob.models.support import invalid


@dataclass(frozen=True)
class Expansion:
    """What takes the place of a chat template's mark for one picture."""

    mark: str
    mark_id: int
    text: str
    placeholder: int
    """The token whose embedding the picture replaces."""
    count: int
    """How often that is in the text."""


class Processor:
    """The processor with `model.processorArgs`. It needs torch."""

    def __init__(self, model: Model, commit: str | None) -> None:
        from transformers import AutoConfig, AutoProcessor

        hub.fetch_processor(model, commit)
        self._model = model
        try:
            # vLLM too gives the arguments both when it loads the processor and when it calls it.
            self._own: Any = AutoProcessor.from_pretrained(
                model.name, revision=commit, **self._args
            )
            known = self._own.image_processor.valid_kwargs.__annotations__
        except Exception as error:
            problem = f"model.name: cannot load the image processor of {model.name}: {error}"
            raise classify(error, Reason.INVALID_MODEL, problem) from None
        if unknown := sorted(self._args.keys() - known):
            takes = f"the image processor of {model.name} takes {', '.join(sorted(known))}"
            raise invalid(f"model.processorArgs.{unknown[0]} is not known: {takes}")
        self.tokenizer = self._own.tokenizer
        self.mark = str(self._own.image_token)
        self.mark_id = int(self.tokenizer.convert_tokens_to_ids(self.mark))
        config: Any = AutoConfig.from_pretrained(model.name, revision=commit)
        self.placeholder = int(config.image_token_id)
        if model.processor_args:
            self._try_args()

    def _try_args(self) -> None:
        import PIL.Image

        try:
            self._process(PIL.Image.new("RGB", (64, 64)))
        except Exception as error:  # each processor checks its arguments in its own way
            cause = " ".join(str(error).split())
            raise invalid(
                f"model.processorArgs: the processor refuses them: {cause:.400}"
            ) from None

    @property
    def _args(self) -> dict[str, Any]:
        """A copy, since Qwen's processor writes its own defaults into the `size` that it gets."""
        return deepcopy(self._model.processor_args)

    def process(self, image: Image) -> Any:
        """The vision tower's inputs for one picture, and its `input_ids`."""
        return self._process(image.open())

    def _process(self, picture: Any) -> Any:
        return self._own(
            text=self.mark,
            images=[picture],
            add_special_tokens=False,
            return_tensors="pt",
            **self._args,
        )

    def tokens(self, image: Image) -> list[int]:
        return list(self.process(image)["input_ids"][0].tolist())

    def expand(self, image: Image) -> Expansion:
        tokens = self.tokens(image)
        text = self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        count = tokens.count(self.placeholder)
        return Expansion(self.mark, self.mark_id, text, self.placeholder, count)
