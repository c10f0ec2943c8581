"""Columns whose lists have one shape in every row, and so need no lengths in their records."""

import math

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import Indices, Mask, outermost_index
from beam_tfrecord._arrow.types import item_type, wrapped_type
from beam_tfrecord._errors import RowError

from .features import Level
from .leaves import Leaf

_ADVICE = "Correct the shape (shapes, --shape), or leave such rows out (filters, --filter)."


def _list_lengths(leaf: Leaf) -> list[int]:
    """Returns the length that the shape requires of the lists at each level.

    If the shape has more axes than there are levels, the innermost lists hold all the remaining
    axes.
    """
    assert leaf.shape is not None
    outer = max(0, leaf.depth + (leaf.tensor is not None) - 1)
    return [*leaf.shape[:outer], math.prod(leaf.shape[outer:])]


def flattened_levels(leaf: Leaf, levels: list[Indices], present: Mask | None) -> list[Indices]:
    """Returns nested lists as one level, after checking that every row has the leaf's shape."""
    assert leaf.shape is not None
    shape = list(leaf.shape)
    if present is not None and not present.all():
        reason = f"it is null, but its shape is {shape}.\n{_ADVICE}"
        raise RowError(reason, int(present.argmin()), leaf.subject)
    for depth, (offsets, length) in enumerate(zip(levels, _list_lengths(leaf), strict=False)):
        lengths = np.diff(offsets)
        if (wrong := lengths != length).any():
            index = int(wrong.argmax())
            reason = f"a list's length is {lengths[index]}, where the shape {shape} needs {length}"
            row = outermost_index(index, levels[:depth])
            raise RowError(f"{reason}.\n{_ADVICE}", row, leaf.subject)
    return [offsets * math.prod(shape[1:] if len(levels) > 1 else ()) for offsets in levels[:1]]


def nested_levels(leaf: Leaf, cells: Level) -> list[Level]:
    """Undoes `flattened_levels`, for cells that are absent or have all the shape's values."""
    _, *others = _list_lengths(leaf)
    offsets = cells.explicit_offsets() // math.prod(others)
    levels, count = [Level(cells.length, offsets, cells.present)], int(offsets[-1])
    for length in others:
        levels.append(Level(count, np.arange(count + 1, dtype=np.int64) * length))
        count *= length
    return levels


def tensor_shape(leaf: Leaf) -> list[int]:
    """Returns the shape of the leaf's tensor after any permutation, or [] if it is no tensor."""
    if leaf.tensor is None:
        return []
    return [
        leaf.tensor.shape[axis] for axis in leaf.tensor.permutation or range(len(leaf.tensor.shape))
    ]


def fixed_shape(schema: pa.Schema, leaf: Leaf) -> tuple[list[int] | None, bool]:
    """Returns the leaf's shape in a cell (None if it varies), and whether a row may lack it."""
    if leaf.shape:
        return list(leaf.shape), False
    if leaf.is_vector:
        return None, True
    field, route = schema.field(leaf.route[0]), list(leaf.route[1:])
    data_type, nullable, has_steps = field.type, field.nullable, leaf.is_sequence and leaf.depth
    while data_type not in (leaf.type, leaf.tensor or leaf.type):
        if (inner := item_type(data_type)) is not None:
            if not has_steps:
                break
            has_steps = False
        elif (inner := wrapped_type(data_type)) is None:
            field = data_type[route.pop(0)]
            inner, nullable = field.type, nullable or field.nullable
        data_type = inner
    if leaf.cell_depth <= 0:
        return tensor_shape(leaf), nullable and leaf.null_fill is None
    if (
        leaf.cell_depth == 1
        and pa.types.is_fixed_size_list(data_type)
        and leaf.null_items != "drop"
    ):
        return [data_type.list_size, *tensor_shape(leaf)], nullable
    return None, nullable
