"""How code that knows nothing of Beam reports the counters that docs/transforms.md lists."""

from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeAlias, TypeVar

# Adds an amount to the counter of a name. Call it on the task's own thread only: Beam drops
# what any other thread counts.
Count: TypeAlias = Callable[[str, int], None]

_P = ParamSpec("_P")
_T = TypeVar("_T")

_TALLY: ContextVar[Counter[str] | None] = ContextVar("tally", default=None)


def count_nothing(name: str, amount: int) -> None:
    """The `Count` of a job that runs without Beam."""


def tally(name: str, amount: int) -> None:
    """Adds an amount to what the enclosing `tallied` call returns, if there is one."""
    if (amounts := _TALLY.get()) is not None:
        amounts[name] += amount


def tallied(
    function: Callable[_P, _T], *arguments: _P.args, **keywords: _P.kwargs
) -> tuple[_T, Counter[str]]:
    """Returns a call's result, and the amounts that it passed to `tally`.

    The caller counts them, since the call may run on another thread, or be one of several tries.
    """
    amounts: Counter[str] = Counter()
    token = _TALLY.set(amounts)
    try:
        return function(*arguments, **keywords), amounts
    finally:
        _TALLY.reset(token)
