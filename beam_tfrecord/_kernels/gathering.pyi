from collections.abc import Callable
from typing import Any, TypeVar

_Buffer = TypeVar("_Buffer")

def gather(
    batches: list[tuple[Any, Any]], picks: Any, allocate: Callable[[int], _Buffer]
) -> tuple[_Buffer, _Buffer]:
    """Returns the offsets and bytes of the picked records, numbered through all the batches.

    Each batch is its offsets and its bytes, and `picks` is a buffer of int64.
    """
