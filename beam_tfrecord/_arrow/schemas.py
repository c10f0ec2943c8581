"""Converts a schema, in any of the ways that users spell one, to an Arrow schema."""

import json
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from beam_tfrecord._errors import OptionError
from beam_tfrecord._options import suggest

from . import compat
from .common_types import common_type
from .types import is_bytes, item_type, wrapped_type

# The metadata of a BYTES field, whose values BigQuery's JSON and CSV hold as base64.
BASE64_TEXT = {b"beam_tfrecord:text": b"base64"}

_TYPES = {
    **dict.fromkeys(["INTEGER", "INT64"], pa.int64()),
    **dict.fromkeys(["FLOAT", "FLOAT64"], pa.float64()),
    **dict.fromkeys(["BOOLEAN", "BOOL"], pa.bool_()),
    **dict.fromkeys(["STRING", "GEOGRAPHY", "JSON"], pa.string()),
    **dict.fromkeys(["NUMERIC", "DECIMAL"], pa.decimal128(38, 9)),
    **dict.fromkeys(["BIGNUMERIC", "BIGDECIMAL"], pa.decimal256(76, 38)),
    "BYTES": pa.binary(),
    "TIMESTAMP": pa.timestamp("us", "UTC"),
    "DATETIME": pa.timestamp("us"),
    "DATE": pa.date32(),
    "TIME": pa.time64("us"),
}
_RECORDS = ("RECORD", "STRUCT")
_MODES = ("NULLABLE", "REQUIRED", "REPEATED")


def as_arrow_schema(schema: object) -> pa.Schema:
    """Returns a user's schema as an Arrow schema.

    It may be an Arrow schema, an object with an Arrow `schema` attribute, a dict of names and
    types, or a BigQuery schema: `name:TYPE,...`, JSON, a list of fields, or a dict or object with
    `fields`.
    """
    if isinstance(found := getattr(schema, "schema", schema), pa.Schema):
        return found
    if isinstance(schema, Mapping) and schema and all(map(_is_type, schema.values())):
        return pa.schema([(name, as_type(name, item)) for name, item in schema.items()])
    if isinstance(schema, str):
        schema = _parse(schema.lstrip("\ufeff").strip())
    fields = schema if isinstance(schema, list | tuple) else _get(schema, "fields")
    if not fields:
        raise OptionError(
            "schema must be a pyarrow.Schema or a BigQuery schema, such as "
            '"id:INTEGER,name:STRING".'
        )
    return pa.schema(map(_field, fields))


def schema_to_try(first: pa.Schema, second: pa.Schema, real_floats: Collection[str]) -> str:
    """Returns a sentence for an error that suggests a schema for the rows of both schemas.

    Returns "" if a column is nested differently in the two. Where a column has no common type, the
    likelier of its types is suggested. A float column that is not among `real_floats` is taken to
    hold integers that pandas made floats of.
    """

    def rank(name: str, data_type: pa.DataType) -> int:
        while (item := item_type(data_type)) is not None:
            data_type = item
        if pa.types.is_floating(data_type):
            return 3 if name in real_floats else 1
        return 0 if is_bytes(data_type) else 2 + pa.types.is_timestamp(data_type)

    types: dict[str, pa.DataType] = {}
    for field in (*first, *second):
        pair = types.get(field.name, field.type), field.type
        if (common := common_type(*pair)) is None and _depth(pair[0]) != _depth(pair[1]):
            return ""
        types[field.name] = common or max(pair, key=partial(rank, field.name))
    return f" Try schema={_types_as_python(types)}"


def _depth(data_type: pa.DataType) -> int:
    return 0 if (item := item_type(data_type)) is None else 1 + _depth(item)


def _types_as_python(types: Mapping[str, pa.DataType]) -> str:
    entries = (f"{name!r}: {_type_as_python(data_type)}" for name, data_type in types.items())
    return "{" + ", ".join(entries) + "}"


def _type_as_python(data_type: pa.DataType) -> str:
    """Returns Python source for a type, such as `pa.list_(pa.int64())`."""
    if (inner := wrapped_type(data_type)) is not None:
        return _type_as_python(inner)
    if pa.types.is_map(data_type):
        key, value = map(_type_as_python, (data_type.key_type, data_type.item_type))
        return f"pa.map_({key}, {value})"
    if (item := item_type(data_type)) is not None:
        return f"pa.list_({_type_as_python(item)})"
    if pa.types.is_struct(data_type):
        return f"pa.struct({_types_as_python({field.name: field.type for field in data_type})})"
    if pa.types.is_decimal(data_type):
        return f"pa.{data_type}"
    if pa.types.is_timestamp(data_type) and data_type.tz:
        return f"pa.timestamp({data_type.unit!r}, {data_type.tz!r})"
    if is_bytes(data_type):
        return "pa.string()" if compat.is_text(data_type) else "pa.binary()"
    if pa.types.is_floating(data_type):
        return f"pa.float{data_type.bit_width}()"
    name, _, unit = str(data_type).rstrip("]").partition("[")
    return (
        f"pa.{name}({unit!r})"
        if unit and "date" not in name
        else f"pa.{name}{'_' * (name == 'bool')}()"
    )


def _is_type(item: object) -> bool:
    return isinstance(item, str | pa.DataType)


def as_type(column: str, name: str | pa.DataType) -> pa.DataType:
    """Returns the type of this name, which is BigQuery's or else Arrow's, such as `int32`."""
    if isinstance(name, pa.DataType):
        return name
    word = str(name).strip()
    if word.upper() in _TYPES:
        return _TYPES[word.upper()]
    try:
        return pa.type_for_alias(word)
    except ValueError:
        raise OptionError(
            f'The field "{column}" cannot be {word.upper()}. {suggest(word, (*_TYPES, *_RECORDS))}'
        ) from None


def _parse(text: str) -> object:
    """Parses a BigQuery schema that is given as JSON or as `name:TYPE,...`."""
    if text.startswith(("{", "[")):
        try:
            return json.loads(text)
        except ValueError as error:
            raise OptionError(f"The BigQuery schema is not valid JSON: {error}.") from None
    if "{" in text:
        raise OptionError("The BigQuery schema has other text before its JSON. Remove that.")
    columns = (column.split(":") for column in text.split(",") if column.strip())
    return [
        dict(zip(("name", "type", "mode"), map(str.strip, parts), strict=False))
        for parts in columns
    ]


def _get(item: object, key: str) -> Any:
    return item.get(key) if isinstance(item, Mapping) else getattr(item, key, None)


def _field(item: object) -> pa.Field:
    """Returns a BigQuery field, given as a dict or as an object, as an Arrow field."""
    name = _get(item, "name")
    type_name = str(_get(item, "type") or _get(item, "field_type")).strip().upper()
    mode = str(_get(item, "mode") or "NULLABLE").strip().upper()
    if not name:
        raise OptionError(f"A field of the BigQuery schema has no name: {item!r}.")
    if mode not in _MODES:
        raise OptionError(f'The field "{name}" cannot be {mode}. {suggest(mode, _MODES)}')
    data_type = (
        pa.struct(map(_field, _get(item, "fields") or ()))
        if type_name in _RECORDS
        else as_type(name, type_name)
    )
    if pa.types.is_decimal(data_type) and (precision := _get(item, "precision")):
        data_type = _decimal(name, precision, _get(item, "scale") or 0)
    if mode == "REPEATED":
        data_type = pa.list_(data_type)
    metadata = BASE64_TEXT if type_name == "BYTES" else None
    return pa.field(name, data_type, mode != "REQUIRED", metadata)


def _decimal(name: str, precision: int | str, scale: int | str) -> pa.DataType:
    try:
        decimal = pa.decimal128 if int(precision) <= 38 else pa.decimal256
        return decimal(int(precision), int(scale))
    except (OverflowError, TypeError, ValueError):
        raise OptionError(
            f'The BigQuery field "{name}" cannot have the precision {precision!r} and the scale '
            f"{scale!r}. Give whole numbers, up to 76."
        ) from None
