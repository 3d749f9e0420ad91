"""Reads Parquet, and undoes what Arrow's fixed types did to the values that were saved."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rljob.api import limits
from rljob.task.compression import TooLarge, check_unpacked

Decode = Callable[[Any], Any]
BATCH_ROWS = 64
CALLS = ("tool_calls", "function_call")


def parquet_rows(path: Path) -> Iterator[tuple[dict[str, Any], Decode | None]]:
    """Each row as it is stored, with its decoder."""

    def check(size: int) -> None:
        check_unpacked(path, size, limits.PARQUET_BYTES, limits.PARQUET_RATIO)

    with pyarrow.parquet.ParquetFile(path) as table:
        about, schema = table.metadata, table.schema_arrow
        if about.num_rows > limits.PARQUET_ROWS:
            raise TooLarge(f"it has more than {limits.PARQUET_ROWS:,} rows, which is the limit")
        check(sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups)))
        saved = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        decode, size = decoder(schema, _child(_child(saved, "info"), "features")), 0
        for batch in table.iter_batches(batch_size=BATCH_ROWS):
            batch.validate(full=True)  # else damage could crash the conversion
            check(size := size + batch.nbytes)  # the sizes above count a repeated value once
            for row in batch.to_pylist():
                yield row, decode


def decoder(schema: pyarrow.Schema, features: Any = None) -> Decode | None:
    """What turns a stored row into the one that was saved, or None if they are the same.

    It parses the text of the Json `features` of `datasets`. Within `tool_calls` it also drops
    nulls, as Arrow gives each call the arguments of all the others.
    """
    return _decoder(pyarrow.struct(schema), features, padded=False)


def _decoder(kind: pyarrow.DataType, feature: Any, padded: bool) -> Decode | None:
    if _child(feature, "_type") == "Json":
        return json.loads if feature.get("decode", True) else None
    if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        item = _decoder(kind.value_type, _child(feature, "feature"), padded)
        return (lambda items: [_apply(item, one) for one in items]) if item else None
    if not pyarrow.types.is_struct(kind):
        return None
    inner = {
        field.name: _decoder(field.type, _child(feature, field.name), padded or field.name in CALLS)
        for field in kind
    }

    def decode(value: dict[str, Any]) -> dict[str, Any]:
        kept = ((name, one) for name, one in value.items() if one is not None or not padded)
        return {name: _apply(inner.get(name), one) for name, one in kept}

    return decode if padded or any(inner.values()) else None


def _apply(decode: Decode | None, value: Any) -> Any:
    return decode(value) if decode and value is not None else value


def _child(feature: Any, name: str) -> Any:
    return feature.get(name) if isinstance(feature, dict) else None
