"""How code that knows nothing of Beam reports the counters that docs/transforms.md lists."""

from collections.abc import Callable
from typing import TypeAlias

# Adds an amount to the counter of a name. Call it on the task's own thread only: Beam drops
# what any other thread counts.
Count: TypeAlias = Callable[[str, int], None]


def count_nothing(name: str, amount: int) -> None:
    """The `Count` of a job that runs without Beam."""
