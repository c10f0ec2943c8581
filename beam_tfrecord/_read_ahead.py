"""Overlaps reading with the work on what was read."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, copy_context
from itertools import repeat
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")

_this_thread = threading.local()


def _become_helper(starter: Context) -> None:
    """Marks a new thread as a helper, and gives it the context variables of the pool's creator."""
    _this_thread.is_helper = True
    for variable, value in starter.items():
        variable.set(value)


@contextmanager
def helper_threads(count: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """Yields a pool for use inside a generator. Its threads see the caller's context variables.

    Leaving the block waits for the pool's running work, except on a helper thread. The garbage
    collector may close an abandoned generator on any thread. If that is a helper, waiting could
    deadlock: the pool's work may be running on that very thread, or be waiting for it.
    """
    pool = ThreadPoolExecutor(count, name, _become_helper, (copy_context(),))
    try:
        yield pool
    finally:
        pool.shutdown(wait=not hasattr(_this_thread, "is_helper"), cancel_futures=True)


def read_ahead(items: Iterable[_T]) -> Generator[_T, None, None]:
    """Yields the items, fetching the next on a thread while the caller works on the current one.

    No item may be None, which marks the end.
    """
    source = iter(items)

    def fetch() -> _T | None:
        return next(source, None)

    with helper_threads(1, "read") as thread:
        next_item = thread.submit(fetch)
        while (item := next_item.result()) is not None:
            next_item = thread.submit(fetch)
            yield item


def map_ahead(
    function: Callable[[_T], _R],
    items: Iterable[_T],
    threads: int,
    sizes: Iterable[int] = repeat(0),
    room: int = 0,
) -> Generator[_R, None, None]:
    """Yields `function(item)` for each item in order, computed ahead on `threads` threads.

    An item is started beside others only if the sum of their `sizes` fits in `room`.
    """
    running: deque[tuple[Future[_R], int]] = deque()
    with helper_threads(threads, "ahead") as pool:
        for item, size in zip(items, sizes, strict=False):
            while running and size + sum(taken for _, taken in running) > room:
                yield running.popleft()[0].result()
            running.append((pool.submit(function, item), size))
            if len(running) > threads:
                yield running.popleft()[0].result()
        while running:
            yield running.popleft()[0].result()
