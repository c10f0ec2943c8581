"""Lets workers share the reading that must come before an input can be planned."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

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
_V = TypeVar("_V")

# What reading one share returns. Its type is known only to the code that made the share, and the
# code in between passes it on unread.
Finding: TypeAlias = Any


class Share(NamedTuple):
    """One worker's part in opening an input: reading some files. It and its result must pickle."""

    read: Callable[[], object]
    size: int  # roughly the bytes that it reads


@dataclass(frozen=True)
class Unopened(Generic[_T]):
    """An input whose files are matched but not yet read. It pickles, for a worker to open."""

    # Takes the findings of all shares, in order. Given None, it reads the files itself.
    open: Callable[[Sequence[Finding] | None], _T]
    shares: Callable[[], Iterable[Share]] = tuple

    @classmethod
    def already_open(cls, opened: _T) -> "Unopened[_T]":
        return cls(partial(_ignore_findings, opened))

    def then(self, function: Callable[[_T], _U]) -> "Unopened[_U]":
        """Returns an input that opens as this one does, and then passes through `function`."""
        return Unopened(partial(_compose, self.open, function), self.shares)


def _ignore_findings(opened: _T, findings: object) -> _T:
    return opened


def _compose(first: Callable[[_V], _T], second: Callable[[_T], _U], findings: _V) -> _U:
    return second(first(findings))


def shared_out(files: Sequence[Match], reads_footers: bool) -> Iterator[tuple[slice, int]]:
    """Divides files into shares. Yields each share's slice of `files`, and its size in bytes."""
    least = SHARE_BYTES // _FOOTERS_IN_A_SHARE
    sizes = [least if reads_footers else max(least, file.size) for file in files]
    wanted, start, size = max(SHARE_BYTES, -(-sum(sizes) // MOST_SHARES)), 0, 0
    for end, file_size in enumerate(sizes, 1):
        size += file_size
        if size >= wanted or end == len(sizes):
            yield slice(start, end), size
            start, size = end, 0


def read_each(read: Callable[[int], _T], files: Sequence[Match]) -> Iterator[_T]:
    """Yields `read(number)` for the number of each file in order, reading several at once."""

    def read_once(number: int) -> _T:
        with asking_once(storage.File(files[number].path, files[number].size)):
            return read(number)

    cores, numbers = min(usable_cores(), 8), range(len(files))
    if not files or not storage.is_remote(files[0].path):
        return map_ahead(read_once, numbers, cores)
    # Reading a small remote file is mostly waiting, so many small files are read at once.
    sizes = [min(file.size, WHOLE_BYTES) for file in files]
    return map_ahead(read_once, numbers, FILES_AT_ONCE, sizes, max(cores, 4) * WHOLE_BYTES)
