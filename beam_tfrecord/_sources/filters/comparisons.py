"""Compares a column with a condition's literals, after casting them to the column's type.

Integers, decimals and times are whole numbers of ticks, a tick being the type's smallest step. A
literal may fall between two ticks or outside their range, so it is first made an exact fraction,
and never rounded to a value that would match.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.casts import cast
from beam_tfrecord._arrow.types import is_bytes, is_time, item_type, wrapped_type

# A literal of a condition, other than None or a list.
Value: TypeAlias = int | float | Decimal | str | bytes
# A comparison from the `operator` module. Two integers give a bool.
_Operand: TypeAlias = "pc.Expression | pa.Scalar | int"
Operator: TypeAlias = Callable[[_Operand, _Operand], "pc.Expression | bool"]

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY_SECONDS = 86_400
_HAS_ZONE = re.compile(r"[T ]\d\d.*(Z|UTC|[+-]\d\d(:?\d\d)?)\s*$")
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_FAR_OUT = 10**100  # beyond every type's range


class Misfit(Exception):
    """A literal cannot be compared with its column."""


class Number(Decimal):
    """A literal that has a point or an exponent, with all its digits."""

    __repr__ = Decimal.__str__


@dataclass(frozen=True)
class TestedColumn:
    """A column, a part of a struct, or the length of either, that a condition tests."""

    path: str
    values: pc.Expression
    type: pa.DataType

    def plain(self) -> "TestedColumn":
        """Returns the column in a type that Arrow can compare."""
        plain = wrapped_type(self.type) or self.type
        if compat.is_binary_view(plain):
            plain = pa.large_string() if compat.is_text(plain) else pa.large_binary()
        elif pa.types.is_float16(plain):
            plain = pa.float32()
        elif pa.types.is_fixed_size_binary(plain):
            plain = pa.binary()
        return (
            self if plain == self.type else TestedColumn(self.path, self.values.cast(plain), plain)
        )

    def length(self) -> "TestedColumn":
        """Returns the number of items in each list, or of characters in each string."""
        column, name = self.plain(), f"len({self.path})"
        if pa.types.is_null(column.type):
            return column
        if is_bytes(column.type):
            measure = pc.utf8_length if compat.is_text(column.type) else pc.binary_length
        elif item_type(column.type) is not None:
            measure = pc.list_value_length
            if pa.types.is_map(column.type):
                column = replace(
                    column, values=column.values.cast(pa.list_(item_type(column.type)))
                )
        else:
            raise Misfit(f'"{self.path}" is {self.type}, which has no length.\nCompare it itself.')
        return TestedColumn(name, measure(column.values).cast(pa.int64()), pa.int64())

    @property
    def may_be_boolean(self) -> bool:
        return self.plain().type in (pa.bool_(), pa.null())

    def always(self, truth: bool) -> pc.Expression:
        """Returns an expression that gives `truth` for every value, and false for a null."""
        return self.values.is_valid() if truth else pc.scalar(False)

    def misfit(self, value: object, way_out: str = "") -> Misfit:
        if not way_out and is_time(self.type):
            way_out = "Write a time in quotes, as '2026-03-05' or '2026-03-05 12:30:00'."
        return Misfit(
            f'"{self.path}" is {self.type}, which cannot be compared with {value!r}.\n'
            + (way_out or "Give a value of its type.")
        )


def is_local_time(column: TestedColumn, value: object) -> bool:
    """Returns whether a literal, or any in a list, is a time that takes its column's zone."""
    texts = [
        item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)
    ]
    return pa.types.is_timestamp(column.plain().type) and not all(map(_HAS_ZONE.search, texts))


def zone_of(data_type: pa.DataType) -> str:
    """Returns the name of a timestamp type's zone.

    A type without a zone counts as UTC, because both become the same feature.
    """
    return "UTC" if data_type.tz in (None, "+00:00", "Etc/UTC", "GMT") else str(data_type.tz)


def compare(
    column: TestedColumn, op: Operator, value: TestedColumn | Value, negated: bool
) -> pc.Expression:
    """Returns an expression that compares a column with another column or with a literal.

    For a literal, `op` must be `<`, `<=`, `>` or `>=`. `among` tests for equality.
    """
    column = column.plain()
    if pa.types.is_null(column.type):
        return pc.scalar(False)
    if isinstance(value, TestedColumn):
        if pa.types.is_null(value.type):
            return pc.scalar(False)
        result = op(*_in_common_type(column, value.plain()))
    elif _counts_in_ticks(column.type):
        rounded = math.ceil if op in (operator.lt, operator.ge) else math.floor
        ticks, (least, most) = rounded(_ticks(column, value)), _range(column.type)
        if not least <= ticks <= most:
            return column.always(op(0, ticks) != negated)
        result = op(column.values, _from_ticks([ticks], column.type)[0])
    else:
        result = op(column.values, pa.scalar(_as_its_type(column, value), column.type))
    return ~result if negated else result


def _in_common_type(*pair: TestedColumn) -> list[pc.Expression]:
    """Returns the values of two columns, cast where needed so that they compare safely.

    Arrow's own choice of a common type fails on large integers, in the middle of a job.
    """
    integers = [column.type for column in pair if pa.types.is_integer(column.type)]
    if integers and any(pa.types.is_floating(column.type) for column in pair):
        return [column.values.cast(pa.float64(), safe=False) for column in pair]
    if pa.uint64() in integers and any(map(pa.types.is_signed_integer, integers)):
        return [column.values.cast(pa.decimal128(20, 0)) for column in pair]
    return [column.values for column in pair]


def among(column: TestedColumn, values: Sequence[Value | None], negated: bool) -> pc.Expression:
    """Returns an expression that tests a column for any of the literals.

    A null matches only if None is among them.
    """
    given = [value for value in values if value is not None]
    is_null = pc.scalar(True) if pa.types.is_null(column.type) else column.values.is_null()
    found = pc.scalar(False)
    if given and not pa.types.is_null(column.type):
        found = _matches(column.plain(), given)
    if negated:
        return ~found & ~is_null
    return found | is_null if len(given) < len(values) else found


def _matches(column: TestedColumn, values: Sequence[Value]) -> pc.Expression:
    if _counts_in_ticks(column.type):
        least, most = _range(column.type)
        ticks = (_ticks(column, value) for value in values)
        whole = [int(tick) for tick in ticks if tick.denominator == 1 and least <= tick <= most]
        wanted = _from_ticks(whole, column.type)
    elif compat.is_text(column.type) and any(isinstance(value, int) for value in values):
        # Folders such as month=03 are text, so that they keep their zeros.
        texts = [value for value in values if not isinstance(value, int)]
        numbers = "|".join(str(value) for value in values if isinstance(value, int))
        found = pc.match_substring_regex(column.values, f"(?i)^0*({numbers})$")
        return found | _matches(column, texts) if texts else found
    else:
        wanted = pa.array([_as_its_type(column, value) for value in values], column.type)
        if pa.types.is_floating(column.type):  # `isin` tells 0.0 from -0.0, so add the other.
            numbers = wanted.to_pylist()
            wanted = pa.array(numbers + [-item for item in numbers if not item], column.type)
    return column.values == wanted[0] if len(wanted) == 1 else column.values.isin(wanted)


def _as_its_type(column: TestedColumn, value: Value) -> Value:
    """Returns a literal as a value for a column of text, bytes, booleans or floats."""
    if is_bytes(column.type) and isinstance(value, str | bytes):
        try:
            stored = value.encode() if isinstance(value, str) else value
            return stored.decode() if compat.is_text(column.type) else stored
        except UnicodeError:
            raise column.misfit(value) from None
    if is_bytes(column.type):
        raise column.misfit(
            value,
            "Put the value in quotes to compare as text, or make the column a number "
            "(partition_types, --partition-type; schema, --schema).",
        )
    if pa.types.is_boolean(column.type) and str(value).lower() in _TRUTHS:
        return _TRUTHS[str(value).lower()]
    if pa.types.is_floating(column.type):
        try:
            return float(value)
        except (OverflowError, ValueError):
            pass
    is_nested = pa.types.is_nested(column.type)
    raise column.misfit(value, "Test it with `is None`, or name a part as a.b." * is_nested)


def _counts_in_ticks(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_decimal(data_type) or is_time(data_type)


def _range(data_type: pa.DataType) -> tuple[int, int]:
    if pa.types.is_decimal(data_type):
        return 1 - 10**data_type.precision, 10**data_type.precision - 1
    least = 0 if pa.types.is_unsigned_integer(data_type) else -(2 ** (data_type.bit_width - 1))
    return least, least + 2**data_type.bit_width - 1


def _from_ticks(ticks: list[int], data_type: pa.DataType) -> pa.Array:
    if pa.types.is_decimal(data_type):
        return pa.array([Decimal(f"{tick}e{-data_type.scale}") for tick in ticks], data_type)
    if pa.types.is_integer(data_type):
        return pa.array(ticks, data_type)
    return pa.array(np.array(ticks, f"i{data_type.bit_width // 8}")).view(data_type)


def _ticks(column: TestedColumn, value: Value) -> Fraction:
    """Returns a literal as an exact number of the column's ticks."""
    data_type = column.type
    try:
        if not is_time(data_type) or pa.types.is_duration(data_type):
            # By way of text, so that 0.1 is a tenth.
            number = Decimal(int(value) if isinstance(value, int) else str(value))
            number = max(-Decimal(_FAR_OUT), min(number, Decimal(_FAR_OUT)))
            if number and number.adjusted() < -100:
                number = (1 / Decimal(_FAR_OUT)).copy_sign(number)
            return Fraction(number) * Fraction(10) ** int(getattr(data_type, "scale", 0))
        if not isinstance(value, str):
            raise ValueError("not text")
        seconds = _seconds(value, data_type)
    except (ArithmeticError, TypeError, ValueError):
        raise column.misfit(value) from None
    if pa.types.is_date32(data_type):
        return seconds / _DAY_SECONDS
    return seconds * _PER_SECOND["ms" if pa.types.is_date(data_type) else compat.unit_of(data_type)]


def _seconds(text: str, data_type: pa.DataType) -> Fraction:
    """Parses a time into exact seconds. A time without a zone is in the column's zone."""
    unit = "ns" if re.search(r"\.\d{7}", text) else "us"
    make = pa.time64 if pa.types.is_time(data_type) else pa.timestamp
    time = cast(pa.array([text]), make(unit))
    zone, shift = (not _HAS_ZONE.search(text) and getattr(data_type, "tz", None)) or "", 0
    if offset := re.fullmatch(r"([+-])(\d\d):?(\d\d)", zone):  # Older pyarrow takes only names.
        shift = int(offset[1] + "60") * (60 * int(offset[2]) + int(offset[3]))
    elif zone:
        time = pc.assume_timezone(time, zone, ambiguous="earliest", nonexistent="latest")
    return Fraction(time.view(pa.int64())[0].as_py(), _PER_SECOND[unit]) - shift
