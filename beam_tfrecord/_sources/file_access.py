"""Opens a table's file for Arrow to read, and reads the headers inside a file in few requests."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import BinaryIO, TypeAlias

import pyarrow as pa

from beam_tfrecord._files import storage

CUT = "the file is cut"
_MAX_METADATA_BYTES = 1 << 28

ArrowInput: TypeAlias = "pa.NativeFile | BinaryIO"


def for_arrow(path: str, file: BinaryIO) -> AbstractContextManager[ArrowInput]:
    """Returns the object through which Arrow should read an open file."""
    # Arrow's own file needs no GIL, but takes only names that are valid UTF-8.
    if storage.is_remote(path) or not path.isprintable():
        return nullcontext(file)
    return closing(pa.OSFile(path))


@contextmanager
def opened_for_arrow(path: str, size: int) -> Iterator[ArrowInput]:
    with storage.open_for_reading(path, size) as file, for_arrow(path, file) as source:
        yield source


class Window:
    """Reads the small headers between a file's blocks, with a buffer. Damage raises ValueError."""

    def __init__(self, file: BinaryIO, path: str, size: int) -> None:
        self._file, self._size = file, size
        # On an object store one request serves the headers of many small blocks.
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
