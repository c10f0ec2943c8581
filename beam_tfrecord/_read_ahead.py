"""Overlaps reading with the work on what was read."""

from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")


def read_ahead(items: Iterable[_T]) -> Generator[_T, None, None]:
    """Yields the items, fetching the next on a thread while the caller works on this one.

    No item may be None, which marks the end.
    """
    source = iter(items)

    def fetch() -> _T | None:
        return next(source, None)

    with ThreadPoolExecutor(1, "read") as thread:
        coming = thread.submit(fetch)
        while (item := coming.result()) is not None:
            coming = thread.submit(fetch)
            yield item
