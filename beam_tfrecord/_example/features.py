"""One feature of a batch of records, in the shape that the kernels write and parse."""

import enum
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tfrecord._arrow.arrays import Indices, Mask, unit_offsets

from .rounding import Rounding


class Kind(enum.IntEnum):
    """The type of a feature's values. The numbers are the field numbers in tf.train.Feature."""

    NONE = 0
    BYTES = 1
    FLOAT = 2
    INT64 = 3

    @property
    def label(self) -> str:
        return self.name.lower()

    @property
    def arrow_type(self) -> pa.DataType:
        return _ARROW_TYPES[self]


_ARROW_TYPES = (pa.null(), pa.large_binary(), pa.float32(), pa.int64())


@dataclass(frozen=True)
class Level:
    """One level of nesting: `length` lists, where their items lie, and which are not null."""

    length: int
    offsets: Indices | None = None  # None: each list has one item
    present: Mask | None = None  # None: no list is null

    def explicit_offsets(self) -> Indices:
        return unit_offsets(self.length) if self.offsets is None else self.offsets

    def first_not_single(self) -> int | None:
        """Returns the index of the first list that is neither null nor one item long, or None."""
        if self.offsets is None or not self.length:
            return None
        wrong = self.offsets[1:] - self.offsets[:-1] != (
            1 if self.present is None else self.present
        )
        first = int(wrong.argmax())
        return first if wrong[first] else None


@dataclass(frozen=True)
class Feature:
    """One feature's values for a whole batch.

    A cell is one tf.train.Feature message. Each row has one cell or, in a feature list, one for
    each of its steps.
    """

    name: str
    kind: Kind
    values: pa.Array  # of kind.arrow_type; any nulls in this array are ignored
    cells: Level  # cells -> values
    steps: Level | None = None  # rows -> cells, in a feature list
    keep_nulls: bool = False  # write a null as a feature of no kind, instead of omitting it
    rounding: Rounding | None = None  # what the conversion to float32 did to the values
    picks: NDArray[np.uint32] | None = None  # if `values` is a dictionary, the entry of each value

    @property
    def rows(self) -> Level:
        """The outermost level, which has one list for each row."""
        return self.steps or self.cells

    def first_row(self) -> int | None:
        """Returns the first row that is not null, or None if there is none."""
        if (present := self.rows.present) is None:
            return 0
        return int(present.argmax()) if present.any() else None


def absent_feature(name: str, is_list: bool, kind: Kind, rows: int) -> Feature:
    """Returns a feature that none of the rows has."""
    nothing = Level(rows, np.zeros(rows + 1, np.int64), np.zeros(rows, np.bool_))
    values = pa.nulls(0, kind.arrow_type)
    if is_list:
        return Feature(name, kind, values, Level(0), nothing)
    return Feature(name, kind, values, nothing)


Key: TypeAlias = tuple[str, bool]  # a feature's name, and whether it is a feature list
Wanted: TypeAlias = tuple[str, bool, Kind]  # a `Key` and the expected kind, or NONE for any
