"""The cast "raw": each list of numbers as one bytes value, little-endian, and back."""

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import (
    Indices,
    Mask,
    byte_strings,
    from_byte_strings,
    from_numbers,
    numbers,
    offsets_of,
    refuse_first,
)
from beam_tfrecord._errors import BadValue

from .features import Level
from .mapping import Fill


def holds_raw_numbers(data_type: pa.DataType) -> bool:
    """Returns whether items of this type can be cast to "raw"."""
    types = pa.types
    tests = (types.is_integer, types.is_floating, types.is_boolean, types.is_null)
    return any(test(data_type) for test in tests)


def _stored_type(data_type: pa.DataType) -> pa.DataType:
    """Returns the type to store items as. A boolean takes a byte, as in NumPy and TensorFlow."""
    is_number = pa.types.is_integer(data_type) or pa.types.is_floating(data_type)
    return data_type if is_number else pa.uint8()


def raw_numbers(items: pa.Array) -> pa.Array:
    """Returns the items in the type that they are stored as."""
    return items.cast(_stored_type(items.type))


def filled(values: pa.Array, valid: Mask, fill: Fill) -> pa.Array:
    """Returns raw numbers with `fill` wherever they are not valid.

    Raises BadValue if `fill` does not fit the numbers' type.
    """
    stored, fill = numbers(values), 0 if fill == "zero" else fill
    with np.errstate(over="ignore"):
        narrow = np.array(fill).astype(stored.dtype)
    if narrow.item() != fill and (stored.dtype.kind != "f" or np.isinf(narrow)):
        raise BadValue(
            int(valid.argmin()), f"the fill {fill!r} does not fit {values.type}.\nChoose another."
        )
    return from_numbers(np.where(valid, stored, narrow))


def packed(values: pa.Array, offsets: Indices) -> pa.LargeBinaryArray:
    """Returns one bytes value for each of the lists that `offsets` cuts the numbers into."""
    stored = numbers(values)
    little = stored.astype(stored.dtype.newbyteorder("<"), copy=False)
    return from_byte_strings(offsets * stored.itemsize, little.view(np.uint8))


def unpacked(values: pa.Array, cells: Level, data_type: pa.DataType) -> tuple[pa.Array, Level]:
    """Undoes `packed`: returns the numbers and their lists. Raises BadValue for a wrong cell."""
    if (index := cells.first_not_single()) is not None:
        raise BadValue(index, 'it is not one bytes value, as the cast "raw" gives.\nDrop its cast.')
    dtype = numbers(pa.nulls(0, _stored_type(data_type))).dtype
    offsets, data = byte_strings(values)
    counts, rest = np.divmod(np.diff(offsets[cells.explicit_offsets()]), dtype.itemsize)
    refuse_first(
        rest != 0,
        None,
        lambda _: f"its bytes are not whole {data_type} values.\nCorrect the schema.",
    )
    stored = np.frombuffer(data[offsets[0] : offsets[-1]], dtype.newbyteorder("<"))
    aligned = np.require(stored, dtype, "A")
    return from_numbers(aligned), Level(cells.length, offsets_of(counts), cells.present)
