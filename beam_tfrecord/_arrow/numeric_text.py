"""Parses text as numbers, where Arrow's own casts would wrap, overflow or crash."""

import pyarrow as pa
import pyarrow.compute as pc

from .arrays import numbers
from .compat import text_to_decimal

_MAX_DIGITS = 76  # of a decimal256
_DECIMAL = (
    r"^[+-]?0*(?P<whole>[0-9]*)\.?(?P<fraction>[0-9]*)(?:[eE]\+?(?P<exponent>-?[0-9]{1,3}))?$"
)


def parse_floats(text: pa.Array) -> pa.Array:
    """Parses text as float64. Raises ValueError if a finite number would become infinite."""
    values = text.cast(pa.float64())
    spelt_out = pc.match_substring(text, "inf", ignore_case=True)
    if pc.any(pc.and_not(pc.is_inf(values), spelt_out)).as_py():
        raise ValueError("too large")
    return values


def parse_decimals(text: pa.Array, target: pa.DataType) -> pa.Array:
    """Parses text as decimals. Raises ValueError for a value that does not fit `target`.

    The digits are counted first, because Arrow's cast wraps around when it has no room for them,
    and crashes on a large exponent.
    """
    parts = pc.extract_regex(text.drop_null().cast(pa.string()), _DECIMAL)
    if parts.null_count:
        raise ValueError("not a decimal")
    if len(parts):
        whole, fraction = (numbers(pc.binary_length(parts.field(index))) for index in (0, 1))
        exponent = numbers(
            pc.if_else(pc.equal(parts.field(2), ""), "0", parts.field(2)).cast(pa.int32())
        )
        needed = (
            whole + fraction,
            whole + exponent + max(0, target.scale),
            fraction - exponent - min(0, target.scale),
        )
        if max(digits.max() for digits in needed) > _MAX_DIGITS:
            raise ValueError("too many digits")
    return text_to_decimal(text, pa.decimal256(_MAX_DIGITS, target.scale)).cast(target)
