from collections.abc import Callable
from typing import Any, TypeAlias

# length, offsets, a byte for each item that is present; no buffers if every item has one child
_Level: TypeAlias = tuple[int, memoryview | None, memoryview | None]
# name, first row, kind, value count, values, byte offsets, levels (two for a feature list)
_Column: TypeAlias = tuple[bytes, int, int, int, memoryview, memoryview, list[_Level]]

class Malformed(Exception): ...
class WrongKind(Exception): ...
class HasFeatureLists(Exception): ...
class TooManyFeatures(Exception): ...

def decode_records(
    offsets: Any,
    data: Any,
    wanted: list[tuple[bytes, bool, int]] | None,
    sequences: bool,
    allocate: Callable[[int], Any],
) -> list[_Column]:
    """The columns in `wanted` (name, is a feature list, kind or 0 for any), or else all."""
