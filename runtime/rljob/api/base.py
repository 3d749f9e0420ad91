"""What all API models share: camelCase names and cross-field rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationInfo, model_validator
from pydantic.alias_generators import to_camel

ADMITTED = "admitted"
"""As a validation context, skips the rules: one that is newer than a job must not orphan it."""


class Message(BaseModel):
    """Data that we write ourselves. Unknown fields are ignored, so that releases can mix."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


@dataclass(frozen=True)
class Rule:
    """A cross-field rule, stated once for the API server (`cel`) and once for `rljob` (`holds`)."""

    cel: str
    holds: Callable[[Any], bool]
    message: str
    spares: tuple[str, ...] = ()
    """For a rule that stored jobs may break: an edit that leaves these fields alone is allowed."""


class Section(Message):
    """A part of the spec. People write these, so a misspelt field is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _check_rules(self, info: ValidationInfo) -> Self:
        for rule in () if info.context == ADMITTED else self.rules:
            if not rule.holds(self):
                raise ValueError(rule.message)
        return self
