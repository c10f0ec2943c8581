"""Puts flat features back together as a nested Arrow column."""

import math
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import Indices, Mask, numbers, offsets_of, outermost_index
from beam_tfrecord._arrow.nested import (
    cannot_build,
    item_field,
    list_array,
    spread,
    struct_array,
    tensor_array,
    wrap,
)
from beam_tfrecord._arrow.types import item_type, wrapped_type
from beam_tfrecord._errors import BadValue, RowError

from . import raw, vectors
from .features import Feature, Key, Level, absent_feature
from .leaves import Leaf
from .mapping import ColumnMapping
from .shapes import nested_levels
from .values import from_values


@dataclass
class _LeafValues:
    """One leaf's decoded values, with the levels of lists around them."""

    leaf: Leaf
    levels: list[Level]  # the outermost first
    values: pa.Array
    present: Mask | None = None  # which values are present; an absent value is a null

    def present_at(self, depth: int) -> Mask | None:
        """Returns which items inside `depth` lists are present, or None if all are."""
        return self.levels[depth].present if depth < len(self.levels) else self.present

    def refuse(self, index: int, depth: int, reason: str) -> NoReturn:
        """Raises RowError for the record that holds item `index`, which is inside `depth` lists."""
        outer = [level.explicit_offsets() for level in self.levels[:depth]]
        raise RowError(
            reason, outermost_index(index, outer), f'feature "{self.leaf.name}"', "record"
        )

    def check(self, bad: Mask, depth: int, reason: str) -> None:
        """Raises RowError for the first item that is `bad`, if there is one."""
        if bad.any():
            self.refuse(int(bad.argmax()), depth, f"{reason}.\nCorrect the schema.")


def assemble(
    field: pa.Field,
    leaves: list[Leaf],
    found: dict[Key, Feature],
    rows: int,
    mapping: ColumnMapping,
) -> pa.Array:
    """Returns the column for `field`, built from the decoded features of its leaves.

    `found` holds the features that occur in the records.
    """
    try:
        leaf_values = [
            _decode_leaf(leaf, _features_of(leaf, found, rows), mapping) for leaf in leaves
        ]
        return _NodeBuilder(leaf_values, rows).field(field, None)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise cannot_build(field.name, field.type, error) from None


def _features_of(leaf: Leaf, found: dict[Key, Feature], rows: int) -> list[Feature]:
    is_list = leaf.is_sequence
    return [
        found.get((name, is_list)) or absent_feature(name, is_list, kind, rows)
        for name, kind in leaf.features
    ]


def _decode_leaf(leaf: Leaf, features: list[Feature], mapping: ColumnMapping) -> _LeafValues:
    """Returns a leaf's values in its Arrow type, with their lists, given its features."""
    flat, *lengths = features
    decoded = _LeafValues(leaf, [] if flat.steps is None else [flat.steps], flat.values)
    for other in lengths:
        if flat.steps is not None and other.steps is not None:
            differs = flat.steps.explicit_offsets()[1:] != other.steps.explicit_offsets()[1:]
            decoded.check(
                differs, 0, "its ragged values and lengths have different numbers of steps"
            )
    if leaf.is_raw:
        try:
            decoded.values, cells = raw.unpacked(flat.values, flat.cells, leaf.type)
        except BadValue as bad:
            decoded.refuse(bad.index, len(decoded.levels), bad.reason)
        flat = replace(flat, values=decoded.values, cells=cells)
    if leaf.cell_depth == 0 and leaf.tensor is None:
        _spread_scalars(decoded, flat.cells)
    elif leaf.shape:
        size, present = math.prod(leaf.shape), flat.cells.present
        wrong = np.diff(flat.cells.explicit_offsets()) != size * (1 if present is None else present)
        decoded.check(wrong, 0, f"it does not have the shape {list(leaf.shape)}")
        decoded.levels += nested_levels(leaf, flat.cells)
    else:
        _restore_lists(decoded, flat, lengths)
    if pa.types.is_null(leaf.type) and decoded.values.null_count < len(decoded.values):
        first = pc.index(decoded.values.is_valid(), True).as_py()
        decoded.refuse(
            first, len(decoded.levels), "it has values, but its type in the schema is null."
        )
    try:
        decoded.values = from_values(decoded.values, leaf.type, mapping)
    except BadValue as bad:
        decoded.refuse(bad.index, len(decoded.levels), bad.reason)
    return decoded


def _spread_scalars(decoded: _LeafValues, cells: Level) -> None:
    """Gives each cell one value, or a null if it is absent. Refuses any other number of values."""
    if cells.offsets is None or cells.present is None:
        return
    if (index := cells.first_not_single()) is not None:
        count = cells.offsets[index + 1] - cells.offsets[index]
        reason = f"it holds {count} values, but the schema needs one.\nMake its type a list."
        decoded.refuse(index, len(decoded.levels), reason)
    decoded.values = spread(decoded.values, cells.present, cells.offsets)
    decoded.present = cells.present


def _restore_lists(decoded: _LeafValues, flat: Feature, lengths: list[Feature]) -> None:
    """Adds the levels of lists inside each cell to `decoded`, from the ragged row lengths."""
    depth, tensor = len(decoded.levels), decoded.leaf.tensor
    innermost = flat.cells
    width = 0 if tensor is None else tensor.storage_type.list_size
    if tensor is not None and decoded.leaf.cell_depth:
        tensors, rest = np.divmod(innermost.explicit_offsets(), max(width, 1))
        decoded.check(rest[1:] != 0, depth, f"its length is not a multiple of {width}")
        innermost = Level(innermost.length, tensors, innermost.present)

    # Each feature of lengths describes one level: it has a value for each list of that level.
    cell_levels = [feature.cells for feature in lengths] + [innermost]
    decoded.levels.append(cell_levels[0])
    for feature, outer, inner in zip(lengths, cell_levels, cell_levels[1:], strict=False):
        counts, expected = numbers(feature.values), inner.explicit_offsets()
        # An impossible length is replaced by one that is just too large. It still fails the check
        # below, but cannot overflow the sum.
        offsets = offsets_of(
            np.where((counts < 0) | (counts > expected[-1]), expected[-1] + 1, counts)
        )
        differs = offsets[outer.explicit_offsets()][1:] != expected[1:]
        decoded.check(differs, depth, "its ragged row lengths do not add up to its values")
        decoded.levels.append(Level(len(counts), offsets))
    if tensor is not None and decoded.leaf.cell_depth:
        count = int(innermost.explicit_offsets()[-1])
        decoded.levels.append(Level(count, np.arange(count + 1, dtype=np.int64) * width))


@dataclass(frozen=True)
class _NodeBuilder:
    """Builds the array for one node of a column's type, from the leaves beneath that node."""

    leaf_values: list[_LeafValues]
    length: int
    depth: int = 0  # the lists above this node
    structs: int = 0  # the structs above it

    def present(self) -> Mask | None:
        """Returns a mask of the items in which any leaf is present, or None for all items."""
        result = np.zeros(self.length, np.bool_)
        for decoded in self.leaf_values:
            if (present := decoded.present_at(self.depth)) is None:
                return None
            result |= present
        return result

    def field(self, field: pa.Field, parent_present: Mask | None) -> pa.Array:
        """Returns this node's array. Raises RowError for a null that `field` does not allow."""
        if not self.leaf_values:
            return pa.nulls(self.length, field.type)
        present = self.present()
        if not field.nullable and present is not None:
            if pa.types.is_struct(field.type):
                present = parent_present
            else:
                missing = ~present if parent_present is None else parent_present & ~present
                self.leaf_values[0].check(missing, self.depth, "it is absent, but not nullable")
        return self.array(field.type, present)

    def array(self, data_type: pa.DataType, present: Mask | None) -> pa.Array:
        if compat.is_tensor(data_type):
            return tensor_array(data_type, *self.lists(data_type.storage_type, present))
        if (inner := wrapped_type(data_type)) is not None:
            return wrap(self.array(inner, present), data_type)
        if pa.types.is_struct(data_type):
            first = self.leaf_values[0]
            if len(first.leaf.route) == self.structs + 1:  # The route ends at a vector.
                return vectors.from_lists(data_type, self.offsets(), first.values, present)
            return self.struct(data_type, present)
        if item_type(data_type) is not None:
            return list_array(data_type, *self.lists(data_type, present))
        return self.leaf_values[0].values

    def struct(self, data_type: pa.DataType, present: Mask | None) -> pa.Array:
        below: list[list[_LeafValues]] = [[] for _ in data_type]
        for decoded in self.leaf_values:
            below[decoded.leaf.route[self.structs + 1]].append(decoded)
        children = [
            _NodeBuilder(group, self.length, self.depth, self.structs + 1).field(child, present)
            for group, child in zip(below, data_type, strict=True)
        ]
        return struct_array(data_type, self.length, children, present)

    def offsets(self) -> Indices:
        """Returns the offsets of this node's lists, after checking that all its leaves agree."""
        first, *others = self.leaf_values
        offsets = first.levels[self.depth].explicit_offsets()
        for decoded in others:
            differs = decoded.levels[self.depth].explicit_offsets()[1:] != offsets[1:]
            decoded.check(
                differs, self.depth, f'its length differs from that of "{first.leaf.name}"'
            )
        return offsets

    def lists(
        self, list_type: pa.DataType, present: Mask | None
    ) -> tuple[Indices, pa.Array, Mask | None]:
        """Returns the offsets, the items and the mask of this node's lists."""
        offsets = self.offsets()
        if pa.types.is_fixed_size_list(list_type):
            lengths, size = np.diff(offsets), list_type.list_size
            if self.depth and present is None and size:
                present = lengths != 0  # An inner null was written as an empty list.
            wrong = lengths != (size if present is None else present * size)
            self.leaf_values[0].check(wrong, self.depth, f"a list's length is not {size}")
        below = _NodeBuilder(self.leaf_values, int(offsets[-1]), self.depth + 1, self.structs)
        return offsets, below.field(item_field(list_type), None), present
