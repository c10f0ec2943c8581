from collections.abc import Callable
from typing import Any, TypeVar

_Buffer = TypeVar("_Buffer")

def buckets(
    offsets: Any,
    data: Any,
    modulus: int,
    allocate: Callable[[int], _Buffer],
    portable: bool = False,
) -> _Buffer:
    """Returns an int64 for each key: its SHA-256 modulo `modulus`.

    `portable` avoids the processor's SHA instructions.
    """
