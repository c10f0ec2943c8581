from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

# A class, the int64 positions of its values, and the values: as a list or, if that is None, as
# their bytes and, for str and bytes, their int64 offsets. A bool takes one byte.
_Group: TypeAlias = tuple[type, bytearray, list[Any] | None, bytearray, bytearray]
# The names of a tuple's items, or what gives a row as a mapping.
_Reader: TypeAlias = tuple[str, ...] | Callable[[Any], Mapping[Any, Any]] | None

def split_rows(
    rows: list[Any], reader_of: Callable[[type], _Reader], most_keys: int
) -> list[tuple[Any, int, list[_Group]]]:
    """Returns each key, the first row that has it, and its values' groups, all as they were met.

    It ignores any new key once it has more than `most_keys`.
    """

def join_lists(lists: Iterable[Iterable[Any]]) -> tuple[bytearray, list[_Group]]:
    """Returns the lists' int64 offsets, and the groups of all their items."""

def size_of(value: Any, size_of_other: Callable[[Any], int]) -> int:
    """Returns a rough size in memory. It does not visit the items of a list of numbers.

    `size_of_other` measures what is neither a plain scalar, a dict, a list nor a tuple.
    """
