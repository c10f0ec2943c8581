"""A batch of records is one Arrow large_binary array."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from ._arrays import Indices, byte_strings, from_numbers
from ._errors import DataError, first_line

Records: TypeAlias = pa.LargeBinaryArray

# Large enough to hide Python's cost for each batch, small enough to stay in the cache.
BATCH_BYTES = 8 << 20
FRAMING_BYTES = 16
# protobuf parses nothing larger. The writers' limit, and the readers' default.
MAX_RECORD_BYTES = 2**31 - 1


def as_records(records: pa.Array | pa.ChunkedArray | Iterable[bytes]) -> Records:
    expected = "Records must be bytes, in a list or an Arrow binary array"
    if isinstance(records, bytes | bytearray | str):
        raise DataError(f"{expected}. Put a single record in a list.")
    try:
        array = records if isinstance(records, pa.Array | pa.ChunkedArray) else _from_list(records)
        if array.type != pa.large_binary():
            array = array.cast(pa.large_binary())
    except (pa.ArrowException, TypeError) as error:
        raise DataError(f"{expected}: {first_line(error)}. Serialize them first.") from None
    if array.null_count:
        raise DataError(f"{expected}, and one is null. Leave it out.")
    return join(array.chunks) if isinstance(array, pa.ChunkedArray) else array


def _from_list(records: Iterable[bytes]) -> Records:
    items = records if isinstance(records, list) else list(records)
    if str in set(map(type, items)):  # Arrow would pick an encoding for them.
        raise TypeError("one is a str")
    return pa.array(items, pa.large_binary())


def as_list(records: Records) -> list[bytes]:
    """Several times as fast as `to_pylist`, which makes an Arrow scalar of each."""
    return list(records.to_numpy(zero_copy_only=False).tolist())


def join(batches: Sequence[Records]) -> Records:
    if len(batches) == 1:
        return batches[0]
    return pa.concat_arrays(batches) if batches else pa.array([], pa.large_binary())


def compact(records: Records) -> Records:
    """A copy, without the rest of the array that it may be a slice of."""
    return pa.concat_arrays([records])


def payload_bytes(records: Records) -> int:
    offsets, _ = byte_strings(records)
    return int(offsets[-1] - offsets[0])


def framed_offsets(records: Records) -> Indices:
    """Where each record starts in a file of these alone, and where the last ends."""
    offsets, _ = byte_strings(records)
    ends: Indices = offsets - offsets[0] + np.arange(len(offsets)) * FRAMING_BYTES
    return ends


def framed_bytes(records: Records) -> int:
    return payload_bytes(records) + FRAMING_BYTES * len(records)


def count_within(records: Records, limit: int) -> int:
    """How many of the first records fit in `limit` framed bytes."""
    if framed_bytes(records) <= limit:
        return len(records)
    return max(0, int(np.searchsorted(framed_offsets(records), limit, side="right")) - 1)


def bounded(records: Records, limit: int = BATCH_BYTES) -> Iterator[Records]:
    """Slices of at most `limit` bytes or of one record, and none that is empty."""
    if framed_bytes(records) <= limit:
        yield from [records] if len(records) else []
        return
    offsets, start = framed_offsets(records), 0
    while start < len(records):
        fitting = int(np.searchsorted(offsets, offsets[start] + limit, side="right")) - 1
        end = max(start + 1, fitting)
        yield records[start:end]
        start = end


def partition(records: Records, groups: Indices, count: int) -> list[Records]:
    """The records of each group, in their order."""
    narrow = groups.astype(np.min_scalar_type(count))  # NumPy sorts small integers by radix.
    ordered = records.take(from_numbers(np.argsort(narrow, kind="stable")))
    sizes = np.bincount(groups, minlength=count).tolist()
    return [ordered[end - size : end] for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
