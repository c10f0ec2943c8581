"""Translates Avro's types to Arrow's.

The decoder is given a schema of plain types that stands for the same bytes, and we apply the
logical types. Decoders differ in which of those they know, and most lack BigQuery's.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import bitmap, byte_strings, validity
from beam_tfrecord._arrow.casts import cast
from beam_tfrecord._arrow.nested import list_array, offsets_and_items, struct_array
from beam_tfrecord._example.leaves import MAX_NESTING

MAX_FIELDS = 100_000

_PRIMITIVES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.large_binary(),
    "string": pa.large_string(),
}
_UNITS = {"millis": "ms", "micros": "us", "nanos": "ns"}
_LOGICAL = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    ("string", "datetime"): pa.timestamp("us"),  # BigQuery's
    **{("long", f"timestamp-{word}"): pa.timestamp(unit, "UTC") for word, unit in _UNITS.items()},
    **{("long", f"local-timestamp-{word}"): pa.timestamp(unit) for word, unit in _UNITS.items()},
}
_MOST_DIGITS, _DECIMAL_BYTES = 76, 32  # BigQuery's BIGNUMERIC says 77 digits, and rarely has them.


class Translation(NamedTuple):
    plain: Any  # the schema for the decoder
    type: pa.DataType
    convert: Callable[[pa.Array], pa.Array]  # from what the decoder gives


def columns_of(schema: Any) -> tuple[Any, dict[str, Translation]]:
    """Returns a file's plain schema and its columns. A file of bare values has the column `value`.

    The plain schema calls each field by its number. Raises ValueError for what it cannot read.
    """
    if not (isinstance(schema, dict) and schema.get("type") == "record"):
        schema = {"type": "record", "name": "", "fields": [{"name": "value", "type": schema}]}
    translator = _Translator()
    columns = translator.fields(schema, "", [])
    return translator.record(columns).plain, columns


def plain_name(number: int) -> str:
    return f"f{number}"


class _Translator:
    def __init__(self) -> None:
        self._named: dict[str, tuple[Any, str]] = {}  # each type, and its namespace
        self._numbers: Iterator[int] = count()

    def fields(self, record: Any, space: str, path: list[str]) -> dict[str, Translation]:
        space = self._declared(record, space)
        return {
            own["name"]: self._of(own["type"], space, [*path, own["name"]])
            for own in record["fields"]
        }

    def _declared(self, schema: Any, space: str) -> str:
        """Notes a named type, and returns the namespace inside it."""
        own, _, name = schema["name"].rpartition(".")
        space = own or schema.get("namespace", space) or ""
        self._named[f"{space}.{name}"] = schema, space
        return space

    def _of(self, schema: Any, space: str, path: list[str]) -> Translation:
        if len(path) > 2 * MAX_NESTING or next(self._numbers) > MAX_FIELDS:
            raise ValueError(f'its column "{path[0]}" holds itself, or has too many parts')
        if isinstance(schema, list):
            return self._union(schema, space, path)
        schema = {"type": schema} if isinstance(schema, str) else schema
        kind = schema["type"]
        if not isinstance(kind, str):
            return self._of(kind, space, path)
        if kind in ("record", "error"):
            return self.record(self.fields(schema, space, path))
        if kind == "array":
            items = self._of(schema["items"], space, [*path, ""])
            return _list(pa.large_list(items.type), items)
        if kind == "map":
            key, value = (self._of(own, space, [*path, ""]) for own in ("string", schema["values"]))
            data_type = pa.map_(key.type, value.type)
            return _list(data_type, self.record({"key": key, "value": value}, data_type.key_field))
        if kind in ("enum", "fixed"):
            self._declared(schema, space)
        elif kind not in _PRIMITIVES:
            names = (kind, f"{space}.{kind}", f".{kind}")
            for name in filter(self._named.__contains__, names):
                return self._of(*self._named[name], path)
            raise ValueError(f'its schema has the unknown type "{kind}"')
        return self._flat(schema, kind)

    def _union(self, branches: list[Any], space: str, path: list[str]) -> Translation:
        found = [self._of(own, space, path) for own in branches]
        values = [own for own in found if own.plain != "null"]
        if len(values) > 1:
            name = "/".join(filter(None, path))
            raise ValueError(f'its column "{name}" is a union of several types besides null')
        if not values:  # It still takes a byte, for its branch.
            return Translation("int", pa.null(), lambda array: pa.nulls(len(array)))
        plain = [own.plain for own in found]
        return values[0]._replace(plain=plain if "null" in plain else [*plain, "null"])

    def record(self, parts: dict[str, Translation], *fixed: pa.Field) -> Translation:
        """`fixed` has the first parts' fields, where those must be just so."""
        fields = [pa.field(name, own.type) for name, own in parts.items()]
        data_type = pa.struct([*fixed, *fields[len(fixed) :]])
        plain = [{"name": plain_name(n), "type": own.plain} for n, own in enumerate(parts.values())]

        def convert(array: pa.Array) -> pa.Array:
            children = [own.convert(array.field(n)) for n, own in enumerate(parts.values())]
            return struct_array(data_type, len(array), children, validity(array))

        name = f"R{next(self._numbers)}"
        return Translation({"type": "record", "name": name, "fields": plain}, data_type, convert)

    def _flat(self, schema: Any, kind: str) -> Translation:
        plain: Any = kind
        if kind == "enum":
            symbols = pa.array(schema["symbols"], pa.large_string())
            return Translation("int", symbols.type, symbols.take)
        if kind == "fixed":
            plain = {"type": kind, "name": f"F{next(self._numbers)}", "size": schema["size"]}
        if schema.get("logicalType") == "decimal" and kind in ("bytes", "fixed"):
            digits = min(schema["precision"], _MOST_DIGITS)
            data_type = (pa.decimal128 if digits <= 38 else pa.decimal256)(
                digits, schema.get("scale", 0)
            )
            return Translation(plain, data_type, partial(_decimals, data_type))
        stored = _PRIMITIVES.get(kind, pa.large_binary())
        data_type = _LOGICAL.get((kind, str(schema.get("logicalType"))), stored)
        return Translation(plain, data_type, partial(cast, target=data_type))


def _list(data_type: pa.DataType, items: Translation) -> Translation:
    def convert(array: pa.Array) -> pa.Array:
        offsets, values = offsets_and_items(array)
        return list_array(data_type, offsets, items.convert(values), validity(array))

    return Translation({"type": "array", "items": items.plain}, data_type, convert)


def _decimals(data_type: pa.DataType, array: pa.Array) -> pa.Array:
    """Avro has as few bytes as it likes, and the highest first. Arrow has the lowest first."""
    offsets, data = byte_strings(array)
    lengths, stored = np.diff(offsets), np.append(np.frombuffer(data, np.int8), np.int8(0))
    if lengths.max(initial=0) > _DECIMAL_BYTES:
        raise ValueError(f"a decimal has over {_DECIMAL_BYTES} bytes")
    places = np.arange(_DECIMAL_BYTES)
    signs = (stored[offsets[:-1]] >> 7) * (lengths > 0)
    own = stored.take(offsets[1:, None] - 1 - places, mode="clip")
    values = np.where(places < lengths[:, None], own, signs[:, None])
    wide_type = pa.decimal256(data_type.precision, data_type.scale)
    wide = pa.Array.from_buffers(
        wide_type, len(array), [bitmap(validity(array)), pa.py_buffer(values)]
    )
    wide.validate(full=True)
    return wide.cast(data_type)
