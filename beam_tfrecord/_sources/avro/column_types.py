"""Translates Avro's types to Arrow's.

The decoder is given a plain schema, which describes the same bytes without logical types, and we
apply the logical types. Decoders differ in which logical types they know, and most lack BigQuery's.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeAlias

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
# The limits of Arrow's decimal256. BigQuery's BIGNUMERIC declares 77 digits, but rarely uses all.
_MOST_DIGITS, _DECIMAL_BYTES = 76, 32

# An Avro schema, as parsed from JSON: a type's name, a union's branches, or a type's definition.
_Definition: TypeAlias = dict[str, Any]
_Schema: TypeAlias = "str | list[_Schema] | _Definition"


class Translation(NamedTuple):
    """How to read one Avro type as an Arrow type."""

    plain: _Schema  # the schema for the decoder
    type: pa.DataType
    convert: Callable[[pa.Array], pa.Array]  # turns the decoder's array into `type`


def columns_of(schema: _Schema) -> tuple[_Schema, dict[str, Translation]]:
    """Returns a file's plain schema and its columns, or raises ValueError if it is unreadable.

    The plain schema names each field by its number. A file whose values are not records has the one
    column `value`.
    """
    if not (isinstance(schema, dict) and schema.get("type") == "record"):
        schema = {"type": "record", "name": "", "fields": [{"name": "value", "type": schema}]}
    translator = _TypeTranslator()
    columns = translator.fields(schema, "", [])
    return translator.record(columns).plain, columns


def plain_name(number: int) -> str:
    return f"f{number}"


class _TypeTranslator:
    """Translates the types of one schema, and remembers the named types that it has met."""

    def __init__(self) -> None:
        self._named: dict[str, tuple[_Definition, str]] = {}  # each type, and its namespace
        self._numbers: Iterator[int] = count()

    def fields(
        self, record: _Definition, namespace: str, path: list[str]
    ) -> dict[str, Translation]:
        namespace = self._declare(record, namespace)
        return {
            field["name"]: self._translate(field["type"], namespace, [*path, field["name"]])
            for field in record["fields"]
        }

    def _declare(self, schema: _Definition, namespace: str) -> str:
        """Remembers a named type, and returns the namespace that applies inside it."""
        prefix, _, name = schema["name"].rpartition(".")
        namespace = prefix or schema.get("namespace", namespace) or ""
        self._named[f"{namespace}.{name}"] = schema, namespace
        return namespace

    def _translate(self, schema: _Schema, namespace: str, path: list[str]) -> Translation:
        if len(path) > 2 * MAX_NESTING or next(self._numbers) > MAX_FIELDS:
            raise ValueError(f'its column "{path[0]}" holds itself, or has too many parts')
        if isinstance(schema, list):
            return self._union(schema, namespace, path)
        schema = {"type": schema} if isinstance(schema, str) else schema
        kind = schema["type"]
        if not isinstance(kind, str):
            return self._translate(kind, namespace, path)
        if kind in ("record", "error"):
            return self.record(self.fields(schema, namespace, path))
        if kind == "array":
            items = self._translate(schema["items"], namespace, [*path, ""])
            return _list(pa.large_list(items.type), items)
        if kind == "map":
            key, value = (
                self._translate(side, namespace, [*path, ""])
                for side in ("string", schema["values"])
            )
            data_type = pa.map_(key.type, value.type)
            return _list(data_type, self.record({"key": key, "value": value}, data_type.key_field))
        if kind in ("enum", "fixed"):
            self._declare(schema, namespace)
        elif kind not in _PRIMITIVES:
            names = (kind, f"{namespace}.{kind}", f".{kind}")
            for name in filter(self._named.__contains__, names):
                return self._translate(*self._named[name], path)
            raise ValueError(f'its schema has the unknown type "{kind}"')
        return self._flat(schema, kind)

    def _union(self, branches: list[_Schema], namespace: str, path: list[str]) -> Translation:
        found = [self._translate(branch, namespace, path) for branch in branches]
        values = [branch for branch in found if branch.plain != "null"]
        if len(values) > 1:
            name = "/".join(filter(None, path))
            raise ValueError(f'its column "{name}" is a union of several types besides null')
        if not values:  # A union of only null still stores its branch's number.
            return Translation("int", pa.null(), lambda array: pa.nulls(len(array)))
        plain = [branch.plain for branch in found]
        return values[0]._replace(plain=plain if "null" in plain else [*plain, "null"])

    def record(self, parts: dict[str, Translation], *first_fields: pa.Field) -> Translation:
        """Returns the translation of a record with these parts.

        `first_fields` replace the first fields of the struct, as a map needs for its key.
        """
        fields = [pa.field(name, part.type) for name, part in parts.items()]
        data_type = pa.struct([*first_fields, *fields[len(first_fields) :]])
        plain = [
            {"name": plain_name(n), "type": part.plain} for n, part in enumerate(parts.values())
        ]

        def convert(array: pa.Array) -> pa.Array:
            children = [part.convert(array.field(n)) for n, part in enumerate(parts.values())]
            return struct_array(data_type, len(array), children, validity(array))

        name = f"R{next(self._numbers)}"
        return Translation({"type": "record", "name": name, "fields": plain}, data_type, convert)

    def _flat(self, schema: _Definition, kind: str) -> Translation:
        """Returns the translation of a primitive, enum or fixed type, with any logical type."""
        plain: _Schema = kind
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
    """Converts the bytes of Avro decimals to an Arrow decimal array.

    Avro's are big-endian and of any length. Arrow's are little-endian and of a fixed length.
    """
    offsets, data = byte_strings(array)
    lengths, stored = np.diff(offsets), np.append(np.frombuffer(data, np.int8), np.int8(0))
    if lengths.max(initial=0) > _DECIMAL_BYTES:
        raise ValueError(f"a decimal has over {_DECIMAL_BYTES} bytes")
    places = np.arange(_DECIMAL_BYTES)
    signs = (stored[offsets[:-1]] >> 7) * (lengths > 0)
    lowest_first = stored.take(offsets[1:, None] - 1 - places, mode="clip")
    values = np.where(places < lengths[:, None], lowest_first, signs[:, None])
    wide_type = pa.decimal256(data_type.precision, data_type.scale)
    wide = pa.Array.from_buffers(
        wide_type, len(array), [bitmap(validity(array)), pa.py_buffer(values)]
    )
    wide.validate(full=True)
    return wide.cast(data_type)
