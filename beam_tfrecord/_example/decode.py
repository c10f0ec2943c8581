"""Decodes tf.Example and tf.SequenceExample records to Arrow."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from typing_extensions import Unpack

from beam_tfrecord._arrow.arrays import allocate, byte_strings, from_byte_strings, record_batch
from beam_tfrecord._arrow.nested import list_array
from beam_tfrecord._arrow.records import BATCH_BYTES, Records, as_records
from beam_tfrecord._arrow.schemas import as_arrow_schema
from beam_tfrecord._errors import RowError
from beam_tfrecord._kernels import decoder
from beam_tfrecord._options import lists_options

from .batch_assembler import BatchAssembler
from .encode import checked_leaves
from .features import Feature, Key, Kind, Level, Wanted, absent_feature
from .field_metadata import Encoding, as_rows, column_name, schema_of_records
from .mapping import ColumnMapping, MappingOptions
from .values import zeros

# Beam checks the hints of a function that it maps, so these two accept anything. It cannot match
# `Unpack` to any value, so `lists_options` removes that hint from the signature.
Serialized: TypeAlias = Any  # an Arrow binary array, or an iterable of bytes
OptionalSchema: TypeAlias = Any  # None, or whatever `as_arrow_schema` takes

_NO_EXAMPLE = "the bytes are not a tf.Example or tf.SequenceExample.\nRead them as plain records."
# The most cells to decode at once. A value takes at least a byte of its record, so only a batch
# of sparse records reaches this limit.
MAX_CELLS = BATCH_BYTES

_T = TypeVar("_T")
# A cache for `Decoder.of`. Users call `decode_examples` for each batch, and making a decoder takes
# as long as decoding a batch.
_recent_decoders: "deque[tuple[pa.Schema, object, Decoder]]" = deque(maxlen=4)


class KindConflict(RowError):
    """A feature's kind differs from the schema's, or from an earlier record's."""


@lists_options({}, takes_mapping=True)
def decode_examples(
    records: Serialized,
    schema: OptionalSchema = None,
    **mapping: Unpack[MappingOptions],
) -> pa.RecordBatch:
    """Decodes serialized tf.Examples.

    Args:
      records: An Arrow binary array, or a list of bytes.
      schema: The Arrow schema to restore; other features are skipped. Without one, each
        feature is a `large_list` column, sorted by name, as in tfx-bsl.
      **mapping: The options that the records were encoded with: see `encode_examples`. A schema
        from `describe` has them already.
    """
    return Decoder.of(schema, mapping)(as_records(records))


@lists_options({}, takes_mapping=True)
def decode_sequence_examples(
    records: Serialized,
    schema: OptionalSchema = None,
    **mapping: Unpack[MappingOptions],
) -> pa.RecordBatch:
    """Decodes serialized tf.SequenceExamples.

    Args:
      records: An Arrow binary array, or a list of bytes.
      schema: The Arrow schema to restore. A list column is read from the context or from the
        feature lists, wherever the records have it. Without a schema, a context feature is a
        `large_list` column and a feature list a `large_list` of those.
      **mapping: As for `decode_examples`.
    """
    return Decoder.of(schema, mapping, sequences=True)(as_records(records))


class Decoder:
    """Decodes batches of records, all with the same schema and options.

    With `sequences`, the records are read as SequenceExamples. A `sliced` decoder is meant for
    `in_slices`: it raises TooManyRecords for a batch that turns out to have too many cells.
    """

    @classmethod
    def of(
        cls,
        schema: OptionalSchema,
        options: MappingOptions,
        sequences: bool = False,
        sliced: bool = False,
    ) -> "Decoder":
        """Returns a decoder for a user's schema and options.

        The schema's fields may carry options too, which apply where the user gives none.
        """
        if schema is None:
            return cls(None, ColumnMapping.of(options), sequences, sliced)
        schema, settings = as_arrow_schema(schema), (repr(options), sequences, sliced)
        for cached_schema, cached_settings, instance in _recent_decoders.copy():
            if settings == cached_settings and schema.equals(cached_schema, check_metadata=True):
                return instance
        encoding = Encoding.of(schema)
        row_schema, placed = as_rows(schema_of_records(schema)), encoding.sequence_example_columns
        instance = cls(
            row_schema, encoding.mapping(options), sequences or bool(placed), sliced, placed
        )
        _recent_decoders.appendleft((schema, settings, instance))
        return instance

    def __init__(
        self,
        schema: pa.Schema | None,
        mapping: ColumnMapping,
        sequences: bool = False,
        sliced: bool = False,
        placed: Collection[str] = (),  # the columns known to be feature lists, or known not to be
    ) -> None:
        self._mapping, self._sequences, self._sliced = mapping, sequences, sliced
        self._assembler, self._wanted = None, None
        self.row_cells = 1  # the cells that each record takes, as far as is known beforehand
        if schema is not None:
            unplaced = set(schema.names).difference(placed) if sequences else ()
            self._assembler = BatchAssembler(
                schema, checked_leaves(schema, mapping), mapping, unplaced
            )
            self._wanted, self.row_cells = self._assembler.wanted, self._assembler.row_cells
        elif mapping.columns is not None:
            names = [mapping.rename.get(name, name) for name in mapping.columns]
            self._wanted = [
                (name, is_list, Kind.NONE) for name in names for is_list in {False, sequences}
            ]
            self.row_cells = len(names)

    def __call__(self, records: Records) -> pa.RecordBatch:
        """Returns one row for each record."""
        found = self._features(records)
        if error := first_other_message(records):  # It would decode as a row of nulls.
            raise error
        if self._assembler is not None:
            return self._assembler.batch(found, len(records))
        return self._as_lists(found, len(records))

    def _features(self, records: Records) -> dict[Key, Feature]:
        return parse_present(records, self._wanted, self._sequences, self._sliced)

    def _as_lists(self, found: dict[Key, Feature], rows: int) -> pa.RecordBatch:
        """Returns each feature as a list column, sorted by name."""
        arrays = {key: as_list_array(feature) for key, feature in found.items()}
        if self._wanted is not None:
            if self._sequences:  # A name is in the context only if it has values there.
                arrays = {key: arrays[key] for key in found if found[key].first_row() is not None}
            nulls = pa.nulls(rows)
            for name, _, _ in self._wanted:
                if (name, True) not in arrays:
                    arrays.setdefault((name, False), nulls)
        column_of_feature = {feature: column for column, feature in self._mapping.rename.items()}
        context = {name for name, is_list in arrays if not is_list}
        named = ((column_name(*key, context), array) for key, array in arrays.items())
        columns = sorted(
            ((column_of_feature.get(name, name), array) for name, array in named),
            key=lambda column: column[0],
        )
        columns = [column for column in columns if column[0] not in self._mapping.exclude]
        schema = pa.schema([(name, array.type) for name, array in columns])
        return record_batch([array for _, array in columns], schema, rows)


def first_other_message(records: Records) -> RowError | None:
    """Returns an error for the first record that is plainly not an Example, or None.

    A SequenceExample counts as an Example. A record in which protobuf would find only unknown
    fields does not.
    """
    row = decoder.first_other_message(*byte_strings(records))
    return None if row is None else RowError(_NO_EXAMPLE, row, unit="record")


def as_list_array(feature: Feature) -> pa.Array:
    """Returns a feature as a large_list column, in the form that tfx-bsl gives.

    A row is null if its key is absent or has no kind. If no record gives a kind, the null type
    stands in for the list of values.
    """
    if feature.kind is Kind.NONE:
        array = pa.nulls(feature.cells.length)
    else:
        array = _large_list(feature.cells, feature.values)
    return array if feature.steps is None else _large_list(feature.steps, array)


def _large_list(level: Level, items: pa.Array) -> pa.Array:
    return list_array(pa.large_list(items.type), level.explicit_offsets(), items, level.present)


def parse(records: Records, wanted: list[Wanted] | None, sequences: bool) -> list[Feature]:
    """Returns the `wanted` features, even any that no record has.

    If `wanted` is None, it returns every feature that occurs.
    """
    found = parse_present(records, wanted, sequences)
    if wanted is None:
        return list(found.values())
    kinds = {(name, is_list): kind for name, is_list, kind in wanted}
    return [
        found.get(key) or absent_feature(*key, kind, len(records)) for key, kind in kinds.items()
    ]


def parse_present(
    records: Records, wanted: list[Wanted] | None, sequences: bool, sliced: bool = False
) -> dict[Key, Feature]:
    """Runs the decoder kernel, and returns the features that occur: the `wanted` ones, or all.

    The kernel's errors are raised as RowError. `sliced` is as for `Decoder`.
    """
    request, max_cells = None, MAX_CELLS if sliced else None
    if wanted is not None:
        request = [(name.encode(), is_list, int(kind)) for name, is_list, kind in wanted]
    try:
        columns = decoder.decode_records(
            *byte_strings(records), request, sequences, allocate, max_cells
        )
    except decoder.Malformed as error:
        row, *names = error.args
        reason = _NO_EXAMPLE
        if names:
            reason = (
                f"the feature name {names[0][:60]!r} is not UTF-8, so this is not a tf.Example.\n"
                "Read the records as plain ones."
            )
        raise RowError(reason, row, unit="record") from None
    except decoder.WrongKind as error:
        row, name, found, expected = error.args
        name = name.decode(errors="replace")
        declared = any(item[0] == name and item[2] for item in wanted or ())
        reason = f"it holds {Kind(found).label} values, but " + (
            f"the schema needs {Kind(expected).label}.\nCorrect the schema, or its cast."
            if declared
            else f"earlier records hold {Kind(expected).label}.\nLeave it out (columns, --columns)."
        )
        raise KindConflict(reason, row, f'feature "{name}"', "record") from None
    except decoder.HasFeatureLists as error:
        reason = (
            "it is a tf.SequenceExample, and its feature lists would be lost.\n"
            "Use decode_sequence_examples, or pass sequence_examples=True."
        )
        raise RowError(reason, error.args[0], unit="record") from None
    except decoder.TooManyFeatures as error:
        if sliced and len(records) > 1:
            raise TooManyRecords from None
        reason = (
            f"{error.args[1]:,} different feature names are too many to decode without a schema.\n"
            "Name the ones that you need (schema, columns)."
        )
        raise RowError(reason, error.args[0], unit="record") from None
    features = (_feature(*column) for column in columns)
    return {(item.name, item.steps is not None): item for item in features}


def _feature(
    name: bytes,
    kind_number: int,
    count: int,
    data: memoryview,
    byte_offsets: memoryview,
    levels: list[tuple[int, memoryview | None, memoryview | None]],
) -> Feature:
    """Returns one of the decoder kernel's columns as a Feature."""
    kind = Kind(kind_number)
    if count == 0:
        values = zeros(kind, 0)
    elif kind is Kind.BYTES:
        values = from_byte_strings(byte_offsets, data)
    else:
        values = pa.Array.from_buffers(kind.arrow_type, count, [None, pa.py_buffer(data)])
    *steps, cells = (
        Level(length)
        if offsets is None or present is None
        else Level(length, np.frombuffer(offsets, np.int64), np.frombuffer(present, np.bool_))
        for length, offsets, present in levels
    )
    return Feature(name.decode(), kind, values, cells, steps[0] if steps else None)


class TooManyRecords(Exception):
    """Asks `in_slices` for a smaller slice: these records cannot be decoded together.

    Each of them may be fine by itself.
    """


def parse_slice(records: Records, wanted: list[Wanted] | None) -> dict[Key, Feature]:
    """Does as `parse_present` inside `in_slices`, for records in which a feature's kind may vary.

    A decoded feature has one kind, so records that differ in that are parsed apart.
    """
    try:
        return parse_present(records, wanted, sequences=True, sliced=True)
    except KindConflict:
        if len(records) == 1:
            raise
        raise TooManyRecords from None


def in_slices(records: Records, work: Callable[[Records], _T], row_cells: int = 1) -> Iterator[_T]:
    """Yields the result of `work` on each slice of the records, in order.

    Every column has a cell in every row, so sparse records make far more cells than bytes.
    `row_cells` is the number of cells that each record is known to take. A slice is halved if
    `work` raises TooManyRecords. A RowError gets its row's number among all the records.
    """
    step = max(1, MAX_CELLS // max(1, row_cells))
    pending = [(start, records[start : start + step]) for start in range(0, len(records), step)]
    pending.reverse()
    while pending:
        start, chunk = pending.pop()
        try:
            yield work(chunk)
        except TooManyRecords:
            middle = len(chunk) // 2
            pending += [(start + middle, chunk[middle:]), (start, chunk[:middle])]
        except RowError as error:
            raise error.moved(start + error.row) from None
