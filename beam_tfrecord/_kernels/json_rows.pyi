from collections.abc import Callable
from typing import Any

# What a path has held, as bits. The last three say more of a number.
BOOLEAN: int
NUMBER: int
STRING: int
LIST: int
OBJECT: int
LONG: int  # a whole number that a float may round
HUGE: int  # one that is too large for int64
POINT: int  # one that is written as a float
FRACTION: int  # and that may not be whole
# A path's rule has the kinds that it must not hold, and perhaps one of these.
IGNORED: int  # nothing inside it is a path
QUOTED: int  # nor here, and any value but null becomes a string of its text
# Faults.
NO_OBJECT: int
OPEN_STRING: int
BAD_ESCAPE: int
BAD_SYNTAX: int
TOO_DEEP: int
TOO_MANY_VALUES: int
REPEATED_KEY: int
WRONG_KIND: int

def rows_end(data: Any, max_depth: int, max_values: int, max_objects: int) -> int:
    """Returns the end of the last whole row, or of the one that reaches `max_objects`.

    A row with a fault ends with its first line.
    """

def survey(
    data: Any,
    max_depth: int,
    max_values: int,
    max_paths: int,
    rule_of: Callable[[int, bytes | None], int],
    quoted: Any = None,
) -> tuple[bytes, list[tuple[int, list[int]]], int]:
    """Walks whole rows. Paths are numbered as they are met, and the row itself is path 0.

    `rule_of` gets each new one's parent, and its key as written, or None for a list's items.
    `quoted` gets the text with the rules applied, and needs three times the room.

    Returns four int64 for each row: start, end, fault and the fault's path. Then for each path its
    bits, and where it first held each of the five kinds. Then the size of `quoted`.
    Raises OverflowError for too many paths.
    """
