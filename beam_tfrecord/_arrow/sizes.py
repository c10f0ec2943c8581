"""Estimates the size of a batch of rows, cuts large batches, and joins small batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa

from beam_tfrecord._kernels import decoder

from . import compat
from .arrays import OFFSET_TYPES, byte_strings, numbers, record_batch, validity, view
from .nested import flat_parts
from .origin import Batch
from .records import BATCH_BYTES, Records

# The tags and lengths around a feature's name and values.
FEATURE_OVERHEAD_BYTES = 10
# Each column of a batch has a fixed cost, so a wide table's batches may be larger, up to a limit.
_BYTES_PER_COLUMN = 16 << 10
_WIDE_BATCH_BYTES = 4 * BATCH_BYTES
_SHORT_BYTES = 32

_T = TypeVar("_T")

# A batch is small up to these limits. Above either, copying it costs more than joining saves.
_SMALL_ROWS = 2048
_SMALL_BYTES = BATCH_BYTES // 8
# A cluster of small batches ends once it reaches this multiple of either limit.
_CLUSTER_FACTOR = 4


def batches_of(rows: pa.RecordBatch | pa.Table) -> list[pa.RecordBatch]:
    """Returns the rows as a list of batches, keeping the row count of a table with no columns."""
    if isinstance(rows, pa.RecordBatch):
        return [rows]
    return rows.to_batches() if rows.num_columns else [record_batch([], rows.schema, len(rows))]


def batch_bytes(columns: int) -> int:
    """Returns the `estimated_bytes` to aim for, in a batch with this many columns."""
    return max(BATCH_BYTES, _bytes_for_columns(columns))


def decoding_bytes(records: Records, usual: int = BATCH_BYTES) -> int:
    """Returns the batch size to decode such Examples in: `usual`, or more if they are wide.

    Only the first record is looked at.
    """
    return max(usual, _bytes_for_columns(decoder.count_features(*byte_strings(records[:1]))))


def _bytes_for_columns(columns: int) -> int:
    """Returns the size at which a batch is worth the fixed cost of this many columns."""
    return min(columns * _BYTES_PER_COLUMN, _WIDE_BATCH_BYTES)


def key_bytes(names: Sequence[str]) -> int:
    """Returns what the names of these columns add to each Example."""
    return sum(map(len, names)) + FEATURE_OVERHEAD_BYTES * len(names)


def estimated_bytes(batch: pa.RecordBatch) -> int:
    """Returns roughly the size of the batch in memory or as Examples, whichever is larger.

    Every cell counts, even a null, so a bound on this also bounds the cells.
    """
    rows, schema, size = len(batch), batch.schema, 0
    for index, data_type in enumerate(schema.types):
        if pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
            size += rows * data_type.bit_width // 8
        else:
            size += array_bytes(batch.column(index))
    return max(size, key_bytes(schema.names) * rows + size // 4)


def array_bytes(array: pa.Array) -> int:
    """Returns the size of an array's values. A dictionary's entry counts each time it is used."""
    return sum(map(_flat_bytes, flat_parts(array)))


def _flat_bytes(array: pa.Array) -> int:
    data_type = array.type
    if offset_type := OFFSET_TYPES.get(data_type.id):
        offsets = view(array, offset_type, extra=1)
        return int(offsets[-1] - offsets[0]) + offsets.nbytes
    if pa.types.is_dictionary(data_type):
        return _dictionary_bytes(array)
    if compat.is_binary_view(data_type):  # A view takes 16 bytes, and starts with the length.
        lengths, valid = view(array, "V16").view(np.int32)[::4], validity(array)
        return int((lengths if valid is None else lengths[valid]).sum()) + 16 * len(array)
    if compat.is_run_end_encoded(data_type):
        return len(array) * array_bytes(array.values) // max(1, len(array.values))
    try:
        return int(array.nbytes)
    except pa.ArrowException:  # A union of views.
        return 16 * len(array)


def _dictionary_bytes(array: pa.Array) -> int:
    entries = array.dictionary
    offset_type = OFFSET_TYPES.get(entries.type.id)
    if offset_type is None or not len(entries):
        return len(array) * array_bytes(entries) // max(1, len(entries))
    offsets = view(entries, offset_type, extra=1)
    lengths = offsets[1:] - offsets[:-1]
    if (longest := int(lengths.max())) <= _SHORT_BYTES:  # Looking each value up is not worth it.
        return (longest + offsets.itemsize) * len(array)
    used = lengths.take(numbers(array.indices.drop_null()).astype(np.int64), mode="clip")
    return int(used.sum()) + offsets.itemsize * len(array)


def bounded_batches(batch: Batch) -> Iterator[Batch]:
    """Yields the rows in slices near `batch_bytes`, so that a huge batch needs little memory."""
    slice_count = estimated_bytes(batch.data) // (2 * batch_bytes(batch.data.num_columns)) * 2
    if not slice_count or len(batch) < 2:
        yield from [batch] if len(batch) else []
        return
    step = -(-len(batch) // slice_count)
    for start in range(0, len(batch), step):
        # The large rows may all lie in one slice.
        yield from bounded_batches(batch[start : start + step])


def cluster_small_batches(
    items: Iterable[_T], rows_of: Callable[[_T], pa.RecordBatch | Records]
) -> Iterator[list[_T]]:
    """Yields the items in order, in lists: neighbouring small batches together, others alone.

    `rows_of` gives an item's batch. A batch of serialized records never counts as small.
    """
    cluster: list[_T] = []
    rows = size = 0
    for item in items:
        batch = rows_of(item)
        has_few = isinstance(batch, pa.RecordBatch) and len(batch) <= _SMALL_ROWS
        is_small = has_few and (item_size := batch.get_total_buffer_size()) <= _SMALL_BYTES
        if is_small:
            cluster.append(item)
            rows, size = rows + len(batch), size + item_size
            if rows < _CLUSTER_FACTOR * _SMALL_ROWS and size < _CLUSTER_FACTOR * _SMALL_BYTES:
                continue
        if cluster:
            yield cluster
            cluster, rows, size = [], 0, 0
        if not is_small:
            yield [item]
    if cluster:
        yield cluster


def joined(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch | None:
    """Returns the batches as a single batch, or None if they should stay as they are.

    They stay if there are fewer than two, if they have no columns, if Arrow cannot join them, or if
    the result would be too large.
    """
    if len(batches) < 2 or not batches[0].num_columns:
        return None
    try:
        whole, *rest = pa.Table.from_batches(batches).combine_chunks().to_batches()
    except pa.ArrowException:  # The schemas differ, or dictionaries have too many entries in all.
        return None
    return None if rest or estimated_bytes(whole) > 2 * batch_bytes(whole.num_columns) else whole
