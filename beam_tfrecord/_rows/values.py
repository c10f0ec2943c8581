"""A column of Python values as the kernel takes it apart, with one group for each class."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import Indices, from_byte_strings, from_numbers, numbers
from beam_tfrecord._kernels import python_rows

from .value_kinds import null_classes, row_reader

# The arguments of `ValueGroup.from_kernel`.
_KernelGroup: TypeAlias = tuple[type, bytearray, list[object] | None, bytearray, bytearray]

_DTYPES: dict[type, type] = {bool: np.bool_, int: np.int64, float: np.float64}


class ValueGroup:
    """Values of one class, and their positions in a column.

    `held` has the values: as an Arrow array if they are plain scalars, and otherwise as a list.
    """

    def __init__(
        self, python_class: type, positions: Indices, held: list[object] | pa.Array
    ) -> None:
        self.python_class, self.positions, self.held = python_class, positions, held
        self._columns: dict[object, Values] | None = None

    @classmethod
    def from_kernel(
        cls,
        python_class: type,
        positions: bytearray,
        objects: list[object] | None,
        data: bytearray,
        offsets: bytearray,
    ) -> "ValueGroup":
        if objects is not None:
            held = objects
        elif python_class in _DTYPES:
            held = from_numbers(np.frombuffer(data, _DTYPES[python_class]))
        else:
            held = from_byte_strings(offsets, data)
            held = held.view(pa.large_string()) if python_class is str else held
        return cls(python_class, np.frombuffer(positions, np.int64), held)

    @classmethod
    def join(cls, groups: Sequence["ValueGroup"]) -> "ValueGroup":
        """Merges groups of rows or lists into one group, in their column's order."""
        if len(groups) == 1:
            return groups[0]
        positions = np.concatenate([np.empty(0, np.int64), *(group.positions for group in groups)])
        objects, order = [item for group in groups for item in group.objects], positions.argsort()
        return cls(object, positions[order], list(map(objects.__getitem__, order.tolist())))

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def objects(self) -> list[Any]:
        return as_objects(self.held)

    @property
    def first(self) -> Any:
        return as_objects(self.held[:1])[0]

    @property
    def has_floats(self) -> bool:
        return issubclass(self.python_class, float | np.floating)

    def take(self, indices: Indices) -> "ValueGroup":
        """Returns a group of only the values at these indices of this group."""
        if isinstance(self.held, list):
            held = list(map(self.held.__getitem__, indices.tolist()))
        else:
            held = self.held.take(from_numbers(indices))
        return ValueGroup(self.python_class, self.positions[indices], held)

    def without_nans(self) -> "ValueGroup":
        if not self.has_floats:
            return self
        floats = np.array(self.held) if isinstance(self.held, list) else numbers(self.held)
        return self.take(np.flatnonzero(floats == floats))

    def columns(self, most_keys: int) -> dict[object, "Values"]:
        """Returns the values of each key of these rows, with the keys in order of appearance.

        If there are over `most_keys` keys, it returns only `most_keys + 1`, which is enough for the
        caller to refuse them.
        """
        if self._columns is not None:
            return self._columns
        found = python_rows.split_rows(self.objects, row_reader, most_keys)
        columns = {
            key: Values.from_kernel(len(self), groups, first) for key, first, groups in found
        }
        if len(columns) <= most_keys:
            self._columns = columns
        return columns

    @cached_property
    def items(self) -> tuple[Indices, "Values"]:
        """The offsets and the items of these lists."""
        return items_of(self.objects)


class Values:
    """A column of `length` Python values. A null is in none of its groups.

    The groups cache what they take apart, so that inferring a schema and converting share the work.
    If the column is a key of some rows, `first_row` is the first row that has the key, even with a
    null.
    """

    def __init__(self, length: int, groups: Iterable[ValueGroup] = (), first_row: int = 0) -> None:
        self.length, self.groups, self.first_row = length, list(groups), first_row

    @classmethod
    def of(cls, values: Iterable[object]) -> "Values":
        return items_of([values])[1]

    @classmethod
    def from_kernel(cls, length: int, groups: list[_KernelGroup], first_row: int = 0) -> "Values":
        nulls = null_classes()
        kept = (ValueGroup.from_kernel(*group) for group in groups if group[0] not in nulls)
        return cls(length, kept, first_row)

    def without_nans(self) -> "Values":
        """Returns the column with a null for each NaN, which pandas puts for any missing value."""
        groups = filter(len, (group.without_nans() for group in self.groups))
        return Values(self.length, sorted(groups, key=lambda group: group.positions[0]))


def items_of(lists: Iterable[Iterable[object]]) -> tuple[Indices, Values]:
    """Returns the offsets and the items of some lists."""
    data, groups = python_rows.join_lists(lists)
    offsets = np.frombuffer(data, np.int64)
    return offsets, Values.from_kernel(int(offsets[-1]), groups)


def as_objects(held: list[object] | pa.Array) -> list[Any]:
    return held if isinstance(held, list) else list(held.to_pylist())
