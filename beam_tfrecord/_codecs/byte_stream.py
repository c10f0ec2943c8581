"""Reading ahead in a stream of chunks."""

from collections.abc import Iterable, Iterator
from typing import Protocol, TypeAlias

from beam_tfrecord._arrow.arrays import allocate

Bytes: TypeAlias = bytes | memoryview

READ_BYTES = 1 << 20
_FIRST_ROOM_BYTES = 8 << 20


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class ByteStream:
    """Its memory grows only as bytes arrive, so a false length cannot make it allocate."""

    def __init__(self, chunks: Iterable[Bytes], position: int = 0) -> None:
        self._chunks = iter(chunks)
        self._ahead = memoryview(b"")
        self.position = position

    def peek(self, size: int) -> memoryview:
        """At least `size` bytes, unless the stream ends first."""
        ahead, room = self._ahead, memoryview(b"")
        while len(ahead) < size and (chunk := next(self._chunks, None)) is not None:
            total = len(ahead) + len(chunk)
            if not ahead:
                ahead = memoryview(chunk)
                continue
            if total > len(room):
                # Chunks are copied as they come, so that the codec can reuse its one buffer.
                wanted = min(size + READ_BYTES, max(2 * total, _FIRST_ROOM_BYTES))
                room = memoryview(allocate(max(total, wanted))).cast("B")
                room[: len(ahead)] = ahead
            room[len(ahead) : total] = chunk
            ahead = room[:total]
        self._ahead = ahead
        return ahead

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
