"""Warnings about results that are allowed, but are seldom what the user meant."""

import logging
import threading
from collections.abc import Collection, Iterator

import pyarrow as pa

from beam_tfrecord._arrow.types import is_time

from .leaves import Leaf
from .mapping import EVERY_OTHER_COLUMN, ColumnMapping

_LOG = logging.getLogger("beam_tfrecord")
_LOCK = threading.Lock()
_logged: set[tuple[str, str]] = set()

_SELECTING_OPTIONS = ("columns", "exclude")
_ONLY_IN_LISTS = (
    "It applies only to nulls inside lists. Any other null is left out, or written as nulls "
    "(--nulls) says. To store a value in its place, pass fill_nulls (--fill-nulls)."
)


def warn_once(message: str, scope: str = "") -> None:
    """Logs a warning, unless this process has already logged it for the same scope."""
    with _LOCK:
        if (message, scope) in _logged:
            return
        _logged.add((message, scope))
    _LOG.warning("%s", message)


def idle_options(
    mapping: ColumnMapping, leaves: list[Leaf], absent_columns: Collection[str]
) -> Iterator[str]:
    """Yields a warning for each option that can have no effect on these leaves."""
    fills = mapping.null_items.get(EVERY_OTHER_COLUMN, "error") not in ("error", "drop")
    if fills or any(option not in _SELECTING_OPTIONS for option, _ in mapping.named_columns()):
        yield from _idle_column_options(mapping, leaves, absent_columns, fills)
    if "time_unit" in mapping.stated and mapping.time_unit != "us":
        times = [leaf.type for leaf in leaves if is_time(leaf.type)]
        if times and all(map(pa.types.is_date, times)):
            yield (
                "time_unit has no effect on dates, which are stored as days. "
                "To store one in that unit, make it a timestamp first."
            )


def _idle_column_options(
    mapping: ColumnMapping, leaves: list[Leaf], absent_columns: Collection[str], fills: bool
) -> Iterator[str]:
    """Yields the warnings for options that name columns, and for a `null_items` that `fills`."""
    written = {path for leaf in leaves for path in leaf.paths}.union(absent_columns)
    # A column of the null type may be a list in the next batch.
    lists = [leaf for leaf in leaves if leaf.depth or leaf.tensor or pa.types.is_null(leaf.type)]
    with_items = {path for leaf in lists for path in leaf.paths}.union(absent_columns)
    scalars = {path for leaf in leaves if leaf.is_scalar for path in leaf.paths}
    for option, name in mapping.named_columns():
        if option not in _SELECTING_OPTIONS and name not in written:
            advice = "To write it, name it in columns (--columns)."
            if name in mapping.exclude:
                advice = "It is excluded, or names a partition's folder."
            yield f'{option} has no effect on "{name}", which is not written. {advice}'
        elif option == "fill_nulls" and name not in scalars and name not in absent_columns:
            yield (
                f'fill_nulls has no effect on "{name}", which is a list. '
                "For nulls inside it, pass null_items (--null-items)."
            )
        elif option == "null_items" and name not in with_items:
            yield f'null_items has no effect on "{name}", which is not a list. {_ONLY_IN_LISTS}'
    if fills and not with_items:
        yield f"null_items has no effect, as no column is a list. {_ONLY_IN_LISTS}"
