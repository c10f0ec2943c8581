"""Helpers for batches of serialized records. A batch is one Arrow large_binary array.

In a TFRecord file, each record is framed by its length and two CRCs. A "framed" size or offset
counts those bytes too.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from beam_tfrecord._errors import DataError, first_line
from beam_tfrecord._kernels import framing, gathering

from .arrays import Indices, allocate, byte_strings, from_byte_strings, offsets_of, writable

Records: TypeAlias = pa.LargeBinaryArray

# Large enough to hide Python's cost for each batch, small enough to stay in the cache.
BATCH_BYTES = 8 << 20
FRAMING_BYTES = 16
# protobuf parses nothing larger. Writers enforce this limit, and readers use it by default.
MAX_RECORD_BYTES = 2**31 - 1

_LENGTH = np.dtype("<u4")
_EXPECTED = "Records must be bytes, in a list or an Arrow binary array"


def bytes_hint(value: object, otherwise: str) -> str:
    """Returns advice for a user who passed `value` in place of a record's bytes.

    Rows and whole batches have their own advice. Anything else gets `otherwise`.
    """
    if _is_rows(value):
        return "Encode the rows first (encode_examples, RecordBatchToExamples)."
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return "That is a whole batch. Pass each batch by itself (write_batch, decode_examples)."
    return otherwise


def is_data_frame(value: object) -> bool:
    """Returns whether this is a pandas DataFrame, without importing pandas to find out."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def _is_rows(value: object) -> bool:
    return isinstance(value, pa.RecordBatch | pa.Table) or is_data_frame(value)


def as_records(records: pa.Array | pa.ChunkedArray | Iterable[bytes]) -> Records:
    """Returns a user's records as one large_binary array. Raises DataError unless all are bytes."""
    if isinstance(records, bytes | bytearray | str) or _is_rows(records):
        raise DataError(f"{_EXPECTED}. {bytes_hint(records, 'Put a single record in a list.')}")
    items: Any = records
    try:
        if not isinstance(items, pa.Array | pa.ChunkedArray | list):
            items = list(items)
        array = _from_list(items) if isinstance(items, list) else items
        if array.type != pa.large_binary():
            array = array.cast(pa.large_binary())
    except (pa.ArrowException, TypeError) as error:
        first = items[0] if isinstance(items, list) else None
        advice = bytes_hint(first, "Serialize them first.")
        raise DataError(f"{_EXPECTED}: {first_line(error)}. {advice}") from None
    if array.null_count:
        raise DataError(f"{_EXPECTED}, and one is null. Leave it out.")
    return join(array.chunks) if isinstance(array, pa.ChunkedArray) else array


def _from_list(items: list[bytes]) -> Records:
    if str in set(map(type, items)):  # Arrow would pick an encoding for them.
        raise TypeError("one is a str")
    return pa.array(items, pa.large_binary())


def as_list(records: Records) -> list[bytes]:
    """Returns the records as a list of bytes.

    This is several times as fast as `to_pylist`, which makes an Arrow scalar of each record.
    """
    return list(records.to_numpy(zero_copy_only=False).tolist())


def join(batches: Sequence[Records]) -> Records:
    if len(batches) == 1:
        return batches[0]
    return pa.concat_arrays(batches) if batches else pa.array([], pa.large_binary())


def payload_bytes(records: Records) -> int:
    """Returns the total size of the records, without framing."""
    offsets, _ = byte_strings(records)
    return int(offsets[-1] - offsets[0])


def framed_offsets(records: Records) -> Indices:
    """Returns each record's offset in an uncompressed file of these records, then its size."""
    offsets, _ = byte_strings(records)
    ends: Indices = offsets - offsets[0] + np.arange(len(offsets)) * FRAMING_BYTES
    return ends


def framed_bytes(records: Records) -> int:
    """Returns the size that the records take in an uncompressed file."""
    return payload_bytes(records) + FRAMING_BYTES * len(records)


def framed(records: Records) -> memoryview:
    """Returns the bytes of an uncompressed file of these records."""
    target = writable(framed_bytes(records))
    framing.frame(*byte_strings(records), target)
    return target


def pack(records: Records) -> tuple[memoryview, memoryview]:
    """Returns the records' lengths, as uint32, and their bytes.

    `unpack` takes the two, concatenated. Unlike framed records, packed records need no copy after
    they are read.
    """
    offsets, data = byte_strings(records)
    lengths = np.diff(offsets).astype(_LENGTH)
    return lengths.data.cast("B"), memoryview(data).cast("B")[offsets[0] : offsets[-1]]


def unpack(packed: bytes | memoryview, count: int) -> Records:
    """Undoes `pack` for `count` records. The result shares the bytes of `packed`."""
    lengths = np.frombuffer(packed, _LENGTH, count)
    return from_byte_strings(offsets_of(lengths), memoryview(packed)[lengths.nbytes :])


def count_within(records: Records, limit: int) -> int:
    """Returns how many of the first records fit in `limit` framed bytes."""
    if framed_bytes(records) <= limit:
        return len(records)
    return max(0, int(np.searchsorted(framed_offsets(records), limit, side="right")) - 1)


def bounded(records: Records, limit: int = BATCH_BYTES) -> Iterator[Records]:
    """Yields non-empty slices of at most `limit` framed bytes. A larger record comes alone."""
    if framed_bytes(records) <= limit:
        yield from [records] if len(records) else []
        return
    offsets, start = framed_offsets(records), 0
    while start < len(records):
        fitting = int(np.searchsorted(offsets, offsets[start] + limit, side="right")) - 1
        end = max(start + 1, fitting)
        yield records[start:end]
        start = end


def gather(batches: Sequence[Records], picks: Indices) -> Records:
    """Returns the records at the indices `picks`, which count on through all the batches."""
    return gatherer(batches)(picks)


def gatherer(batches: Sequence[Records]) -> Callable[[Indices], Records]:
    """Returns `gather` bound to these batches, which is faster if it is called many times."""
    buffers = list(map(byte_strings, batches))
    return lambda picks: from_byte_strings(
        *gathering.gather(buffers, np.ascontiguousarray(picks, np.int64), allocate)
    )


def partition(batches: Sequence[Records], groups: Indices, count: int) -> list[Records]:
    """Returns the records of each of `count` groups, given each record's group number.

    Within a group, the records keep their order.
    """
    ordered = gather(batches, order_by_group(groups))
    starts = offsets_of(np.bincount(groups, minlength=count)).tolist()
    return [ordered[start:end] for start, end in pairwise(starts)]


def order_by_group(groups: Indices) -> Indices:
    """Returns the order that sorts items by group, and keeps their order within each."""
    narrow = groups.astype(np.min_scalar_type(groups.max(initial=0)))  # Radix sort needs few bits.
    return np.argsort(narrow, kind="stable")
