"""Decodes a chunk of records, and cuts its features into batches of NumPy arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tfrecord._arrow.arrays import (
    Indices,
    Mask,
    byte_strings,
    from_byte_strings,
    numbers,
    offsets_of,
)
from beam_tfrecord._arrow.records import Records, gather
from beam_tfrecord._errors import BadValue, RowError
from beam_tfrecord._example import raw
from beam_tfrecord._example.decode import first_other_message, parse
from beam_tfrecord._example.features import Feature, Level

from .forms import Form

Arrays: TypeAlias = dict[str, Any]
_Cut: TypeAlias = Callable[[int, int], list[Any]]  # gives a feature's arrays for some rows


class ByteStrings:
    """Strings in the shape of a NumPy array. `tolist()`, `np.asarray` and indexing give `bytes`.

    Attributes:
      data: The bytes that `offsets` point into, as uint8.
      offsets: Where each string starts, in row-major order, and where the last ends.
      shape: The array's shape.
    """

    __slots__ = ("data", "offsets", "shape")

    def __init__(self, data: NDArray[np.uint8], offsets: Indices, shape: tuple[int, ...]) -> None:
        self.data, self.offsets, self.shape = data, offsets, shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        """Returns a run of rows as `ByteStrings`, and anything else as NumPy would."""
        if isinstance(key, slice) and key.step is None:
            rows, width = range(len(self))[key], math.prod(self.shape[1:])
            offsets = self.offsets[rows.start * width : (rows.start + len(rows)) * width + 1]
            return ByteStrings(self.data, offsets, (len(rows), *self.shape[1:]))
        if isinstance(key, int | np.integer):
            row = range(len(self))[key]
            return np.asarray(self[row : row + 1])[0]
        return np.asarray(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def to_arrow(self) -> pa.LargeBinaryArray:
        """Returns all the strings in one flat array, without copying."""
        return from_byte_strings(self.offsets, self.data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        objects: NDArray[Any] = self.to_arrow().to_numpy(zero_copy_only=False, writable=True)
        return objects.reshape(self.shape).astype(dtype or object, copy=False)

    def tolist(self) -> list[Any]:
        return list(np.asarray(self).tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the bytes of the other batches that share `data`."""
        lengths = np.diff(self.offsets)
        narrow = lengths.astype(np.min_scalar_type(lengths.max(initial=0)))
        return _from_lengths, (self.data[self.offsets[0] : self.offsets[-1]], narrow, self.shape)

    def __repr__(self) -> str:
        return (
            f"ByteStrings({self[:3].tolist()!r:.200}{'...' * (len(self) > 3)}, shape={self.shape})"
        )


def _from_lengths(
    data: NDArray[np.uint8], lengths: NDArray[Any], shape: tuple[int, ...]
) -> ByteStrings:
    return ByteStrings(data, offsets_of(lengths.astype(np.int64)), shape)


def batches_of(
    records: Records, forms: Sequence[Form], batch_size: int, ragged: str, sequences: bool
) -> list[Arrays]:
    """Raises RowError for a record that does not fit the forms."""
    if error := first_other_message(records):
        raise error
    features = parse(records, [(form.name, False, form.kind) for form in forms], sequences)
    cuts = [_cut(form, feature, ragged) for form, feature in zip(forms, features, strict=True)]
    names = [name for form in forms for name in form.arrays(ragged)]
    bounds = [
        (start, min(start + batch_size, len(records)))
        for start in range(0, len(records), batch_size)
    ]
    return [
        dict(zip(names, [array for cut in cuts for array in cut(*rows)], strict=True))
        for rows in bounds
    ]


def _cut(form: Form, feature: Feature, ragged: str) -> _Cut:
    values, cells = feature.values, feature.cells
    if form.raw_type is not None:
        try:
            values, cells = raw.unpacked(values, cells, form.raw_type)
        except BadValue as bad:
            raise _error(form, bad.index, bad.reason) from None
    present = np.ones(cells.length, np.bool_) if cells.present is None else cells.present
    if form.shape is not None and cells.offsets is not None:
        present = _with_all_values(form, cells, present)
    elif form.shape is not None and math.prod(form.shape) != 1:
        _with_all_values(form, cells, present)
    is_whole = bool(present.all())
    if not is_whole and not form.may_be_missing and form.default is None:
        reason = "it is missing, though the schema says that no record lacks it.\nPass defaults."
        raise _error(form, int(present.argmin()), reason)
    masks = [np.array(present)] * form.has_mask
    if form.shape is None:
        return _ragged_cut(_flat(values), cells.explicit_offsets(), masks, ragged)
    dense = (
        _shaped(_flat(values), (cells.length, *form.shape))
        if is_whole
        else _filled(form, values, present)
    )
    return lambda start, end: [array[start:end] for array in (dense, *masks)]


def _with_all_values(form: Form, cells: Level, present: Mask) -> Mask:
    """Returns which rows have a dense feature. TFX writes a missing one as an empty list."""
    counts, size = np.diff(cells.explicit_offsets()), math.prod(form.shape or ())
    has_all: Mask = counts == size
    if (wrong := ~has_all & (counts != 0)).any():
        row = int(wrong.argmax())
        reason = f"it holds {counts[row]} values, but the schema needs {size}.\nCorrect the schema."
        raise _error(form, row, reason)
    return has_all & present


def _error(form: Form, row: int, reason: str) -> RowError:
    return RowError(reason, row, f'feature "{form.name}"', "record")


def _flat(values: pa.Array) -> Any:
    if values.type != pa.large_binary():
        return np.require(numbers(values), requirements="W")
    offsets, data = byte_strings(values)
    return ByteStrings(np.frombuffer(data, np.uint8), offsets, (len(values),))


def _shaped(flat: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(flat, ByteStrings):
        return ByteStrings(flat.data, flat.offsets, shape)
    return flat.reshape(shape)


def _spread(flat: Any, places: Mask) -> Any:
    """Puts the values where `places` is true, with zeros or empty strings elsewhere."""
    if isinstance(flat, ByteStrings):
        return ByteStrings(flat.data, flat.offsets[offsets_of(places.ravel())], places.shape)
    spread = np.zeros(places.shape, flat.dtype)
    spread[places] = flat
    return spread


def _filled(form: Form, values: pa.Array, present: Mask) -> Any:
    shape = (len(present), *(form.shape or ()))
    places = np.broadcast_to(present.reshape(-1, *[1] * (len(shape) - 1)), shape)
    if form.dtype == object and form.default is not None and any(form.default.flat):
        defaults = pa.array(form.default.ravel(), pa.large_binary())
        of_default = len(values) + np.arange(places.size) % len(defaults)
        picks = np.where(places.ravel(), offsets_of(places.ravel())[:-1], of_default)
        return _shaped(_flat(gather([values, defaults], picks)), shape)
    spread = _spread(_flat(values), places)
    if form.dtype != object and form.default is not None:
        spread[~present] = form.default
    return spread


def _ragged_cut(flat: Any, offsets: Indices, masks: list[Mask], ragged: str) -> _Cut:
    def cut(start: int, end: int) -> list[Any]:
        own, mask = offsets[start : end + 1], [mask[start:end] for mask in masks]
        values = flat[int(own[0]) : int(own[-1])]
        if ragged == "offsets":
            return [values, own - own[0], *mask]
        lengths = np.diff(own)
        return [_spread(values, np.arange(lengths.max()) < lengths[:, None]), lengths, *mask]

    return cut
