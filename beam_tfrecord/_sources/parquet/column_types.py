"""Finds the Parquet columns that are better read as another type than pyarrow would choose."""

from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from beam_tfrecord._arrow.arrays import OFFSET_TYPES, record_batch
from beam_tfrecord._arrow.common_types import widened, without_fixed_sizes

from .batch_sizes import LARGE_BYTES

# Each row group has its own dictionaries, so small groups are cheaper to join as plain strings.
_LEAST_DICTIONARY_ROWS = 1 << 13


def fixed_size_types(schema: pa.Schema, columns: Collection[str]) -> dict[str, pa.DataType]:
    """Returns the type of each of the `columns` that contains a fixed-size list."""
    return {
        name: data_type
        for name, data_type in zip(schema.names, schema.types, strict=True)
        if name in columns and without_fixed_sizes(data_type) != data_type
    }


def large_dictionaries(
    schema: pa.Schema, metadata: pq.FileMetaData, groups: Sequence[int], owners: Mapping[int, str]
) -> dict[str, pa.DataType]:
    """Returns the plain types of the columns whose dictionary is too large to repeat.

    pyarrow copies a dictionary into every batch. `owners` has the column of each leaf to read.
    """
    plain = {
        name: data_type.value_type
        for name, data_type in zip(schema.names, schema.types, strict=True)
        if pa.types.is_dictionary(data_type)
    }
    return {
        name: plain[name]
        for leaf, name in owners.items()
        if name in plain
        for group in map(metadata.row_group, groups)
        if group.column(leaf).total_uncompressed_size > LARGE_BYTES
    }


def quick_dictionaries(
    schema: pa.Schema, metadata: pq.FileMetaData, groups: Sequence[int], owners: Mapping[int, str]
) -> list[int]:
    """Returns the leaves of string columns that are read faster as dictionaries.

    pyarrow would have to hash every string that is stored outside the dictionary. Such a string
    takes over four bytes, so a chunk with at most four bytes per row has few of them.
    """
    strings = {field.name for field in schema if field.type.id in OFFSET_TYPES}
    quick = [leaf for leaf, name in owners.items() if name in strings]
    chosen = list(map(metadata.row_group, groups))
    small = sum(group.num_rows < _LEAST_DICTIONARY_ROWS for group in chosen)
    if small > 1 or small == len(chosen):  # A file's last row group is often small.
        return []
    for group in chosen:
        is_small = group.num_rows < _LEAST_DICTIONARY_ROWS
        most = LARGE_BYTES if is_small else min(4 * group.num_rows, LARGE_BYTES)
        quick = [leaf for leaf in quick if _is_mostly_indices(group.column(leaf), most)]
    return quick


def _is_mostly_indices(chunk: pq.ColumnChunkMetaData, most_bytes: int) -> bool:
    # pyarrow cannot read the delta encodings as a dictionary.
    is_delta = any(name.startswith("DELTA") for name in chunk.encodings)
    return not is_delta and bool(chunk.total_uncompressed_size <= most_bytes)


def null_bytes(data_type: pa.DataType) -> int:
    """Returns the bytes that a null of this type takes in memory. In the file it takes none."""
    null = pa.nulls(1, getattr(data_type, "storage_type", data_type))
    return sum(buffer.size for buffer in null.buffers() if buffer is not None)


def retyped(schema: pa.Schema, types: dict[str, pa.DataType]) -> pa.Schema:
    return pa.schema(field.with_type(types.get(field.name, field.type)) for field in schema)


def as_types(batch: pa.RecordBatch, types: dict[str, pa.DataType]) -> pa.RecordBatch:
    if not types:
        return batch
    schema = retyped(batch.schema, types)
    return record_batch(list(map(widened, batch.columns, schema.types)), schema, len(batch))
