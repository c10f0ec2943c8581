"""Estimates the size of a batch of rows, and cuts large batches into smaller ones."""

from collections.abc import Iterator

import pyarrow as pa

from .arrays import record_batch
from .origin import Batch
from .records import BATCH_BYTES

# The tags and lengths around a feature's name and values.
FEATURE_OVERHEAD_BYTES = 10


def batches_of(rows: pa.RecordBatch | pa.Table) -> list[pa.RecordBatch]:
    """Returns the rows as a list of batches, keeping the row count of a table with no columns."""
    if isinstance(rows, pa.RecordBatch):
        return [rows]
    return rows.to_batches() if rows.num_columns else [record_batch([], rows.schema, len(rows))]


def estimated_bytes(batch: pa.RecordBatch) -> int:
    """Returns roughly the size of the batch in memory or as Examples, whichever is larger."""
    keys = sum(len(name) + FEATURE_OVERHEAD_BYTES for name in batch.schema.names)
    size = 0
    for column in batch.columns:
        if pa.types.is_dictionary(column.type):
            size += len(column) * _array_bytes(column.dictionary) // max(1, len(column.dictionary))
        else:
            size += _array_bytes(column)
    return max(size, keys * len(batch) + size // 4)


def _array_bytes(array: pa.Array) -> int:
    try:
        return int(array.nbytes)
    except pa.ArrowException:  # `nbytes` does not support the view types.
        return int(array.get_total_buffer_size())


def bounded_batches(batch: Batch) -> Iterator[Batch]:
    """Yields the rows in slices near BATCH_BYTES, so that a huge batch needs little memory."""
    pieces = estimated_bytes(batch.data) // (2 * BATCH_BYTES) * 2 or 1
    step = max(1, -(-len(batch) // pieces))
    for start in range(0, len(batch), step):
        yield batch[start : start + step] if step < len(batch) else batch
