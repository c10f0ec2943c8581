"""Moves flat arrays between Arrow, NumPy and plain buffers, without copying."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray
from typing_extensions import Self

from beam_tfrecord._errors import BadValue, first_line

Indices: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]
BytesLike: TypeAlias = bytes | bytearray | memoryview | NDArray[np.generic] | pa.Buffer


class _Sliceable(Protocol):
    """A list, a NumPy array or an Arrow array."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> Self: ...


_T = TypeVar("_T")
_Items = TypeVar("_Items", bound=_Sliceable)

_FLOAT_IDS = {pa.float16().id, pa.float32().id, pa.float64().id}
_UNSIGNED_IDS = {pa.uint8().id, pa.uint16().id, pa.uint32().id, pa.uint64().id}

OFFSET_TYPES = {
    pa.string().id: np.int32,
    pa.binary().id: np.int32,
    pa.large_string().id: np.int64,
    pa.large_binary().id: np.int64,
}

# Buffers come from Arrow's pool, which reuses memory: getting a fresh page from the system takes
# longer than the kernels take to fill it.
allocate: Callable[[int], pa.Buffer] = pa.allocate_buffer


def writable(size: int) -> memoryview:
    """Returns `size` uninitialized bytes from Arrow's pool."""
    return memoryview(allocate(size)).cast("B")


def view(array: pa.Array, dtype: DTypeLike, buffer: int = 1, extra: int = 0) -> NDArray[Any]:
    """Returns one of the array's buffers as a NumPy array, with `extra` more items at its end.

    An offsets buffer needs `extra=1`. The item at a null's position is arbitrary.
    """
    dtype = np.dtype(dtype)
    if len(array) == 0:  # Its buffers may be missing.
        return np.zeros(extra, dtype)
    start = array.offset * dtype.itemsize
    items = np.frombuffer(array.buffers()[buffer], dtype, len(array) + extra, start)
    return items if items.flags.aligned else items.copy()


def numbers(array: pa.Array) -> NDArray[Any]:
    """Returns the values of an integer, float or time array. A null has an arbitrary value."""
    return view(array, _storage_dtype(array.type.id, array.type.bit_width))


@cache
def _storage_dtype(type_id: int, bits: int) -> np.dtype[np.generic]:
    letter = "f" if type_id in _FLOAT_IDS else "u" if type_id in _UNSIGNED_IDS else "i"
    return np.dtype(f"{letter}{bits // 8}")


def from_numbers(values: NDArray[Any]) -> pa.Array:
    """Returns a NumPy array of numbers or booleans as an Arrow array.

    `pa.array` does the same, but would import pandas.
    """
    if values.dtype == np.bool_:
        return pa.Array.from_buffers(pa.bool_(), len(values), [None, bitmap(values)])
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def from_byte_strings(offsets: BytesLike, data: BytesLike) -> pa.LargeBinaryArray:
    """Returns a large_binary array made of 64-bit offsets and the bytes that they point into."""
    ends, values = (
        item if isinstance(item, pa.Buffer) else pa.py_buffer(item) for item in (offsets, data)
    )
    return pa.Array.from_buffers(pa.large_binary(), ends.size // 8 - 1, [None, ends, values])


def byte_strings(array: pa.LargeBinaryArray) -> tuple[Indices, pa.Buffer]:
    """Returns the offsets and the bytes of a large_binary array."""
    data = array.buffers()[2]
    return view(array, np.int64, extra=1), pa.py_buffer(b"") if data is None else data


def validity(array: pa.Array) -> Mask | None:
    """Returns a mask of the items that are not null, or None if there are no nulls."""
    if array.null_count == 0:
        return None
    if pa.types.is_null(array.type):
        return np.zeros(len(array), np.bool_)
    skipped = array.offset % 8
    packed = np.frombuffer(array.buffers()[0], np.uint8, offset=array.offset // 8)
    bits = np.unpackbits(packed, count=skipped + len(array), bitorder="little")
    return bits[skipped:].view(np.bool_)


def bitmap(mask: Mask | None) -> pa.Buffer | None:
    """Returns a mask packed as an Arrow bitmap, or None for no mask."""
    return None if mask is None else pa.py_buffer(np.packbits(mask, bitorder="little"))


def both(first: Mask | None, second: Mask | None) -> Mask | None:
    """Returns the AND of two masks, where None stands for a mask that is all true."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


def widen(offsets: NDArray[Any]) -> Indices:
    """Returns the offsets as int64.

    Unlike `astype`, this copies into Arrow's pool, whose reused memory is faster to fill.
    """
    if offsets.dtype == np.int64:
        return offsets
    wide = np.frombuffer(allocate(8 * len(offsets)), np.int64)
    wide[:] = offsets
    return wide


@lru_cache(maxsize=1)
def unit_offsets(lists: int) -> Indices:
    """Returns the offsets 0, 1, 2, ... of lists that hold one item each.

    The result is cached and read-only, so that a batch's scalar columns can share it.
    """
    shared = np.arange(lists + 1, dtype=np.int64)
    shared.flags.writeable = False
    return shared


def offsets_of(lengths: NDArray[np.integer | np.bool_]) -> Indices:
    """Returns the offsets of lists with these lengths: [2, 0, 3] gives [0, 2, 2, 5]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def outermost_index(index: int, levels: Sequence[Indices]) -> int:
    """Returns the row that holds an item, given the offsets of its lists, outermost first."""
    for offsets in reversed(levels):
        index = int(np.searchsorted(offsets, index, side="right")) - 1
    return index


def refuse_first(bad: Mask, valid: Mask | None, reason: Callable[[int], str]) -> None:
    """Raises BadValue for the first item that is bad and not null."""
    if valid is not None:
        bad = bad & valid
    if bad.any():
        index = int(bad.argmax())
        raise BadValue(index, reason(index))


def convert_or_locate(
    items: _Items, convert: Callable[[_Items], _T], reason: Callable[[int, str], str]
) -> _T:
    """Returns `convert(items)`, or raises BadValue for the first item that makes it fail.

    Arrow does not say which item failed, so a binary search finds it. `reason` makes the message
    from that item's index and the original error's text.
    """
    failures = (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError, TypeError, ValueError)
    try:
        return convert(items)
    except failures as error:
        cause = first_line(error)
    good, bad = 0, len(items)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            convert(items[:middle])
            good = middle
        except failures as error:
            bad, cause = middle, first_line(error)
    raise BadValue(good, reason(good, cause))


def record_batch(columns: list[pa.Array], schema: pa.Schema, rows: int) -> pa.RecordBatch:
    """Returns a RecordBatch of these columns, which has `rows` rows even with no columns.

    `RecordBatch.from_arrays` would lose the row count in that case.
    """
    if columns:
        return pa.RecordBatch.from_arrays(columns, schema=schema)
    empty_rows = pa.Array.from_buffers(pa.struct([]), rows, [None], children=[])
    return pa.RecordBatch.from_struct_array(empty_rows).replace_schema_metadata(schema.metadata)


def take_rows(batch: pa.RecordBatch, rows: Indices) -> pa.RecordBatch:
    """Returns the rows at these positions, which must be in increasing order."""
    if len(rows) == 0 or rows[-1] - rows[0] + 1 == len(rows):
        return batch.slice(rows[0] if len(rows) else 0, len(rows))
    try:
        columns = [column.take(from_numbers(rows)) for column in batch.columns]
    except pa.ArrowNotImplementedError:  # Arrow has no `take` for view and run-end encoded types.
        stretches = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        columns = [
            pa.concat_arrays([column.slice(stretch[0], len(stretch)) for stretch in stretches])
            for column in batch.columns
        ]
    return record_batch(columns, batch.schema, len(rows))
