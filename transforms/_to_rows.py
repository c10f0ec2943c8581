"""Decodes serialized Examples as Beam rows."""

import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple, Optional

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.typehints.decorators import no_annotations
from apache_beam.typehints.schemas import (
    named_fields_from_element_type,
    named_fields_to_schema,
    named_tuple_from_schema,
)
from typing_extensions import Unpack

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import numbers, validity
from beam_tfrecord._arrow.nested import offsets_and_items, unwrapped
from beam_tfrecord._arrow.records import as_records
from beam_tfrecord._arrow.types import is_bytes, item_type, wrapped_type
from beam_tfrecord._dataset.partitions import FolderColumns
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.mapping import MappingOptions

from ._beam.outputs import SeveralOutputs
from ._decode import ExamplesToRecordBatches


class ExamplesToRows(ExamplesToRecordBatches):
    """Decodes serialized tf.Examples as rows that have a Beam schema.

    They feed `to_dataframe`, `WriteToParquet` and Beam YAML. Dates, times and decimals become
    text. The input may also be rows of one bytes field, as YAML's `ReadFromTFRecord` gives.

    Example:
      ```python
      rows = records | ExamplesToRows("fare:FLOAT,payment:STRING")
      ```

    Args:
      schema: The rows' schema, from `describe` or spelt as for `RowsToRecordBatches`.
      sequence_examples: Whether the records are tf.SequenceExamples.
      **mapping: The options that the records were encoded with. A described schema has them.
    """

    def __init__(
        self, schema: Any, *, sequence_examples: bool = False, **mapping: Unpack[MappingOptions]
    ) -> None:
        if schema is None:
            raise OptionError("ExamplesToRows needs a schema. describe(pattern).schema gives one.")
        super().__init__(schema, sequence_examples=sequence_examples, **mapping)
        self._no_rows = self._new_decoder()(as_records([]))
        if not self._no_rows.num_columns and not self._folders.fields:
            raise OptionError("A Beam row needs a field. Keep at least one column.")
        row_converter(self._no_rows.schema)  # It checks the names.

    def expand(self, records: beam.PCollection) -> SeveralOutputs:
        try:
            [(name, _)] = named_fields_from_element_type(records.element_type)
        except (TypeError, ValueError):  # They are plain bytes.
            return super().expand(records)
        return super().expand(
            records | "Unwrap" >> beam.Map(attrgetter(name)).with_output_types(bytes)
        )

    def _result(self, batches: beam.PCollection, folders: FolderColumns | None) -> beam.PCollection:
        schema = folders.schema_with(self._no_rows.schema) if folders else self._no_rows.schema
        row_class, _ = row_converter(schema)
        return batches | "ToRows" >> beam.ParDo(_RowsFn(schema)).with_output_types(row_class)


class _RowsFn(beam.DoFn):
    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema

    def setup(self) -> None:
        _, self._rows = row_converter(self._schema)

    @no_annotations
    def process(self, batch: pa.RecordBatch) -> Iterable[Any]:
        return self._rows(batch.columns)


class Converter(NamedTuple):
    hint: Any
    values: Callable[[pa.Array], list[Any]]  # gives None for a null


def row_converter(
    fields: Iterable[pa.Field],
) -> tuple[Any, Callable[[Sequence[pa.Array]], list[Any]]]:
    """Returns the rows' class, and what makes rows from an array for each field.

    Only Beam's plain types are used, because `WriteToParquet` and others take no logical ones. So
    dates, times and decimals become text.
    """
    converters = {_checked_name(field.name): _of_field(field) for field in fields}
    hints = [(name, converter.hint) for name, converter in converters.items()]
    row_class = named_tuple_from_schema(named_fields_to_schema(hints))

    def rows(arrays: Sequence[pa.Array]) -> list[Any]:
        columns = [
            own.values(array) for own, array in zip(converters.values(), arrays, strict=True)
        ]
        return list(map(row_class, *columns))

    return row_class, rows


def _checked_name(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        raise OptionError(
            f'"{name}" cannot name a field of a Beam row.\nLeave it out (exclude), or give it '
            f'another name in the schema, with rename={{"other_name": "{name}"}}.'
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
    if types.is_struct(data_type):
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
    if types.is_temporal(data_type):
        return Converter(str, lambda array: _plain(array.cast(pa.string())))
    is_binary = is_bytes(data_type) and not compat.is_text(data_type)
    return Converter(bytes if is_binary else str, _plain)


def _of_map(data_type: pa.DataType) -> Converter:
    key, item = _of_type(data_type.key_type), _of_field(data_type.item_field)

    def pairs(entries: pa.StructArray) -> list[Any]:
        return list(zip(key.values(entries.field(0)), item.values(entries.field(1)), strict=True))

    def values(array: pa.Array) -> list[Any]:
        return [own if own is None else dict(own) for own in _lists(array, pairs)]

    return Converter(Mapping[key.hint, item.hint], values)  # type: ignore[name-defined]


def _plain(array: pa.Array) -> list[Any]:
    return list(array.to_pylist())


def _numbers(array: pa.Array) -> list[Any]:
    return _with_nulls(numbers(array).tolist(), array)


def _lists(array: pa.Array, values: Callable[[pa.Array], list[Any]]) -> list[Any]:
    offsets, items = offsets_and_items(array)
    flat = values(items)
    return _with_nulls([flat[start:end] for start, end in pairwise(offsets.tolist())], array)


def _with_nulls(values: list[Any], array: pa.Array) -> list[Any]:
    if (valid := validity(array)) is not None:
        for index in np.flatnonzero(~valid).tolist():
            values[index] = None
    return values
