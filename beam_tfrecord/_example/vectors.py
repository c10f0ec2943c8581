"""The cast "dense": Spark ML's vectors as lists of all their floats, and back.

Spark stores a vector as a struct. A dense one has the `type` 1 and only `values`. A sparse one has
the `type` 0, its `size`, and the `indices` and `values` of what is not zero.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow.arrays import (
    Indices,
    Mask,
    from_numbers,
    numbers,
    offsets_of,
    refuse_first,
    validity,
)
from beam_tfrecord._arrow.nested import is_plain_list, list_array, struct_array
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import BATCH_BYTES

from .mapping import DENSE, ColumnMapping

# HashingTF's default is 2^18, and 2^24 floats make a record of 64 MB.
MAX_VECTOR_SIZE = 1 << 24

_FIELDS = ["type", "size", "indices", "values"]
_MOST_FLOATS = BATCH_BYTES // 4


def is_vector(data_type: pa.DataType) -> bool:
    return (
        bool(pa.types.is_struct(data_type))
        and [field.name for field in data_type] == _FIELDS
        and all(pa.types.is_integer(data_type[index].type) for index in (0, 1))
        and all(is_plain_list(data_type[index].type) for index in (2, 3))
    )


def _numbers_or_zero(array: pa.Array) -> Indices:
    return numbers(array.cast(pa.int64()).fill_null(0))


def dense_lengths(vectors: pa.StructArray) -> Indices:
    """Returns the number of floats in each vector, and 0 for a null."""
    kinds, sizes, _, values = vectors.flatten()
    given = _numbers_or_zero(pc.list_value_length(values))
    return np.where(_numbers_or_zero(kinds) == 1, given, _numbers_or_zero(sizes))


def as_lists(vectors: pa.StructArray) -> pa.Array:
    """Returns the vectors as lists of float64. Raises BadValue if one is malformed or too long."""
    kinds, _, indices, values = vectors.flatten()
    lengths, is_dense = dense_lengths(vectors), _numbers_or_zero(kinds) == 1
    refuse_first(
        lengths > MAX_VECTOR_SIZE,
        None,
        lambda i: (
            f"its {lengths[i]:,} floats are over the limit of {MAX_VECTOR_SIZE:,}.\n"
            "Drop its cast, to keep it sparse."
        ),
    )
    counts = _numbers_or_zero(pc.list_value_length(values))
    index_counts = _numbers_or_zero(pc.list_value_length(indices))
    _refuse_malformed((lengths < 0) | (index_counts != np.where(is_dense, 0, counts)))
    rows = np.repeat(np.arange(len(vectors)), counts)
    positions = np.arange(len(rows)) - offsets_of(counts)[rows]
    positions[~is_dense[rows]] = numbers(indices.flatten().cast(pa.int64()).fill_null(-1))
    floats = values.flatten().cast(pa.float64())
    is_wrong = (positions < 0) | (positions >= lengths[rows])
    is_wrong[1:] |= (rows[1:] == rows[:-1]) & (positions[1:] <= positions[:-1])
    if (valid := validity(floats)) is not None:
        is_wrong |= ~valid
    _refuse_malformed(np.bincount(rows[is_wrong], minlength=len(vectors)) > 0)
    offsets = offsets_of(lengths)
    dense = np.zeros(offsets[-1])
    dense[offsets[rows] + positions] = numbers(floats)
    return list_array(pa.large_list(pa.float64()), offsets, from_numbers(dense), validity(vectors))


def _refuse_malformed(is_wrong: Mask) -> None:
    reason = "the vector's size, indices and values do not agree.\nCorrect it, or drop its cast."
    refuse_first(is_wrong, None, lambda _: reason)


def from_lists(
    vector_type: pa.DataType, offsets: Indices, floats: pa.Array, present: Mask | None
) -> pa.Array:
    """Returns lists of floats as dense vectors."""
    count, (kind, size, indices, values) = len(offsets) - 1, (field.type for field in vector_type)
    children = [
        pa.repeat(pa.scalar(1, kind), count),
        pa.nulls(count, size),
        pa.nulls(count, indices),
        list_array(values, offsets, floats.cast(values.value_type), present),
    ]
    return struct_array(vector_type, count, children, present)


def within_bounds(batch: Batch, mapping: ColumnMapping | None) -> Iterator[Batch]:
    """Yields the batch in slices that stay near `BATCH_BYTES` once their vectors are dense."""
    names = [name for name, cast in mapping.cast.items() if cast == DENSE] if mapping else ()
    if not names or len(batch) < 2:
        yield batch
        return
    floats = sum(
        _count_floats(column)
        for column_name, column in zip(batch.data.schema.names, batch.data.columns, strict=True)
        if any(name == column_name or name.startswith(f"{column_name}/") for name in names)
    )
    if floats <= 2 * _MOST_FLOATS:
        yield batch
        return
    step = max(1, len(batch) * _MOST_FLOATS // floats)
    for start in range(0, len(batch), step):
        yield from within_bounds(batch[start : start + step], mapping)


def _count_floats(array: pa.Array) -> int:
    """Returns how many floats the vectors anywhere inside an array have once they are dense."""
    if is_vector(array.type):
        return int(dense_lengths(array).clip(0).sum())
    if pa.types.is_struct(array.type):
        return sum(map(_count_floats, array.flatten()))
    return _count_floats(array.flatten()) if is_plain_list(array.type) else 0
