"""Lets workers share the reading that must come before an input can be planned."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._files import storage
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._files.stores.downloads import FILES_AT_ONCE, WHOLE_BYTES, asking_once
from beam_tfrecord._read_ahead import map_ahead

SHARE_BYTES = 64 << 20
# One worker gathers the findings of all shares, and each has a copy of the schema.
MOST_SHARES = 1024
_FOOTERS_IN_A_SHARE = 256

_T = TypeVar("_T")
_U = TypeVar("_U")


class Share(NamedTuple):
    """The reading of some of an input's files. It must pickle, and so must what it finds."""

    read: Callable[[], object]
    size: int  # roughly the bytes that it reads


@dataclass(frozen=True)
class Unopened(Generic[_T]):
    """An input whose files are matched. It pickles, so that another worker can open it."""

    # Takes the findings of all shares, in order. Given None, it reads the files itself.
    open: Callable[[Sequence[Any] | None], _T]
    shares: Callable[[], Iterable[Share]] = tuple

    @classmethod
    def already_open(cls, opened: _T) -> "Unopened[_T]":
        return cls(partial(_as_it_is, opened))

    def then(self, function: Callable[[_T], _U]) -> "Unopened[_U]":
        return Unopened(partial(_after, self.open, function), self.shares)


def _as_it_is(opened: _T, findings: object) -> _T:
    return opened


def _after(first: Callable[[Any], _T], second: Callable[[_T], _U], findings: Any) -> _U:
    return second(first(findings))


def shared_out(files: Sequence[Match], reads_footers: bool) -> Iterator[tuple[slice, int]]:
    """Yields the files of each share, and its size."""
    least = SHARE_BYTES // _FOOTERS_IN_A_SHARE
    sizes = [least if reads_footers else max(least, file.size) for file in files]
    wanted, start, size = max(SHARE_BYTES, -(-sum(sizes) // MOST_SHARES)), 0, 0
    for end, own in enumerate(sizes, 1):
        size += own
        if size >= wanted or end == len(sizes):
            yield slice(start, end), size
            start, size = end, 0


def read_each(read: Callable[[int], _T], files: Sequence[Match]) -> Iterator[_T]:
    """Calls a function that reads through the file of a given number, for files side by side."""

    def read_once(number: int) -> _T:
        with asking_once(storage.File(files[number].path, files[number].size)):
            return read(number)

    cores, numbers = min(usable_cores(), 8), range(len(files))
    if not files or not storage.is_remote(files[0].path):
        return map_ahead(read_once, numbers, cores)
    # A small file is mostly waited for, so more of those are read at once.
    sizes = [min(file.size, WHOLE_BYTES) for file in files]
    return map_ahead(read_once, numbers, FILES_AT_ONCE, sizes, max(cores, 4) * WHOLE_BYTES)
