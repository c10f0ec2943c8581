"""Reads parts of a table's file, from an object store in few requests."""

import bisect
import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any, BinaryIO

import pyarrow as pa

from beam_tfrecord._codecs.byte_stream import file_chunks
from beam_tfrecord._files import storage

CUT = "the file is cut"
_MAX_METADATA_BYTES = 1 << 28
# The most that is held at once. A larger row group is streamed, a column at a time.
_PREFETCH_BYTES = 128 << 20
# Reading through a gap of this size costs less than a second request.
_GAP_BYTES = 1 << 20


class PrefetchingFile(io.RawIOBase):
    """A read-only file that serves many small reads from a few large requests."""

    def __init__(self, file: BinaryIO, size: int, most_bytes: int = _PREFETCH_BYTES) -> None:
        self._file, self._size, self._position = file, size, 0
        self._most_bytes = most_bytes
        self._starts: list[int] = []
        self._fetched: list[bytes] = []

    def prefetch(self, ranges: list[tuple[int, int]]) -> None:
        """Fetches the `(start, end)` ranges that will be read next, unless they are too large."""
        self._starts, self._fetched = [], []
        merged: list[list[int]] = []
        for start, end in sorted(ranges):
            if merged and start - merged[-1][1] <= _GAP_BYTES:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        if sum(end - start for start, end in merged) <= self._most_bytes:
            self._fetched = [self._fetch(start, end - start) for start, end in merged]
            self._starts = [start for start, _ in merged]

    def _fetch(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return b"".join(file_chunks(self._file, max(0, min(size, self._size - start)), size))

    def read(self, size: int = -1, /) -> bytes:
        size = self._size if size < 0 else size
        index = bisect.bisect_right(self._starts, self._position) - 1
        data = b""
        if index >= 0:
            start = self._position - self._starts[index]
            data = self._fetched[index][start : start + size]
        if len(data) < size:
            data += self._fetch(self._position + len(data), size - len(data))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def for_arrow(path: str, file: BinaryIO, size: int) -> AbstractContextManager[Any]:
    """Returns what Arrow should read an open file through."""
    # Arrow's own file needs no GIL, but takes only names that are valid UTF-8.
    if storage.is_remote(path) or not path.isprintable():
        return nullcontext(PrefetchingFile(file, size))
    return closing(pa.OSFile(path))


@contextmanager
def opened_for_arrow(path: str, size: int) -> Iterator[Any]:
    with storage.open_for_reading(path) as file, for_arrow(path, file, size) as source:
        yield source


class Window:
    """Reads the small headers that lie between a file's large parts. Damage raises ValueError."""

    def __init__(self, file: BinaryIO, path: str, size: int) -> None:
        self._file, self._size = file, size
        # On an object store one request serves the headers of many small parts.
        self._window_bytes = 1 << (18 if storage.is_remote(path) else 12)
        self._start, self._window = 0, b""

    def read(self, start: int, size: int) -> bytes:
        if start < 0 or size < 0 or start + size > self._size:
            raise ValueError(CUT)
        if size > _MAX_METADATA_BYTES:
            raise ValueError("a length in it is too large")
        if not self._start <= start <= start + size <= self._start + len(self._window):
            wanted = min(max(size, self._window_bytes), self._size - start)
            self._start, self._window = start, storage.read_range(self._file, start, wanted)
        return self._window[start - self._start :][:size]
