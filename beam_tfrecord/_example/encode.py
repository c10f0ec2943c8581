"""Encodes Arrow rows as tf.Example and tf.SequenceExample records."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from typing_extensions import Unpack

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import (
    BytesLike,
    Indices,
    Mask,
    allocate,
    byte_strings,
    from_byte_strings,
    numbers,
)
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import Records, is_data_frame, join
from beam_tfrecord._arrow.sizes import batches_of
from beam_tfrecord._errors import DataError, OptionError, RowError, first_line
from beam_tfrecord._kernels import encoder
from beam_tfrecord._options import lists_options

from .features import Feature, Kind
from .field_metadata import FeatureWatch, with_carried
from .flatten import features_of
from .frames import from_data_frame
from .leaves import Leaf, check_named_columns, column_paths, leaves_of
from .mapping import ColumnMapping, MappingOptions
from .notices import idle_options, warn_once

Tabular: TypeAlias = Any  # whatever `as_arrow` takes
Names: TypeAlias = Any  # a Sequence[str], but Beam 2.59 would refuse a list for that hint
OnFeatures: TypeAlias = Callable[[list[Feature]], None]  # called with each chunk's features
# A feature as encoder.pyx takes it.
_KernelFeature: TypeAlias = tuple[
    bytes,  # name
    int,  # kind
    BytesLike,  # values
    Indices | None,  # byte offsets
    NDArray[np.uint32] | None,  # picks
    Indices | None,  # offsets
    Mask | None,  # present
    Indices | None,  # steps
    bool,  # keep_nulls
]

# A cache for `checked_leaves`. Most batches repeat a schema, and finding the leaves of a wide
# schema takes longer than encoding the batch.
_recent_leaves: deque[tuple[pa.Schema, object, list[Leaf]]] = deque(maxlen=4)


@lists_options({}, takes_mapping=True)
def encode_examples(batch: Tabular, **mapping: Unpack[MappingOptions]) -> Records:
    """Encodes each row of a table as a serialized tf.Example.

    Args:
      batch: The rows: a RecordBatch, Table, RecordBatchReader or pandas DataFrame, or anything
        with Arrow's PyCapsule interface, such as a Polars frame or a DuckDB relation.
      **mapping: `columns`, `rename`, `cast` and the other options that docs/mapping.md describes.
        Columns that were decoded need none to become the same records again.

    Returns:
      An Arrow large_binary array, with one record for each row.
    """
    return _encode_and_check(batch, ColumnMapping.of(mapping))


@lists_options({}, takes_mapping=True)
def encode_sequence_examples(
    batch: Tabular, sequence_columns: Names, **mapping: Unpack[MappingOptions]
) -> Records:
    """Encodes each row as a serialized tf.SequenceExample.

    Args:
      batch: The rows, as for `encode_examples`.
      sequence_columns: The list columns that become feature lists, with a step for each item.
        The other columns are the context.
      **mapping: As for `encode_examples`.
    """
    if not sequence_columns:
        raise OptionError("sequence_columns is empty. Name a list column, or use encode_examples.")
    return _encode_and_check(batch, ColumnMapping.of(mapping, sequence_columns))


def _encode_and_check(batch: Tabular, mapping: ColumnMapping) -> Records:
    """Encodes a table that is not part of a job, and refuses ids that float32 would round."""
    rows = as_arrow(batch, mapping)
    # All calls share a scope, so that a loop over batches warns only once.
    mapping, watch = replace(with_carried(mapping, rows.schema), warning_scope=""), FeatureWatch()
    records = encode(rows, mapping, on_features=watch)
    watch.rounding.refuse()
    return records


def encode(
    batch: Tabular,
    mapping: ColumnMapping,
    leaves: list[Leaf] | None = None,
    on_features: OnFeatures | None = None,
) -> Records:
    """Returns one record for each row.

    A caller that has the result of `leaves_to_encode` may pass it as `leaves`.
    """
    rows = as_arrow(batch, mapping)
    if leaves is None:
        leaves = leaves_to_encode(rows.schema, mapping)
    encoded, start = [], 0
    for chunk in batches_of(rows):
        try:
            features = flatten(chunk, leaves, mapping)
            features.sort(key=lambda feature: feature.name.encode())
            encoded.append(serialize(features, len(chunk)))
            if on_features:
                on_features(features)
        except RowError as error:
            raise error.moved(start + error.row) from None
        start += len(chunk)
    return join(encoded)


def encode_batch(
    batch: Batch, mapping: ColumnMapping, on_features: OnFeatures | None = None
) -> Records:
    """Encodes a source's batch. Errors name its file, and the row's number there."""
    with batch.locating_errors():
        leaves = leaves_to_encode(batch.data.schema, mapping, batch.absent_columns)
        return encode(batch.data, mapping, leaves, on_features)


def leaves_to_encode(
    schema: pa.Schema, mapping: ColumnMapping, absent_columns: Sequence[str] = ()
) -> list[Leaf]:
    """Returns the `checked_leaves`, and warns of options that have no effect on them."""
    leaves = checked_leaves(schema, mapping, absent_columns)
    for message in idle_options(mapping, leaves, absent_columns):
        warn_once(message, mapping.warning_scope)
    return leaves


def checked_leaves(
    schema: pa.Schema, mapping: ColumnMapping, absent_columns: Sequence[str] = ()
) -> list[Leaf]:
    """Returns the leaves to encode, after checking that the options name real columns.

    The options may also name `absent_columns`, which other files of the data set have.
    """
    # The mapping is compared as text, because `==` would take a fill value of 1 for 1.0.
    options = repr(mapping), tuple(absent_columns)
    for cached_schema, cached_options, leaves in _recent_leaves.copy():
        if options == cached_options and schema.equals(cached_schema, check_metadata=True):
            return list(leaves)
    if any(mapping.named_columns()):
        check_named_columns(mapping, dict.fromkeys([*column_paths(schema), *absent_columns]))
    leaves = leaves_of(schema, mapping)
    _recent_leaves.appendleft((schema, options, leaves))
    return list(leaves)


def flatten(batch: pa.RecordBatch, leaves: Iterable[Leaf], mapping: ColumnMapping) -> list[Feature]:
    """Returns the features that these leaves of the batch become."""
    features, rows = [], len(batch)
    for leaf in leaves:
        column, column_mapping = batch.column(leaf.route[0]), mapping.of_column(leaf.paths[0])
        # Most columns of a sparse batch are all null, and then add nothing to any record.
        may_be_skipped = not (leaf.is_sequence or leaf.shape) and leaf.null_fill is None
        if column.null_count < rows or column_mapping.nulls != "omit" or not may_be_skipped:
            features += features_of(column, leaf, column_mapping)
    return features


def serialize(features: list[Feature], rows: int) -> Records:
    """Returns one record for each row, with the features in the order given."""
    context = [_for_kernel(feature) for feature in features if feature.steps is None]
    lists = [_for_kernel(feature) for feature in features if feature.steps is not None]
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
    columns = [_for_kernel(feature) for feature in features]
    return from_byte_strings(*encoder.join_features(rows, columns, allocate))


def _for_kernel(feature: Feature) -> _KernelFeature:
    values: BytesLike = b""
    byte_offsets = None
    if feature.kind is Kind.BYTES:
        byte_offsets, values = byte_strings(feature.values)
    elif feature.kind is not Kind.NONE:
        values = numbers(feature.values).data
    steps = None if feature.steps is None else feature.steps.explicit_offsets()
    name, offsets, present = feature.name.encode(), feature.cells.offsets, feature.rows.present
    kind, picks = feature.kind, feature.picks
    return name, kind, values, byte_offsets, picks, offsets, present, steps, feature.keep_nulls


def is_tabular(value: object) -> bool:
    """Returns whether this is a table of any library, which `as_arrow` can take."""
    return (
        isinstance(value, pa.RecordBatch | pa.Table | pa.RecordBatchReader)
        or is_data_frame(value)
        or hasattr(value, "__arrow_c_stream__")
        or hasattr(value, "__arrow_c_array__")
    )


def as_arrow(batch: Tabular, mapping: ColumnMapping) -> pa.RecordBatch | pa.Table:
    """Converts another library's table, or a stream of batches, to Arrow rows."""
    if isinstance(batch, pa.RecordBatch | pa.Table):
        return batch
    if isinstance(batch, pa.RecordBatchReader):
        return batch.read_all()
    if is_data_frame(batch):
        return from_data_frame(batch, mapping)
    name = f"{type(batch).__module__}.{type(batch).__name__}".removeprefix("builtins.")
    if not is_tabular(batch):
        raise DataError(
            "Expected a RecordBatch, Table or DataFrame, or anything with Arrow's PyCapsule "
            f"interface, not {name}.\n"
            "For dicts, use pyarrow.Table.from_pylist, or in a pipeline RowsToRecordBatches."
        )
    if not compat.HAS_CAPSULES:
        raise DataError(
            f"pyarrow {pa.__version__} cannot take this {name} as a table.\n"
            "Convert it to a pyarrow Table first, or install pyarrow 14 or later."
        )
    try:
        return pa.table(batch)
    except (pa.ArrowException, ValueError) as error:
        raise DataError(
            f"pyarrow {pa.__version__} cannot take this {name} as a table: {first_line(error)}.\n"
            "Pass named columns of types that this pyarrow has."
        ) from None
