"""The API's models as the structural OpenAPI schemas that Kubernetes takes."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from rljob.api.base import Rule

Schema = dict[str, Any]

RULES = "x-kubernetes-validations"
ANYTHING = "x-kubernetes-preserve-unknown-fields"
KEYWORDS = "as|break|const|continue|else|for|function|if|import|in|let|loop|namespace|package|var"


def structural(model: type[BaseModel]) -> Schema:
    schema = model.model_json_schema(schema_generator=_Generator)
    return _convert(schema, schema.pop("$defs", {}))


def validation(cel: str, message: str, **more: str | bool) -> Schema:
    """A CEL rule for a schema, in which fields that are named like keywords are escaped."""
    return {"rule": re.sub(rf"\.({KEYWORDS})\b", r".__\1__", cel), "message": message, **more}


def _enforce(rule: Rule) -> Schema:
    if not rule.spares:
        return validation(rule.cel, rule.message)
    kept = " && ".join(f"oldSelf.value().{path} == self.{path}" for path in rule.spares)
    cel = f"(oldSelf.hasValue() && {kept}) || {rule.cel}"
    return validation(cel, rule.message, optionalOldSelf=True)


def _fractional_bounds(schema: Schema) -> Iterator[Schema]:
    """Rules for the bounds that the API server cuts to whole numbers, if the value is whole.

    It ratchets these as it does bounds: a stored value that breaks one may stay.
    """
    for bound, sign, words in ("minimum", ">", "at least"), ("maximum", "<", "at most"):
        if (value := schema.get(bound, 0)) % 1:
            exclusive = schema.get(f"exclusive{bound.title()}")
            if exclusive and (value < 0) == (bound == "minimum"):
                raise TypeError(f"with the exclusive {bound} {value}, {int(value)} is refused")
            message = f"must be {f'{sign} ' if exclusive else f'{words} '}{value}"
            yield validation(f"self {sign}{'' if exclusive else '='} {value!r}", message)


def _other_spaces(schema: Schema) -> Iterator[Schema]:
    """A rule for a pattern that excludes spaces, as the API server knows only ASCII's."""
    pattern = schema.get("pattern", "")
    if (wide := pattern.replace(r"\S", r"[^\s]").replace(r"\s", r"\s\v\x85\pZ")) != pattern:
        cel = f"!self.matches(r'{pattern}') || self.matches(r'{wide}')"
        yield validation(cel, "has a stray space of an unusual kind, such as a no-break space")


class _Generator(GenerateJsonSchema):
    def sort(self, value: Schema, parent_key: str | None = None) -> Schema:
        return value

    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        result = super().model_schema(schema)
        if rules := getattr(schema["cls"], "rules", ()):
            result[RULES] = [_enforce(rule) for rule in rules]
        return result

    def get_default_value(self, schema: core_schema.WithDefaultSchema) -> Any:
        factory: Any = schema.get("default_factory")
        value = factory() if factory else super().get_default_value(schema)
        # In full, because the API server checks a default against the rules just as it stands.
        if isinstance(value, BaseModel):
            return value.model_dump(mode="json", exclude_none=True)
        return value


def _convert(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    schema = dict(schema)
    if options := schema.pop("anyOf", None):
        options = [option for option in options if option != {"type": "null"}]
        if len(options) != 1:
            raise TypeError(f"Kubernetes has no union types: {options}")
        return _convert(options[0] | schema, definitions)
    if reference := schema.pop("$ref", None):
        return _convert(definitions[reference.rpartition("/")[2]] | schema, definitions)

    schema.pop("title", None)
    if schema.get("default") is None:
        schema.pop("default", None)
    if "description" in schema:
        schema["description"] = " ".join(schema["description"].split())
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if exclusive in schema:
            schema[bound], schema[exclusive] = schema[exclusive], True
    if rules := [*_fractional_bounds(schema), *_other_spaces(schema)]:
        schema[RULES] = rules
    if "items" in schema:
        schema["items"] = _convert(schema["items"], definitions)
    values = schema.pop("additionalProperties", False)
    if values is True:
        # A map of anything. On an object of unknown fields, CEL's `==` would miss a renamed key.
        schema["additionalProperties"] = {ANYTHING: True}
    elif values:
        schema["additionalProperties"] = _convert(values, definitions)
    if properties := schema.pop("properties", None):
        schema["properties"] = {
            name: _convert(field, definitions) for name, field in properties.items()
        }
    return schema
