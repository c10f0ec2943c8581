"""Lets code that does not import Beam report the counters that docs/transforms.md lists."""

from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeAlias, TypeVar

# A function that adds an amount to the named counter. Call it on the task's own thread only: Beam
# drops what any other thread counts.
Count: TypeAlias = Callable[[str, int], None]

_P = ParamSpec("_P")
_T = TypeVar("_T")

_TALLY: ContextVar[Counter[str] | None] = ContextVar("tally", default=None)


def count_nothing(name: str, amount: int) -> None:
    """The `Count` of a job that runs without Beam."""


def tally(name: str, amount: int) -> None:
    """Adds an amount to the totals of the enclosing `tallied` call. Outside one it does nothing."""
    if (amounts := _TALLY.get()) is not None:
        amounts[name] += amount


def tallied(
    function: Callable[_P, _T], *arguments: _P.args, **keywords: _P.kwargs
) -> tuple[_T, Counter[str]]:
    """Calls a function, and returns its result with the amounts that it passed to `tally`.

    Adding the amounts to the real counters is left to the caller, because the call may run on
    another thread, or be one of several attempts.
    """
    amounts: Counter[str] = Counter()
    token = _TALLY.set(amounts)
    try:
        return function(*arguments, **keywords), amounts
    finally:
        _TALLY.reset(token)
