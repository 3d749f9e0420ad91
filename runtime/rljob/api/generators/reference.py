"""The field reference, as Markdown, from the CRD's schema."""

import json
from collections.abc import Iterator

from rljob.api import live
from rljob.api.schema import RULES, Schema

INTRODUCTION = """\
# Fields

<!-- Generated from runtime/rljob/api by `make crds`. Do not edit. -->

Every field of an RLJob (`apiVersion: rljob.dev/v1alpha1`). `kubectl explain rljob.spec` shows the
same text. **Live** says what a change does to a running job; where it is empty, the field is
immutable.
"""


def fields(parent: Schema, prefix: str = "") -> Iterator[tuple[str, Schema, bool]]:
    """Every field at any depth: its path, its schema, and whether it is required."""
    for name, field in parent.get("properties", {}).items():
        yield prefix + name, field, name in parent.get("required", ())
        yield from fields(field, f"{prefix}{name}.")
        yield from fields(field.get("items", {}), f"{prefix}{name}[].")


def reference(root: Schema) -> str:
    spec, status = root["properties"]["spec"], root["properties"]["status"]
    lines = [INTRODUCTION, "## spec\n", _row("Field", "Type", "Default", "Live", "Meaning")]
    lines.append(_row(*["---"] * 5))
    for path, field, required in fields(spec):
        effect = live.effect(path.replace("[]", ""))
        default = "required" if required else _default(field)
        how = effect.value if effect else ""
        lines.append(_row(f"`{path}`", _type(field), default, how, field["description"]))

    lines += ["\n## Rules\n", _row("Where", "Rule"), _row("---", "---")]
    places = [("metadata", root), ("spec", spec), *((path, f) for path, f, _ in fields(spec))]
    for path, field in places:
        # The rules of a number or a string only repeat its bounds.
        parts = [part for part in (field, field.get("items", {})) if "properties" in part]
        for rule in (rule for part in parts for rule in part.get(RULES, [])):
            if "optionalOldSelf" in rule or "oldSelf" not in rule["rule"]:
                lines.append(_row(f"`{path}`", rule["message"]))

    lines += ["\n## status\n", _row("Field", "Type", "Meaning"), _row(*["---"] * 3)]
    lines += [_row(f"`{path}`", _type(f), f["description"]) for path, f, _ in fields(status)]
    return "\n".join(lines) + "\n"


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _default(field: Schema) -> str:
    shown = "default" in field and "properties" not in field
    return f"`{json.dumps(field['default'])}`" if shown else ""


def _type(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if field.get("x-kubernetes-int-or-string"):
        return "quantity"
    if "items" in field:
        limit = f"up to {field['maxItems']} of " if "maxItems" in field else ""
        return f"list of {limit}{_type(field['items'])}"
    if "additionalProperties" in field:
        return "map"
    bounds = [
        f"{strict if field.get(exclusive) else loose} {field[bound]:,.10g}"
        for bound, exclusive, strict, loose in (
            ("minimum", "exclusiveMinimum", ">", "≥"),
            ("maximum", "exclusiveMaximum", "<", "≤"),
        )
        if bound in field
    ]
    return ", ".join([field.get("format") or field.get("type", "any"), *bounds])
