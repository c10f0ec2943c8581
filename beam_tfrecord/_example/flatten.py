"""Takes a nested Arrow column apart into flat features."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import (
    Indices,
    Mask,
    both,
    from_numbers,
    numbers,
    offsets_of,
    outermost_index,
    validity,
    view,
)
from beam_tfrecord._arrow.casts import as_large_binary
from beam_tfrecord._arrow.nested import struct_array, tensor_order
from beam_tfrecord._arrow.types import is_bytes, wrapped_type
from beam_tfrecord._errors import BadValue, RowError

from . import raw, vectors
from .features import Feature, Kind, Level
from .frames import not_missing
from .leaves import Leaf
from .mapping import TYPED_NULLS, ColumnMapping, Fill
from .rounding import rounding_of
from .shapes import flattened_levels
from .values import to_values


@dataclass(frozen=True)
class _Items:
    """A selection of an array's items, held as positions and not yet copied.

    Only leaves are ever copied, because Arrow cannot `take` from every type.
    """

    array: pa.Array
    picks: Indices | None = None  # None: all, in order
    valid: Mask | None = None  # False under a null parent

    def __len__(self) -> int:
        return len(self.array if self.picks is None else self.picks)

    def pick(self, per_item: Indices) -> Indices:
        """Returns the entries of the selected items, given an entry for each item of `array`."""
        return per_item if self.picks is None else per_item[self.picks]

    def valid_mask(self) -> Mask | None:
        """Returns which selected items are neither null nor under a null. None means all."""
        mask = validity(self.array)
        return both(self.valid, mask if mask is None or self.picks is None else mask[self.picks])


def features_of(column: pa.Array, leaf: Leaf, mapping: ColumnMapping) -> list[Feature]:
    """Returns the features for one leaf of a column: its values, then any ragged row lengths."""
    keep_nulls = mapping.nulls != "omit"
    if _stays_dictionary(column, leaf) and mapping.nulls != TYPED_NULLS:
        return [_from_dictionary(column, leaf, keep_nulls)]
    items, valid, levels, present = leaf_items(column, leaf)
    if leaf.has_pandas_nulls:
        valid = both(valid, not_missing(items))
    rounding = None

    # The hints are quoted, or Python would evaluate them on each call of `features_of`.
    def check_rounding(wide: "NDArray[np.number]", narrow: "NDArray[np.float32]") -> None:
        nonlocal rounding
        if wide.dtype == np.float64 and not leaf.is_cast:
            is_decimal = pa.types.is_decimal(leaf.type)
            rounding = rounding_of(leaf.paths[-1], wide, narrow, valid, is_decimal)

    try:
        if leaf.is_raw:
            values = raw.raw_numbers(items)
        else:
            values = to_values(items, valid, leaf.kind, mapping, check_rounding)
        if not levels:
            present = valid
            if valid is not None and leaf.null_fill is not None:
                values, present = fill_nulls(values, valid, leaf.null_fill), None
        elif valid is not None and not valid.all():
            values, levels = _handle_null_items(values, valid, levels, leaf)
    except BadValue as bad:
        raise RowError(bad.reason, outermost_index(bad.index, levels), leaf.subject) from None

    if leaf.shape:
        levels = flattened_levels(leaf, levels, present)
    if not levels and leaf.kind is not Kind.NONE and not leaf.is_sequence:  # Most leaves.
        cells = Level(len(column), None, present)
        if mapping.nulls == TYPED_NULLS and present is not None:
            values = values.filter(from_numbers(present))
            cells = Level(len(column), offsets_of(present))
        return [Feature(leaf.name, leaf.kind, values, cells, None, keep_nulls, rounding)]
    if mapping.empty_lists == "null" and levels:
        present = both(present, levels[0][1:] != levels[0][:-1])
    if leaf.kind is Kind.NONE and not levels:
        levels = [np.zeros(len(column) + 1, np.int64)]
    steps, cell_count = None, len(column)
    if leaf.is_sequence:
        steps, cell_count = Level(len(column), levels[0], present), int(levels[0][-1])
        present, levels = None, levels[1:]
        if leaf.kind is Kind.NONE and not levels:
            levels = [np.zeros(cell_count + 1, np.int64)]

    if leaf.is_raw:
        values, levels = raw.packed(values, reduce(_compose_offsets, levels)), []
    contents = [(values, levels)] + [
        (from_numbers(np.diff(levels[depth])), levels[:depth])
        for depth in range(1, len(leaf.features))
    ]
    return [
        Feature(
            name,
            kind,
            values,
            Level(cell_count, merged_offsets(above), present),
            steps,
            keep_nulls,
            rounding,
        )
        for (name, kind), (values, above) in zip(leaf.features, contents, strict=True)
    ]


def _stays_dictionary(column: pa.Array, leaf: Leaf) -> bool:
    """Returns whether the encoder can copy a column's values straight from its dictionary."""
    if leaf.kind is not Kind.BYTES or not pa.types.is_dictionary(column.type):
        return False
    entries = column.dictionary
    is_changed = leaf.is_raw or leaf.is_sequence or leaf.shape or leaf.null_fill is not None
    is_usable = is_bytes(entries.type) and not entries.null_count and 0 < len(entries) < 2**31
    return is_usable and not is_changed


def _from_dictionary(column: pa.DictionaryArray, leaf: Leaf, keep_nulls: bool) -> Feature:
    """Returns a feature that refers to a dictionary's entries, without repeating them."""
    entries, indices = as_large_binary(column.dictionary), column.indices
    picks, present = view(indices, f"u{indices.type.bit_width // 8}"), validity(indices)
    if picks.max(initial=0) >= len(entries):
        picks = picks if present is None else picks * present  # A null's index is arbitrary.
        if (is_outside := picks >= len(entries)).any():
            reason = "its index lies outside its dictionary.\nThe data is damaged. Restore it."
            raise RowError(reason, int(is_outside.argmax()), leaf.subject)
    cells, picks = Level(len(column), None, present), picks.astype(np.uint32, copy=False)
    return Feature(leaf.name, leaf.kind, entries, cells, None, keep_nulls, picks=picks)


def merged_offsets(levels: list[Indices]) -> Indices | None:
    """Merges nested levels into one: offsets from the outermost lists to the innermost items."""
    return reduce(_compose_offsets, levels) if levels else None


def _compose_offsets(outer: Indices, inner: Indices) -> Indices:
    return inner[outer]


def leaf_items(
    column: pa.Array, leaf: Leaf
) -> tuple[pa.Array, Mask | None, list[Indices], Mask | None]:
    """Descends through a column's structs and lists to one leaf.

    Returns the leaf's items, a mask of those that are not null, the offsets of the lists around
    them (outermost first), and a mask of the rows whose outermost list is not null. A mask that is
    None is all true.
    """
    if column.type == leaf.type:
        return _with_large_bytes(column), validity(column), [], None
    items, route = _Items(column), iter(leaf.route[1:])
    levels: list[Indices] = []
    present = None
    while (data_type := items.array.type) != leaf.type:
        if wrapped_type(data_type) is not None and not compat.is_tensor(data_type):
            items = _unwrap(items)
        elif pa.types.is_struct(data_type):
            if (child := next(route, None)) is None:  # Only a vector's route ends at a struct.
                items = _vectors_as_lists(items, levels, leaf)
            else:
                items = _Items(items.array.field(child), items.picks, items.valid_mask())
        else:
            valid = items.valid_mask()
            if not levels:
                present = valid
            if compat.is_tensor(data_type):
                offsets, items = _open_tensors(items, valid, keep_nulls=bool(levels))
            else:
                offsets, items = _open_lists(items, valid)
            levels.append(offsets)
    return _gather(items), items.valid_mask(), levels, present


def _vectors_as_lists(items: _Items, levels: list[Indices], leaf: Leaf) -> _Items:
    """Returns Spark ML vectors as lists of floats. Raises RowError for a malformed vector."""
    array = items.array if items.picks is None else items.array.take(from_numbers(items.picks))
    children = [array.field(index) for index in range(array.type.num_fields)]
    try:
        return _Items(
            vectors.as_lists(struct_array(array.type, len(array), children, items.valid_mask()))
        )
    except BadValue as bad:
        raise RowError(bad.reason, outermost_index(bad.index, levels), leaf.subject) from None


def _unwrap(items: _Items) -> _Items:
    """Returns the same items from inside a dictionary, run-end encoded or extension array."""
    array = items.array
    if isinstance(array.type, pa.BaseExtensionType):
        return _Items(array.storage, items.picks, items.valid)
    if compat.is_run_end_encoded(array.type):
        positions = items.pick(np.arange(len(array), dtype=np.int64)) + array.offset
        value_indices = np.searchsorted(numbers(array.run_ends), positions, side="right")
        return _Items(array.values, value_indices, items.valid)
    valid = _Items(array.indices, items.picks, items.valid).valid_mask()
    picks = items.pick(numbers(array.indices).astype(np.int64))
    if valid is not None:
        picks = np.where(valid, picks, 0)
    dictionary = array.dictionary
    return _Items(dictionary if len(dictionary) else pa.nulls(1, dictionary.type), picks, valid)


def _list_ranges(array: pa.Array) -> tuple[Indices, Indices]:
    """Returns each list's start in `array.values`, and its length."""
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        positions = np.arange(array.offset, array.offset + len(array), dtype=np.int64)
        return positions * size, np.full(len(array), size, np.int64)
    dtype = np.int64 if compat.is_large_list(array.type) else np.int32
    if compat.is_list_view(array.type):
        return view(array, dtype).astype(np.int64), view(array, dtype, buffer=2).astype(np.int64)
    offsets = view(array, dtype, extra=1).astype(np.int64, copy=False)
    return offsets[:-1], np.diff(offsets)


def _open_lists(items: _Items, valid: Mask | None) -> tuple[Indices, _Items]:
    """Returns the offsets and the items of these lists.

    A null list counts as empty, whatever its offsets say.
    """
    starts, lengths = map(items.pick, _list_ranges(items.array))
    if valid is not None:
        lengths = lengths * valid
    offsets = offsets_of(lengths)
    shifts = starts - offsets[:-1]
    used = shifts[lengths > 0]
    if len(used) == 0 or (used == used[0]).all():
        first = int(used[0]) if len(used) else 0
        return offsets, _Items(items.array.values.slice(first, int(offsets[-1])))
    picks = np.arange(offsets[-1], dtype=np.int64) + np.repeat(shifts, lengths)
    return offsets, _Items(items.array.values, picks)


def _open_tensors(items: _Items, valid: Mask | None, keep_nulls: bool) -> tuple[Indices, _Items]:
    """Returns the offsets and the row-major values of these tensors.

    With `keep_nulls`, a null tensor becomes a tensor of nulls, so that it keeps its place in a
    list.
    """
    storage = _Items(items.array.storage, items.picks)
    size = storage.array.type.list_size
    offsets, values = _open_lists(storage, None if keep_nulls else valid)
    picks = values.picks
    if (order := tensor_order(items.array.type)) is not None:
        stored = values.pick(np.arange(len(values.array), dtype=np.int64))
        picks = stored.reshape(-1, size)[:, order].ravel()
    inherited = np.repeat(valid, size) if keep_nulls and valid is not None else None
    return offsets, _Items(values.array, picks, inherited)


def _with_large_bytes(array: pa.Array) -> pa.Array:
    return as_large_binary(array) if is_bytes(array.type) else array


def _gather(items: _Items) -> pa.Array:
    """Returns the selected items as one array."""
    # 64-bit offsets come first: a dictionary's strings may pass 2 GiB once they are repeated.
    array = _with_large_bytes(items.array)
    if items.picks is None:
        return array
    if pa.types.is_floating(array.type):  # Old pyarrow has no `take` for float16.
        return from_numbers(numbers(array)[items.picks])
    return array.take(from_numbers(items.picks))


def _handle_null_items(
    values: pa.Array, valid: Mask, levels: list[Indices], leaf: Leaf
) -> tuple[pa.Array, list[Indices]]:
    """Drops, fills or refuses the nulls inside lists, as the leaf's `null_items` says."""
    policy = leaf.null_items
    if policy == "drop" and leaf.droppable:
        kept = values.filter(from_numbers(valid))
        return kept, [*levels[:-1], offsets_of(valid)[levels[-1]]]
    if policy in ("error", "drop") or leaf.kind is Kind.NONE:
        raise BadValue(int(valid.argmin()), _null_item_reason(leaf))
    return (raw.filled if leaf.is_raw else fill_nulls)(values, valid, policy), levels


def fill_nulls(values: pa.Array, valid: Mask, fill: Fill) -> pa.Array:
    """Returns the values with `fill` wherever they are not valid. "zero" means 0 or b""."""
    if fill == "zero":
        fill = b"" if pa.types.is_large_binary(values.type) else 0
    return pc.if_else(from_numbers(valid), values, pa.scalar(fill, values.type))


def _null_item_reason(leaf: Leaf) -> str:
    problem = "a list holds a null, which tf.Example cannot store"
    if leaf.droppable and leaf.null_items == "error":
        return f'{problem}.\nPass null_items="drop" (--null-items drop) or a fill value.'
    if leaf.kind is Kind.NONE:
        return (
            f"{problem}, and the column has no type.\n"
            'Give it one (cast, --cast) and pass null_items="zero" (--null-items zero).'
        )
    return (
        f"{problem}, and dropping it would misalign the values beside it.\n"
        'Pass null_items="zero" (--null-items zero) or a fill value.'
    )
