"""Compares a column with a condition's literals, after casting those to the column's type.

Integers, decimals and times count in ticks. A literal may fall between two ticks or outside their
range, so it is first made an exact fraction, and never rounded to a value that would match.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.casts import cast
from beam_tfrecord._arrow.types import is_bytes, is_time, item_type, wrapped_type

Operator: TypeAlias = Callable[[Any, Any], Any]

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
        """Returns a comparison whose result is known for every value but a null."""
        return self.values.is_valid() if truth else pc.scalar(False)

    def misfit(self, value: object, way_out: str = "") -> Misfit:
        if not way_out and is_time(self.type):
            way_out = "Write a time in quotes, as '2026-03-05' or '2026-03-05 12:30:00'."
        return Misfit(
            f'"{self.path}" is {self.type}, which cannot be compared with {value!r}.\n'
            + (way_out or "Give a value of its type.")
        )


def is_local_time(column: TestedColumn, value: Any) -> bool:
    """Returns whether a literal, or one of a list, takes its zone from the column."""
    texts = [own for own in (value if isinstance(value, list) else [value]) if isinstance(own, str)]
    return pa.types.is_timestamp(column.plain().type) and not all(map(_HAS_ZONE.search, texts))


def zone_of(data_type: pa.DataType) -> str:
    """A time that has no zone becomes the same feature as one in UTC."""
    return "UTC" if data_type.tz in (None, "+00:00", "Etc/UTC", "GMT") else str(data_type.tz)


def compared(column: TestedColumn, op: Operator, value: Any, negated: bool) -> pc.Expression:
    """Compares with another column or, by `<`, `<=`, `>` or `>=`, with a literal."""
    column = column.plain()
    if pa.types.is_null(column.type):
        return pc.scalar(False)
    if isinstance(value, TestedColumn):
        if pa.types.is_null(value.type):
            return pc.scalar(False)
        result = op(*_alike(column, value.plain()))
    elif _counts_in_ticks(column.type):
        rounded = math.ceil if op in (operator.lt, operator.ge) else math.floor
        ticks, (least, most) = rounded(_ticks(column, value)), _range(column.type)
        if not least <= ticks <= most:
            return column.always(op(0, ticks) != negated)
        result = op(column.values, _from_ticks([ticks], column.type)[0])
    else:
        result = op(column.values, pa.scalar(_as_its_type(column, value), column.type))
    return ~result if negated else result


def _alike(*pair: TestedColumn) -> list[pc.Expression]:
    """Arrow's own choice of a common type fails on large integers, in the middle of a job."""
    integers = [own.type for own in pair if pa.types.is_integer(own.type)]
    if integers and any(pa.types.is_floating(own.type) for own in pair):
        return [own.values.cast(pa.float64(), safe=False) for own in pair]
    if pa.uint64() in integers and any(map(pa.types.is_signed_integer, integers)):
        return [own.values.cast(pa.decimal128(20, 0)) for own in pair]
    return [own.values for own in pair]


def among(column: TestedColumn, values: Sequence[Any], negated: bool) -> pc.Expression:
    """Tests for any of the literals. Only a None among them matches a null."""
    given = [value for value in values if value is not None]
    is_null = pc.scalar(True) if pa.types.is_null(column.type) else column.values.is_null()
    found = pc.scalar(False)
    if given and not pa.types.is_null(column.type):
        found = _matches(column.plain(), given)
    if negated:
        return ~found & ~is_null
    return found | is_null if len(given) < len(values) else found


def _matches(column: TestedColumn, values: Sequence[Any]) -> pc.Expression:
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
        if pa.types.is_floating(column.type):  # A set of values tells 0.0 from -0.0.
            numbers = wanted.to_pylist()
            wanted = pa.array(numbers + [-item for item in numbers if not item], column.type)
    return column.values == wanted[0] if len(wanted) == 1 else column.values.isin(wanted)


def _as_its_type(column: TestedColumn, value: Any) -> Any:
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


def _ticks(column: TestedColumn, value: Any) -> Fraction:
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
    """Parses a time. One without a zone is in the column's own."""
    unit = "ns" if re.search(r"\.\d{7}", text) else "us"
    make = pa.time64 if pa.types.is_time(data_type) else pa.timestamp
    time = cast(pa.array([text]), make(unit))
    zone, shift = (not _HAS_ZONE.search(text) and getattr(data_type, "tz", None)) or "", 0
    if offset := re.fullmatch(r"([+-])(\d\d):?(\d\d)", zone):  # Older pyarrow takes only names.
        shift = int(offset[1] + "60") * (60 * int(offset[2]) + int(offset[3]))
    elif zone:
        time = pc.assume_timezone(time, zone, ambiguous="earliest", nonexistent="latest")
    return Fraction(time.view(pa.int64())[0].as_py(), _PER_SECOND[unit]) - shift
