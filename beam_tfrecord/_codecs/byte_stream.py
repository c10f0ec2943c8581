"""Reads a sequence of chunks as one stream of bytes."""

from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, Protocol, TypeAlias

from beam_tfrecord._arrow.arrays import writable

Bytes: TypeAlias = bytes | memoryview

READ_BYTES = 1 << 20
_FIRST_ROOM_BYTES = 8 << 20


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class ByteStream:
    """A stream of bytes, made from chunks, that lets the caller look ahead.

    Its memory grows only as bytes arrive, so a false length in a file cannot make it allocate.
    """

    def __init__(self, chunks: Iterable[Bytes], position: int = 0) -> None:
        self._chunks = iter(chunks)
        self._ahead = memoryview(b"")
        self.position = position

    def peek(self, size: int) -> memoryview:
        """Returns at least `size` bytes, or all that are left, without consuming them."""
        ahead, room = self._ahead, memoryview(b"")
        while len(ahead) < size and (chunk := next(self._chunks, None)) is not None:
            total = len(ahead) + len(chunk)
            if not ahead:
                ahead = memoryview(chunk)
                continue
            if total > len(room):
                # Chunks are copied as they come, so that the codec can reuse its one buffer.
                wanted = min(size + READ_BYTES, max(2 * total, _FIRST_ROOM_BYTES))
                room = writable(max(total, wanted))
                room[: len(ahead)] = ahead
            room[len(ahead) : total] = chunk
            ahead = room[:total]
        self._ahead = ahead
        return ahead

    def skip(self, size: int) -> None:
        """Consumes bytes that `peek` has returned."""
        self._ahead = self._ahead[size:]
        self.position += size

    def read(self, size: int) -> memoryview:
        data = self.peek(size)[:size]
        self.skip(len(data))
        return data

    def read_some(self, most: int) -> memoryview:
        """Reads up to `most` bytes, fetching another chunk only if none are at hand."""
        return self.read(min(most, len(self.peek(1))))

    def discard(self, size: int) -> bool:
        """Consumes bytes without holding them all. Returns False if the stream ends first."""
        while size and (data := self.read_some(size)):
            size -= len(data)
        return size == 0

    def at_end(self) -> bool:
        return not self.peek(1)


class RewindableStream(ByteStream):
    """A stream that can go back to its start, by asking for its chunks again."""

    def __init__(self, chunks: Callable[[], Iterable[Bytes]], position: int = 0) -> None:
        self._from_start, self._start = chunks, position
        self.rewind()

    def rewind(self) -> None:
        super().__init__(self._from_start(), self._start)


def file_chunks(
    file: Readable, limit: int | None = None, size: int = READ_BYTES
) -> Iterator[bytes]:
    """Yields a file's next `limit` bytes, or all the rest, in chunks of at most `size`.

    The file ends when a read returns nothing, whatever size its file system lists.
    """
    while limit != 0 and (chunk := file.read(size if limit is None else min(size, limit))):
        if limit is not None:
            limit -= len(chunk)
        yield chunk


def read_range(file: BinaryIO, position: int, size: int) -> bytes:
    """Returns `size` bytes from `position` on, or fewer if the file ends first."""
    file.seek(position)
    return b"".join(file_chunks(file, size, size))
