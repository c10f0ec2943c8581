"""Turns Arrow batches into rows that have a Beam schema."""

import keyword
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, NamedTuple, Optional

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from apache_beam.typehints.decorators import no_annotations
from apache_beam.typehints.schemas import (
    named_fields_to_schema,
    named_tuple_from_schema,
)

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import numbers, validity
from beam_tfrecord._arrow.nested import offsets_and_items, unwrapped
from beam_tfrecord._arrow.types import is_bytes, item_type, wrapped_type
from beam_tfrecord._errors import DataError, OptionError


def as_rows(
    batches: beam.PCollection, schema: pa.Schema, rename: Mapping[str, str] | None = None
) -> beam.PCollection:
    """Returns the rows of batches that all have this schema."""
    names = [(rename or {}).get(name, name) for name in schema.names]
    fields = list(map(pa.Field.with_name, schema, names))
    row_class, _ = row_converter(fields)
    return batches | "ToRows" >> beam.ParDo(_RowsFn(schema, fields)).with_output_types(row_class)


class _RowsFn(beam.DoFn):
    def __init__(self, schema: pa.Schema, fields: Sequence[pa.Field]) -> None:
        self._schema, self._fields = schema, fields

    def setup(self) -> None:
        _, self._rows = row_converter(self._fields)

    @no_annotations
    def process(self, batch: pa.RecordBatch) -> Iterable[object]:
        if batch.schema.names != self._schema.names or batch.schema.types != self._schema.types:
            raise DataError(
                "A batch has other columns or types than the input had when the pipeline was "
                "built.\nGive the files one schema, or use ReadTableBatches."
            )
        return self._rows(batch.columns)


class _Unfit(Exception):
    """A type or a value has no form in a Beam row. The argument says what it is."""


@contextmanager
def _naming(column: str) -> Iterator[None]:
    try:
        yield
    except _Unfit as error:
        raise DataError(
            f'"{column}" has {error}, which a Beam row cannot hold.\n'
            "Leave it out (exclude), or work on batches."
        ) from None


class Converter(NamedTuple):
    hint: Any
    values: Callable[[pa.Array], list[object]]  # gives None for a null


def row_converter(
    fields: Iterable[pa.Field],
) -> tuple[Any, Callable[[Sequence[pa.Array]], list[object]]]:
    """Returns the rows' class, and what makes rows from an array for each field.

    Only Beam's plain types are used, because `WriteToParquet` and others take no logical ones. So
    dates, times and decimals become text.
    """
    converters: dict[str, Converter] = {}
    for field in fields:
        if field.name in converters:
            raise OptionError(f'Two fields of a Beam row would be named "{field.name}".')
        with _naming(field.name):
            converters[_checked_name(field.name)] = _of_field(field)
    hints = [(name, converter.hint) for name, converter in converters.items()]
    row_class = named_tuple_from_schema(named_fields_to_schema(hints))

    def rows(arrays: Sequence[pa.Array]) -> list[object]:
        columns = []
        for (name, converter), array in zip(converters.items(), arrays, strict=True):
            with _naming(name):
                columns.append(converter.values(array))
        return list(map(row_class, *columns))

    return row_class, rows


def _checked_name(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        raise OptionError(
            f'"{name}" cannot name a field of a Beam row.\nLeave it out (exclude), or rename it: '
            f'in ReadTableRows by rename={{"{name}": "other_name"}}, and in ExamplesToRows in the '
            f'schema, with rename={{"other_name": "{name}"}}.'
        )
    return name


def _of_field(field: pa.Field) -> Converter:
    hint, values = _of_type(field.type)
    return Converter(Optional[hint] if field.nullable else hint, values)  # noqa: UP045


def _of_type(data_type: pa.DataType) -> Converter:
    types = pa.types
    if (inner := wrapped_type(data_type)) is not None:
        hint, values = _of_type(inner)
        return Converter(hint, lambda array: values(unwrapped(array)))
    if types.is_struct(data_type) and data_type.num_fields:
        row_class, rows = row_converter(data_type)
        return Converter(row_class, lambda array: _with_nulls(rows(array.flatten()), array))
    if types.is_map(data_type):
        return _of_map(data_type)
    if item_type(data_type) is not None:
        hint, values = _of_field(data_type.value_field)
        return Converter(Sequence[hint], lambda array: _lists(array, values))  # type: ignore[valid-type]
    if types.is_boolean(data_type):
        return Converter(bool, _plain)
    if types.is_integer(data_type) or types.is_duration(data_type):
        return Converter(np.int32 if data_type == pa.int32() else np.int64, _numbers)
    if types.is_floating(data_type):
        return Converter(np.float64 if data_type == pa.float64() else np.float32, _numbers)
    if types.is_decimal(data_type):
        return Converter(
            str, lambda array: [item if item is None else f"{item:f}" for item in _plain(array)]
        )
    if types.is_temporal(data_type) and not types.is_interval(data_type):
        return Converter(str, _times)
    if not (is_bytes(data_type) or types.is_null(data_type)):
        raise _Unfit(f"the type {data_type}")
    is_binary = is_bytes(data_type) and not compat.is_text(data_type)
    return Converter(bytes if is_binary else str, _plain)


def _of_map(data_type: pa.DataType) -> Converter:
    key, item = _of_type(data_type.key_type), _of_field(data_type.item_field)

    def pairs(entries: pa.StructArray) -> list[object]:
        return list(zip(key.values(entries.field(0)), item.values(entries.field(1)), strict=True))

    def values(array: pa.Array) -> list[object]:
        return [_as_dict(own) if isinstance(own, list) else None for own in _lists(array, pairs)]

    return Converter(Mapping[key.hint, item.hint], values)  # type: ignore[name-defined]


def _as_dict(pairs: list[tuple[object, object]]) -> dict[object, object]:
    if len(found := dict(pairs)) < len(pairs):
        raise _Unfit("a map with one key twice")
    return found


def _times(array: pa.Array) -> list[object]:
    texts = array.cast(pa.string())
    if pc.any(pc.starts_with(texts, "<")).as_py():  # Arrow puts a note in place of such a value.
        raise _Unfit("a time too far off to be written as text")
    if getattr(array.type, "tz", None):
        with suppress(pa.ArrowInvalid):
            if texts.cast(array.type).equals(array):
                return _plain(texts)
        # An offset is written in whole minutes, which those before standard time were not.
        texts = array.cast(pa.timestamp(array.type.unit, "UTC")).cast(pa.string())
    return _plain(texts)


def _plain(array: pa.Array) -> list[object]:
    return list(array.to_pylist())


def _numbers(array: pa.Array) -> list[object]:
    if array.type == pa.uint64() and (pc.max(array).as_py() or 0) >= 2**63:
        raise _Unfit("a number too large for int64")
    return _with_nulls(numbers(array).tolist(), array)


def _lists(array: pa.Array, values: Callable[[pa.Array], list[object]]) -> list[object]:
    offsets, items = offsets_and_items(array)
    flat = values(items)
    return _with_nulls([flat[start:end] for start, end in pairwise(offsets.tolist())], array)


def _with_nulls(values: list[object], array: pa.Array) -> list[object]:
    if (valid := validity(array)) is not None:
        for index in np.flatnonzero(~valid).tolist():
            values[index] = None
    return values
