"""Reading ahead in a stream of chunks."""

from collections.abc import Iterable, Iterator
from typing import Protocol, TypeAlias

Bytes: TypeAlias = bytes | memoryview

READ_BYTES = 1 << 20


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class ByteStream:
    """Holds only bytes that have arrived, so a false length cannot make it allocate."""

    def __init__(self, chunks: Iterable[Bytes], position: int = 0) -> None:
        self._chunks = iter(chunks)
        self._ahead = memoryview(b"")
        self.position = position

    def peek(self, size: int) -> memoryview:
        """At least `size` bytes, unless the stream ends first."""
        if len(self._ahead) < size:
            pieces: list[Bytes] = [self._ahead] if self._ahead else []
            total = len(self._ahead)
            while total < size and (chunk := next(self._chunks, None)) is not None:
                pieces.append(chunk)
                total += len(chunk)
            self._ahead = memoryview(pieces[0] if len(pieces) == 1 else b"".join(pieces))
        return self._ahead

    def skip(self, size: int) -> None:
        """Drops bytes that `peek` has shown."""
        self._ahead = self._ahead[size:]
        self.position += size

    def read(self, size: int) -> memoryview:
        data = self.peek(size)[:size]
        self.skip(len(data))
        return data

    def read_some(self, most: int) -> memoryview:
        return self.read(min(most, len(self.peek(1))))

    def discard(self, size: int) -> bool:
        """Drops bytes without holding them all. False if the stream ends first."""
        while size and (data := self.read_some(size)):
            size -= len(data)
        return size == 0

    def at_end(self) -> bool:
        return not self.peek(1)


def file_chunks(
    file: Readable, limit: int | None = None, size: int = READ_BYTES
) -> Iterator[bytes]:
    """Up to `limit` bytes, or else to the stream's end, whatever size its file system lists."""
    while limit != 0 and (chunk := file.read(size if limit is None else min(size, limit))):
        if limit is not None:
            limit -= len(chunk)
        yield chunk
