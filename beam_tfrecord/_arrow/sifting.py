"""Finds the rows that make a batch fail, so that the rest can go on."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from beam_tfrecord._errors import RowError

from .arrays import Indices

_T = TypeVar("_T")


def sift(count: int, attempt: Callable[[Indices], _T]) -> tuple[_T | None, dict[int, str]]:
    """Calls `attempt` on the row numbers below `count`, leaving out those that raise RowError.

    Returns its result for the good rows (None if there are none), and the reason for each bad row.
    """
    rows = np.arange(count, dtype=np.int64)
    bad: dict[int, str] = {}
    while len(rows):
        try:
            return attempt(rows), dict(sorted(bad.items()))
        except RowError as error:
            # The loop then tries all remaining rows together, because rows that pass apart can
            # still conflict, as when a feature has two kinds.
            bad[int(rows[error.row])] = error.without_position()
            _search(rows[error.row + 1 :], attempt, bad, rows[: min(1, error.row)])
            rows = rows[~np.isin(rows, list(bad))]
    return None, dict(sorted(bad.items()))


def _search(
    rows: Indices, attempt: Callable[[Indices], object], bad: dict[int, str], lead: Indices
) -> None:
    """Adds the failing rows among `rows` to `bad`.

    It tries runs of rows that grow while they pass, so that many bad rows cost only linear time.
    Each run starts with `lead`, an earlier row, so that where rows conflict the same side always
    wins.
    """
    size = 1
    while len(rows):
        run = np.concatenate([lead, rows[:size]])
        try:
            attempt(run)
        except RowError as error:
            bad[int(run[error.row])] = error.without_position()
            if error.row < len(lead):
                lead = lead[:0]
            else:
                rows, size = rows[error.row - len(lead) + 1 :], max(1, size // 2)
        else:
            lead, rows, size = run[:1], rows[size:], size * 4
