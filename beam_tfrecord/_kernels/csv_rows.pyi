from typing import Any, TypeAlias

# The delimiter, the quote and the escape as bytes, or -1; whether a value must end at its closing
# quote; and whether a quoted value with both a delimiter and a line break is a fault.
_Dialect: TypeAlias = tuple[int, int, int, bool, bool]

OPEN_QUOTE: int  # A value's quote is not closed where the value ends. Its row ends with that line.
HOLDS_ROWS: int

def rows_end(data: Any, dialect: _Dialect, only_first: bool = False) -> tuple[int, bool]:
    """Returns the end of the last whole row, or of the first, or else 0, and if any has a fault."""

def rows(data: Any, dialect: _Dialect) -> bytes:
    """Returns four int64 for each row but empty lines: start, end, fault and number of cells."""
