"""Encodes Arrow rows as tf.Example and tf.SequenceExample records."""

import datetime
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import pyarrow as pa
from typing_extensions import Unpack

from beam_tfrecord._arrow.arrays import (
    allocate,
    byte_strings,
    from_byte_strings,
    numbers,
    record_batch,
)
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import Records, is_data_frame, join
from beam_tfrecord._arrow.sizing import (
    batches_of,
)
from beam_tfrecord._errors import DataError, OptionError, RowError, first_line
from beam_tfrecord._kernels import encoder

from .features import Feature, Kind
from .flatten import features_of
from .leaves import Leaf, check_named_columns, column_paths, leaves_of
from .mapping import ColumnMapping, MappingOptions

Tabular: TypeAlias = Any  # a pyarrow RecordBatch or Table, or a pandas DataFrame


def encode_examples(batch: Tabular, **mapping: Unpack[MappingOptions]) -> Records:
    """Encodes each row of a RecordBatch, Table or DataFrame as a serialized tf.Example.

    Args:
      batch: The rows.
      **mapping: `columns`, `rename`, `cast`, `nulls`, `empty_lists`, `null_items`, `time_unit`
        and `uint64`, as docs/mapping.md describes them.

    Returns:
      An Arrow large_binary array, with one record for each row.
    """
    return encode(batch, ColumnMapping.of(mapping))


def encode_sequence_examples(
    batch: Tabular, sequence_columns: Sequence[str], **mapping: Unpack[MappingOptions]
) -> Records:
    """Encodes each row as a serialized tf.SequenceExample.

    Args:
      batch: The rows, as a RecordBatch, Table or DataFrame.
      sequence_columns: The list columns that become feature lists, with a step for each item.
        The other columns are the context.
      **mapping: As for `encode_examples`.
    """
    if not sequence_columns:
        raise OptionError("sequence_columns is empty. Name a list column, or use encode_examples.")
    return encode(batch, ColumnMapping.of(mapping, sequence_columns))


def encode(batch: Tabular, mapping: ColumnMapping, leaves: list[Leaf] | None = None) -> Records:
    """Returns one record for each row. A caller that has the `checked_leaves` may pass them."""
    rows = as_arrow(batch, mapping)
    if leaves is None:
        leaves = checked_leaves(rows.schema, mapping)
    encoded, start = [], 0
    for chunk in batches_of(rows):
        try:
            features = flatten(chunk, leaves, mapping)
            features.sort(key=lambda feature: feature.name.encode())
            encoded.append(serialize(features, len(chunk)))
        except RowError as error:
            raise error.moved(start + error.row) from None
        start += len(chunk)
    return join(encoded)


def encode_batch(batch: Batch, mapping: ColumnMapping) -> Records:
    """Encodes a source's batch. Errors name its file, and the row's number there."""
    with batch.locating_errors():
        leaves = checked_leaves(batch.data.schema, mapping, batch.absent_columns)
        return encode(batch.data, mapping, leaves)


def checked_leaves(
    schema: pa.Schema, mapping: ColumnMapping, absent_columns: Sequence[str] = ()
) -> list[Leaf]:
    """Returns the leaves to encode, after checking that the options name real columns.

    The options may also name `absent_columns`, which other files of the data set have.
    """
    if any(mapping.named_columns()):
        check_named_columns(mapping, dict.fromkeys([*column_paths(schema), *absent_columns]))
    return leaves_of(schema, mapping)


def flatten(batch: pa.RecordBatch, leaves: Iterable[Leaf], mapping: ColumnMapping) -> list[Feature]:
    """Returns the features that these leaves of the batch become."""
    return [
        feature
        for leaf in leaves
        for feature in features_of(batch.column(leaf.route[0]), leaf, mapping)
    ]


def serialize(features: list[Feature], rows: int) -> Records:
    """Returns one record for each row, with the features in the order given."""
    context = [_for_kernel(item) for item in features if item.steps is None]
    lists = [_for_kernel(item) for item in features if item.steps is not None]
    try:
        return from_byte_strings(*encoder.encode_records(rows, context, lists, allocate))
    except encoder.RecordTooLarge as error:
        row, size = error.args
        raise RowError(
            f"its Example takes {size:,} bytes, and protobuf allows under 2 GiB.\n"
            "Split the row, or leave a column out (columns, --columns).",
            row,
        ) from None


def serialize_bare(features: list[Feature], rows: int) -> Records:
    """Returns each row's tf.train.Feature messages, joined, with no names or Example around them.

    Each feature's `cells` must have explicit offsets.
    """
    columns = [_for_kernel(item) for item in features]
    return from_byte_strings(*encoder.join_features(rows, columns, allocate))


def _for_kernel(feature: Feature) -> tuple[bytes, int, Any, Any, Any, Any, Any, bool]:
    byte_offsets, values = None, b""
    if feature.kind is Kind.BYTES:
        byte_offsets, values = byte_strings(feature.values)
    elif feature.kind is not Kind.NONE:
        values = numbers(feature.values).data  # type: ignore[assignment]
    steps = None if feature.steps is None else feature.steps.explicit_offsets()
    name, offsets, present = feature.name.encode(), feature.cells.offsets, feature.rows.present
    return name, feature.kind, values, byte_offsets, offsets, present, steps, feature.keep_nulls


def as_arrow(batch: Tabular, mapping: ColumnMapping) -> pa.RecordBatch | pa.Table:
    """Converts a DataFrame, with its named index levels, to Arrow. Arrow rows are left as is."""
    if isinstance(batch, pa.RecordBatch | pa.Table):
        return batch
    if not is_data_frame(batch):
        raise DataError(
            f"Expected a RecordBatch, Table or DataFrame, not {type(batch).__name__}.\n"
            "For dicts, use pyarrow.Table.from_pylist, or in a pipeline RowsToRecordBatches."
        )
    named = [(str(name), column) for name, column in batch.items()]
    for level, name in enumerate(batch.index.names):
        if name is not None and name not in batch.columns:
            named.append((str(name), batch.index.get_level_values(level)))
    if mapping.columns is not None:
        # A column that is not selected becomes nulls, so that it need not be convertible. Its name
        # stays, so that an error about a misspelt name can suggest it.
        named = [
            (name, column if _is_selected(name, mapping.columns) else None)
            for name, column in named
        ]
    columns = [
        pa.nulls(len(batch)) if column is None else _from_pandas(name, column)
        for name, column in named
    ]
    if not columns:
        return record_batch([], pa.schema([]), len(batch))
    return pa.Table.from_arrays(columns, [name for name, _ in named])


def _is_selected(name: str, columns: Sequence[str]) -> bool:
    return any(wanted == name or wanted.startswith(f"{name}/") for wanted in columns)


def _from_pandas(name: str, column: Any) -> pa.Array | pa.ChunkedArray:
    try:
        array = pa.array(column, from_pandas=True)
        # Arrow goes by the first value, and would drop the later ones' time of day.
        times = {datetime.datetime, sys.modules["pandas"].Timestamp}
        if pa.types.is_date(array.type) and not times.isdisjoint(map(type, column)):
            raise TypeError("it mixes dates and datetimes")
        return array
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise DataError(
            f'column "{name}": {first_line(error)}.\nGive it one type, or leave it out (columns).'
        ) from None
