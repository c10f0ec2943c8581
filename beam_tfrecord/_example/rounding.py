"""Detects columns of ids that float32 would round, so that different ids become equal.

Rounding is harmless for measurements. But pandas makes floats of integers that have nulls, so a
float column may hold ids. A column is refused if all its values are whole and any of them would
lose digits. That is known only once every batch has been seen.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from beam_tfrecord._arrow.arrays import Mask
from beam_tfrecord._counters import tally
from beam_tfrecord._errors import DataError

_EXACT_BELOW = 2.0**24
# A larger float64 is whole only because it has no room for a fraction.
LARGEST_EXACT_FLOAT = 2.0**53
# A whole decimal may be off by this fraction of its value once it is a float64.
DECIMAL_TOLERANCE = 2.0**-50
_LARGEST_COUNTED = 2.0**64
_SAMPLE = 64


@dataclass(frozen=True)
class Rounding:
    """What float32 does to the columns that become float features without a cast.

    Columns are named by their paths. `|` combines what different batches have shown.
    """

    fractional: frozenset[str] = frozenset()  # the columns in which a value is not whole
    # The columns in which a whole number loses digits, each with such a number as an example.
    rounded: Mapping[str, int] = field(default_factory=dict)

    def __or__(self, other: "Rounding") -> "Rounding":
        if other in (self, _NOTHING):
            return self
        return Rounding(self.fractional | other.fractional, {**other.rounded, **self.rounded})

    def refuse(self) -> None:
        """Raises DataError if a column has only whole numbers, and any of them loses digits."""
        for path in sorted(self.rounded.keys() - self.fractional):
            value = self.rounded[path]
            loss = f"{value} would become {np.float32(value):.0f}"
            if abs(value) >= LARGEST_EXACT_FLOAT:  # A decimal, whose last digits are not known.
                loss = f"those near {value:.3g} would keep seven digits"
            raise DataError(
                f'column "{path}" holds only whole numbers, and as a float feature {loss}, so '
                "different ones may become equal.\n"
                f'To keep them, pass cast={{"{path}": "int64"}} (--cast {path}=int64). '
                f'To accept the loss, cast it to "float".'
            )


_NOTHING = Rounding()


def rounding_of(
    path: str,
    wide: NDArray[np.number],
    narrow: NDArray[np.float32],
    valid: Mask | None,
    is_decimal: bool,
) -> Rounding:
    """Returns the `Rounding` of a column's float64 values, given the same values as float32.

    NaN and infinities are ignored.
    """
    for end in (_SAMPLE, None):  # Nearly every column of measurements shows a fraction at once.
        sample = wide[:end]
        with np.errstate(invalid="ignore"):
            if is_decimal:
                has_fraction = np.abs(sample - np.rint(sample)) > np.abs(sample) * DECIMAL_TOLERANCE
            else:
                has_fraction = np.floor(sample) < sample
        if (has_fraction if valid is None else has_fraction & valid[:end]).any():
            return Rounding(fractional=frozenset([path]))
    if is_small(narrow):
        return _NOTHING
    lost = _rounded_whole_numbers(wide, narrow, valid, LARGEST_EXACT_FLOAT)
    if is_decimal and not len(lost):  # A larger one may have lost digits on its way to float64.
        is_huge = np.abs(wide) >= LARGEST_EXACT_FLOAT
        lost = np.compress(is_huge if valid is None else is_huge & valid, wide)
    return Rounding(rounded={path: int(np.rint(lost[0]))}) if len(lost) else _NOTHING


def is_small(narrow: NDArray[np.float32]) -> bool:
    """Returns whether every value is in the range where float32 holds all whole numbers.

    Returns False if there is a NaN.
    """
    return not len(narrow) or bool(narrow.min() > -_EXACT_BELOW and narrow.max() < _EXACT_BELOW)


def tally_lost_digits(
    wide: NDArray[np.number], narrow: NDArray[np.float32], valid: Mask | None
) -> None:
    """Tallies the whole numbers in `wide` that have changed in `narrow`, their float32 form."""
    if amount := len(_rounded_whole_numbers(wide, narrow, valid, _LARGEST_COUNTED)):
        tally("whole_numbers_rounded", amount)


def _rounded_whole_numbers(
    wide: NDArray[np.number], narrow: NDArray[np.float32], valid: Mask | None, largest: float
) -> NDArray[np.number]:
    """Returns the whole numbers in `wide`, up to `largest` in size, that differ in `narrow`."""
    with np.errstate(invalid="ignore"):
        size = np.abs(narrow)
        large = (size >= _EXACT_BELOW) & (size <= largest) & np.isfinite(size)
        picks = np.flatnonzero(large if valid is None else large & valid)
        wide, narrow = wide[picks], narrow[picks]
        if wide.dtype.kind != "f":
            return np.compress(narrow.astype(wide.dtype) != wide, wide)
        whole = np.rint(wide)
        is_whole = np.abs(wide - whole) <= np.abs(wide) * DECIMAL_TOLERANCE
        return np.compress(is_whole & (whole != narrow), wide)
