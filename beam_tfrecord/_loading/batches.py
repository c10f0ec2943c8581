"""Decodes a chunk of records, and cuts its features into batches of NumPy arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from beam_tfrecord._arrow.arrays import (
    Indices,
    Mask,
    byte_strings,
    from_byte_strings,
    numbers,
    offsets_of,
    outermost_index,
    refuse_first,
)
from beam_tfrecord._arrow.records import Records, gather
from beam_tfrecord._errors import BadValue, RowError
from beam_tfrecord._example import raw
from beam_tfrecord._example.decode import first_other_message, parse
from beam_tfrecord._example.features import Feature, Kind, Level
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._example.values import to_values

from .forms import Form

Array: TypeAlias = "NDArray[np.generic] | ByteStrings"
Arrays: TypeAlias = dict[str, Array]  # a batch
_Cut: TypeAlias = Callable[[int, int], list[Array]]  # gives a feature's arrays for rows start:end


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
        """Returns a slice of rows as `ByteStrings`, and anything else as NumPy would."""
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

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        objects: NDArray[np.object_] = self.to_arrow().to_numpy(zero_copy_only=False, writable=True)
        return objects.reshape(self.shape).astype(dtype or object, copy=False)

    def tolist(self) -> list[Any]:
        return list(np.asarray(self).tolist())

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles only these strings' bytes, as `data` may hold those of other batches too."""
        lengths = np.diff(self.offsets)
        narrow = lengths.astype(np.min_scalar_type(lengths.max(initial=0)))
        return _from_lengths, (self.data[self.offsets[0] : self.offsets[-1]], narrow, self.shape)

    def __repr__(self) -> str:
        return (
            f"ByteStrings({self[:3].tolist()!r:.200}{'...' * (len(self) > 3)}, shape={self.shape})"
        )


def _from_lengths(
    data: NDArray[np.uint8], lengths: NDArray[np.unsignedinteger], shape: tuple[int, ...]
) -> ByteStrings:
    return ByteStrings(data, offsets_of(lengths.astype(np.int64)), shape)


def batches_of(
    records: Records, forms: Sequence[Form], bounds: Sequence[int], ragged: str, sequences: bool
) -> list[Arrays]:
    """Decodes the records, and returns a batch from each of the bounds to the next.

    Raises RowError for a record that does not fit the forms.
    """
    if error := first_other_message(records):
        raise error
    features = parse(records, [form.stored for form in forms], sequences)
    cuts = []
    for form, feature in zip(forms, features, strict=True):
        try:
            cuts.append(_cut(form, feature, ragged))
        except BadValue as bad:  # Its index is that of a cell.
            steps = [feature.steps.explicit_offsets()] if feature.steps else []
            raise _error(form, outermost_index(bad.index, steps), bad.reason) from None
    names = [name for form in forms for name in form.arrays(ragged)]
    return [
        dict(zip(names, [array for cut in cuts for array in cut(*rows)], strict=True))
        for rows in pairwise(bounds)
    ]


def _values(form: Form, feature: Feature) -> tuple[pa.Array, Level]:
    """Returns the values in the form's type, and the cells that hold them."""
    if form.raw_type is not None:
        return raw.unpacked(feature.values, feature.cells, form.raw_type)
    if feature.kind in (form.kind, Kind.NONE):
        return feature.values, feature.cells
    try:
        return to_values(feature.values, None, form.kind, ColumnMapping.of({})), feature.cells
    except BadValue as bad:
        cell = outermost_index(bad.index, [feature.cells.explicit_offsets()])
        raise BadValue(cell, bad.reason) from None


def _cut(form: Form, feature: Feature, ragged: str) -> _Cut:
    """Checks a feature against its form, and returns the function that cuts it into batches."""
    (values, cells), rows = _values(form, feature), feature.rows
    present = np.ones(rows.length, np.bool_) if rows.present is None else rows.present
    if form.shape is not None and (cells.offsets is not None or math.prod(form.shape) != 1):
        has_all = _full_cells(form, cells)
        present = present if form.is_list else has_all
    is_whole = bool(present.all())
    if not is_whole and not form.may_be_missing and form.default is None:
        reason = "it is missing, but required by the options or the schema.\n"
        advice = "Pass defaults." if form.is_dense else "Take it out of required and shapes."
        raise _error(form, int(present.argmin()), reason + advice)
    masks = [np.array(present)] * form.has_mask
    if not form.is_dense:
        levels = [feature.steps] * form.is_list + [cells] * (form.shape is None)
        flat = _flat(values)
        items = flat if form.shape is None else _shaped(flat, (cells.length, *form.shape))
        return _ragged_cut(
            items, [level.explicit_offsets() for level in levels if level], masks, ragged
        )
    dense = (
        _shaped(_flat(values), (cells.length, *(form.shape or ())))
        if is_whole
        else _with_defaults(form, values, present)
    )
    if masks:
        return lambda start, end: [dense[start:end], masks[0][start:end]]
    return lambda start, end: [dense[start:end]]


def _full_cells(form: Form, cells: Level) -> Mask:
    """Returns which cells have as many values as the form's shape needs.

    An empty cell counts as missing, because TFX writes a missing feature as an empty list. Any
    other count, or an empty step of a feature list, raises BadValue.
    """
    counts, size = np.diff(cells.explicit_offsets()), math.prod(form.shape or ())
    has_all: Mask = counts == size
    refuse_first(
        ~has_all & ((counts != 0) | form.is_list),
        None,
        lambda cell: (
            f"{'a step' if form.is_list else 'it'} holds {counts[cell]} values, but its shape "
            f"{list(form.shape or ())} needs {size}.\nCorrect shapes, or the schema."
        ),
    )
    return has_all if cells.present is None else has_all & cells.present


def _error(form: Form, row: int, reason: str) -> RowError:
    return RowError(reason, row, f'feature "{form.name}"', "record")


def _flat(values: pa.Array) -> Array:
    if values.type != pa.large_binary():
        return np.require(numbers(values), requirements="W")
    offsets, data = byte_strings(values)
    return ByteStrings(np.frombuffer(data, np.uint8), offsets, (len(values),))


def _shaped(flat: Array, shape: tuple[int, ...]) -> Array:
    if isinstance(flat, ByteStrings):
        return ByteStrings(flat.data, flat.offsets, shape)
    return flat.reshape(shape)


def _spread(flat: Array, places: Mask) -> Array:
    """Puts the values where `places` is true, with zeros or empty strings elsewhere."""
    shape = (*places.shape, *flat.shape[1:])
    if isinstance(flat, ByteStrings):
        each = places.ravel() if places.shape == shape else places.repeat(math.prod(flat.shape[1:]))
        return ByteStrings(flat.data, flat.offsets[offsets_of(each)], shape)
    spread = np.zeros(shape, flat.dtype)
    spread[places] = flat
    return spread


def _with_defaults(form: Form, values: pa.Array, present: Mask) -> Array:
    """Returns a dense array, whose missing rows hold the default, or else zeros or b""."""
    shape = (len(present), *(form.shape or ()))
    places = np.broadcast_to(present.reshape(-1, *[1] * (len(shape) - 1)), shape)
    if form.dtype == object and form.default is not None and any(form.default.flat):
        defaults = pa.array(form.default.ravel(), pa.large_binary())
        of_default = len(values) + np.arange(places.size) % len(defaults)
        picks = np.where(places.ravel(), offsets_of(places.ravel())[:-1], of_default)
        return _shaped(_flat(gather([values, defaults], picks)), shape)
    spread = _spread(_flat(values), places)
    if not isinstance(spread, ByteStrings) and form.default is not None:
        spread[~present] = form.default
    return spread


def _ragged_cut(items: Array, levels: list[Indices], masks: list[Mask], ragged: str) -> _Cut:
    """Returns the function that cuts a ragged feature into batches.

    `levels` are the offsets of the lists around the items, outermost first.
    """

    def cut(start: int, end: int) -> list[Array]:
        mask, offsets = [whole[start:end] for whole in masks], []
        for level in levels:
            bounds = level[start : end + 1]
            start, end = int(bounds[0]), int(bounds[-1])
            offsets.append(bounds - start)
        if ragged == "offsets":
            return [items[start:end], *offsets, *mask]
        arrays = [items[start:end]]  # and then the lengths of each level
        for lengths in map(np.diff, reversed(offsets)):
            places = np.arange(lengths.max(initial=0)) < lengths[:, None]
            values, *inner = (_spread(array, places) for array in arrays)
            arrays = [values, lengths, *inner]
        return [*arrays, *mask]

    return cut
