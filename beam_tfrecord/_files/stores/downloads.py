"""Reads a store's files in few requests, which overlap each other and the work on their bytes."""

import io
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar, copy_context
from itertools import chain, islice
from operator import itemgetter
from typing import TYPE_CHECKING, TypeVar

from beam_tfrecord._read_ahead import map_ahead

from . import is_remote, reporting, store_of
from .store import File, changed_error, side_by_side

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# The least to ask for, since a smaller request is no faster. Most headers and footers fit in it.
LEAST_BYTES = 64 << 10
CHUNK_BYTES = 8 << 20
# A file of up to this size is fetched in one request, if most of it will be read.
WHOLE_BYTES = 16 << 20
AHEAD_BYTES = 64 << 20  # the total size of the files that are opened before their turn
FILES_AT_ONCE = 16

_CHUNKS_AT_ONCE = 3
# The last few answers of up to this size are kept, since they are mostly the file's two ends.
_SMALL_BYTES, _KEPT_ANSWERS = 1 << 20, 4
_PREFETCH_BYTES = 128 << 20
_GAP_BYTES = 1 << 20  # Reading through a gap of this size costs less than a second request.

_T = TypeVar("_T")
_R = TypeVar("_R")


class _FileCache:
    """The bytes that have been fetched of one file. A fetch fails if the file has changed."""

    def __init__(
        self, url: str, listed_size: int | None = None, is_read_whole: bool = False
    ) -> None:
        self.url, self.listed_size, self._is_read_whole = url, listed_size, is_read_whole
        self._size: int | None = None
        self._version: object = None
        self._whole: bytes | None = None
        self._small: deque[tuple[int, bytes]] = deque(maxlen=_KEPT_ANSWERS)
        self._prefetched: list[tuple[int, bytes]] = []

    def _fetch(self, start: int, size: int) -> bytes:
        size = size if self._size is None else min(size, self._size - start)
        if size <= 0:
            return b""
        with reporting(self.url, "read it"):
            data, file_size, version = store_of(self.url).fetch(self.url, start, size)
        if len(data) < size and (data or not start or self._size is not None):
            file_size = start + len(data)
        for known, told in ((self._size, file_size), (self._version, version)):
            if None not in (known, told) and known != told:
                raise changed_error(self.url)
        self._size = self._size if file_size is None else file_size
        self._version = version or self._version
        if len(data) == self._size:
            self._whole = data
        elif len(data) <= _SMALL_BYTES:
            self._small.append((start, data))
        return data

    @property
    def is_all_here(self) -> bool:
        return self._whole is not None

    def fetch_whole_if_small(self) -> None:
        most = WHOLE_BYTES if self._is_read_whole else 2 * LEAST_BYTES
        if self._size is None and self.listed_size is not None and self.listed_size <= most:
            self._fetch(0, self.listed_size + 1)  # One byte more shows where the file ends.

    def size(self) -> int:
        """Returns the file's current size.

        Callers mostly read the file's end next, so the size is learnt by fetching the end if
        possible.
        """
        self.fetch_whole_if_small()
        if self._size is None and self.listed_size is not None:
            self._fetch(max(0, self.listed_size - LEAST_BYTES), LEAST_BYTES + 1)
        if self._size is None:
            with reporting(self.url, "read it"):
                if (found := store_of(self.url).find(self.url)) is None:
                    raise FileNotFoundError("No such file")
            self._size = found.size
            # The size may be of another version, which only a fetch would show.
            if self._version and not self._fetch(max(0, found.size - LEAST_BYTES), LEAST_BYTES):
                raise changed_error(self.url)
        return self._size

    def read(self, start: int, size: int) -> bytes:
        self.fetch_whole_if_small()
        if self._whole is not None:
            return self._whole[start : start + size]
        data = b""
        while len(data) < size and (more := self._cached(start + len(data), size - len(data))):
            data += more
        if missing := size - len(data):
            data += self._fetch(start + len(data), max(missing, LEAST_BYTES))[:missing]
        if len(data) < size and self._size is None and self._version:
            self.size()  # This raises an error if a shorter file has replaced the one being read.
        return data

    def _cached(self, start: int, size: int) -> bytes:
        """Returns the start of a range, as far as one earlier fetch has it, or else b""."""
        nearest = bisect_right(self._prefetched, start, key=itemgetter(0))
        for first, held in (*self._prefetched[max(0, nearest - 1) : nearest], *self._small.copy()):
            if first <= start < first + len(held):
                return held[start - first : start - first + size]
        return b""

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._prefetched = []
        merged: list[list[int]] = []
        for start, end in sorted(ranges) if self._whole is None else ():
            if merged and start - merged[-1][1] <= _GAP_BYTES:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        if sum(end - start for start, end in merged) <= _PREFETCH_BYTES:
            # One connection cannot fill the machine's bandwidth, so a long range is cut up.
            cut = [
                (at, min(WHOLE_BYTES, end - at))
                for start, end in merged
                for at in range(start, end, WHOLE_BYTES)
            ]
            self._prefetched = side_by_side(lambda part: (part[0], self.read(*part)), cut)


# The files that have been opened in the enclosing `asking_once` block.
_OPENED: ContextVar[dict[str, _FileCache] | None] = ContextVar("opened", default=None)


class RemoteFile(io.RawIOBase):
    """A remote file to read. It holds no connection, and asks for nothing until it is read.

    `listed_size` saves a request. The file need no longer have that size.
    """

    def __init__(self, url: str, listed_size: int | None = None) -> None:
        opened = _OPENED.get()
        self._cache = ({} if opened is None else opened).setdefault(url, _FileCache(url))
        if self._cache.listed_size is None:
            self._cache.listed_size = listed_size
        self._position = 0

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetches the `(start, end)` ranges that will be read next, unless they are too large."""
        self._cache.prefetch(ranges)

    def read(self, size: int = -1, /) -> bytes:
        data = self._cache.read(self._position, self._cache.size() if size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        room = memoryview(buffer)
        data = self.read(len(room))
        room[: len(data)] = data
        return len(data)

    def chunks(self, limit: int | None) -> Iterator[bytes]:
        """Yields the next `limit` bytes, or all the rest, and fetches a few chunks ahead."""
        end = self._position + (limit if limit is not None else 2**62)
        first = self.read(min(CHUNK_BYTES, end - self._position))
        yield from filter(None, [first])
        if len(first) < CHUNK_BYTES or self._position == end:
            return
        end = min(end, self._cache.size())
        for chunk in map_ahead(
            lambda start: self._cache.read(start, min(CHUNK_BYTES, end - start)),
            range(self._position, end, CHUNK_BYTES),
            _CHUNKS_AT_ONCE,
        ):
            self._position += len(chunk)
            yield chunk

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence != io.SEEK_SET:
            offset += self._position if whence == io.SEEK_CUR else self._cache.size()
        self._position = offset
        return offset

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def _new_caches(file: File | None, is_read_whole: bool) -> dict[str, _FileCache]:
    """Returns a first value for `_OPENED`: an empty cache for the file, if its size is known."""
    return {file.path: _FileCache(*file, is_read_whole)} if file and file.size else {}


@contextmanager
def asking_once(read_whole: File | None = None) -> Iterator[None]:
    """In the block, a remote file that is opened again keeps what has been fetched of it.

    `read_whole` is a file of which the block will read most.
    """
    token = _OPENED.set(_new_caches(read_whole, is_read_whole=True))
    try:
        yield
    finally:
        _OPENED.reset(token)


def read_in_turn(
    read: Callable[[_T], Generator[_R, None, None]],
    items: Sequence[_T],
    files: Sequence[File],
    is_read_whole: bool = True,
    room: int = AHEAD_BYTES,
    at_once: int = FILES_AT_ONCE,
) -> Iterator[_R]:
    """Calls `read` for each item in order, and yields all that it yields.

    `files[n]` is the file that `read` opens for `items[n]`. Remote files of up to `room` bytes in
    all are begun before their turn, on threads. Each is read as in an `asking_once` block. `read`
    may not yield None.
    """
    if not files or not is_remote(files[0].path):
        for item in items:
            yield from read(item)
        return

    def begin(number: int) -> tuple[Generator[_R, None, None], Iterator[_R]]:
        context, source = copy_context(), read(items[number])
        context.run(_OPENED.set, caches := _new_caches(files[number], is_read_whole))

        def results() -> Iterator[_R]:
            while (result := context.run(next, source, None)) is not None:
                yield result

        rest = results()
        for cache in list(caches.values()):
            cache.fetch_whole_if_small()
            if cache.is_all_here:  # Decoding can wait: a result may be far larger than the file.
                return source, rest
        return source, chain(list(islice(rest, 1)), rest)

    sizes = [file.size for file in files]
    with closing(map_ahead(begin, range(len(items)), at_once, sizes, room)) as begun:
        for source, results in begun:
            with closing(source):
                yield from results
            del source, results  # This frees the file's bytes before the next file is fetched.
