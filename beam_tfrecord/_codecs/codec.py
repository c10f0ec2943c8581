"""What a codec provides, and the classes and helpers that codecs are built from."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np

from beam_tfrecord._arrow.arrays import byte_strings, writable
from beam_tfrecord._arrow.records import BATCH_BYTES, Records, bounded, framed, framed_offsets
from beam_tfrecord._kernels import framing

from .byte_stream import Bytes, ByteStream
from .seek_table import SeekTable

Write: TypeAlias = Callable[[Bytes], None]

# The most that one step of decompression returns, however well the file compresses.
OUTPUT_BYTES = 1 << 20
# The bytes that a thread compresses at a time.
PIECE_BYTES = 4 << 20
# Beam's reader fails if a zstd frame, or a bzip2 or xz stream, ends where one of its reads does.
BEAM_READ_BYTES = 16 << 20
# An empty chunk, yielded at the end of each gzip member, stream or frame whose checksum is right.
END_OF_MEMBER = memoryview(b"")

_NO_ROOM = memoryview(b"")
# Uncompressed records are framed and written in steps that stay in the cache.
_PLAIN_STEP_BYTES = 1 << 19


class StreamError(Exception):
    """The compressed bytes are damaged.

    `position`, if known, is an offset in the file that lies within the damaged frame.
    """

    def __init__(self, reason: str, position: int | None = None) -> None:
        super().__init__(reason)
        self.position = position


class CutStreamError(StreamError):
    """The compressed bytes end too early."""


def cut_short(name: str) -> StreamError:
    """Returns the error for a stream of the codec `name` that ends too early."""
    return CutStreamError(f"the {name} stream stops before its end, so the file is cut")


def read_exactly(source: ByteStream, size: int, name: str) -> memoryview:
    """Returns `size` bytes, or raises StreamError, naming the codec, if the stream ends first."""
    data = source.read(size)
    if len(data) < size:
        raise cut_short(name)
    return data


class Piece(NamedTuple):
    """Whole records that were compressed by themselves, so that any file can take them as is."""

    data: Bytes
    size: int  # before compression
    records: int
    checksum: int = 0  # of the bytes before compression, if the codec's trailer needs one


class Compressor:
    """The base class of the codecs' compressors. By itself it writes the bytes unchanged.

    A stream is made either of batches, with `add`, or of pieces, with `add_piece`.
    """

    @classmethod
    def compress_piece(cls, data: Bytes, records: int, level: int) -> Piece:
        """Compresses `data` as one piece. It holds this number of whole, framed records."""
        return Piece(data, len(data), records)

    def __init__(self, write: Write, level: int, threads: int) -> None:
        self._write, self._level = write, level

    def add(self, records: Records) -> None:
        for step in bounded(records, _PLAIN_STEP_BYTES):
            self._write(framed(step))

    def add_piece(self, piece: Piece) -> None:
        self._write(piece.data)

    def finish(self) -> None:
        pass

    def release(self) -> None:
        """Stops any threads, whether or not the stream was finished."""


class PieceCompressor(Compressor):
    """A compressor that cuts the records into pieces, and compresses those on threads.

    A piece takes as many records as fit, or one oversized record, so the output depends on neither
    threads nor batches. Records are framed straight into their piece, and not copied again.
    """

    def __init__(
        self, write: Write, level: int, threads: int, piece_bytes: int = PIECE_BYTES
    ) -> None:
        super().__init__(write, level, threads)
        self._piece_bytes = piece_bytes
        self._room, self._used, self._records = _NO_ROOM, 0, 0  # of the piece that is being filled
        self._pool = ThreadPoolExecutor(threads, "compress") if threads > 1 else None
        self._running: deque[tuple[Future[Piece], int]] = deque()
        self._running_bytes = 0
        # Enough stays queued to keep the threads busy while the next batch is made.
        self._most_running_bytes = BATCH_BYTES + threads * PIECE_BYTES

    def add(self, records: Records) -> None:
        ends, start = framed_offsets(records), 0
        offsets, payloads = byte_strings(records)
        while start < len(records):
            full = ends[start] + self._piece_bytes - self._used
            fitting = int(np.searchsorted(ends, full, side="right")) - 1
            end = max(fitting, start if self._used else start + 1)
            target = self._take_room(int(ends[end] - ends[start]))
            framing.frame(offsets[start : end + 1], payloads, target)
            self._records += end - start
            if end < len(records) or self._used >= self._piece_bytes:
                self._submit_piece()
            start = end

    def _take_room(self, size: int) -> memoryview:
        """Returns the next `size` bytes of the piece that is being filled, growing its buffer."""
        start, self._used = self._used, self._used + size
        if self._used > len(self._room):
            wanted = min(8 * self._used, self._piece_bytes)  # A small file needs little memory.
            room = writable(max(self._used, wanted))
            room[:start] = self._room[:start]
            self._room = room
        return self._room[start : self._used]

    def compress(self, data: Bytes, records: int) -> Piece:
        return self.compress_piece(data, records, self._level)

    def _submit_piece(self) -> None:
        """Starts to compress the piece that has been filled, and writes any that are finished."""
        data, records = self._room[: self._used], self._records
        self._room, self._used, self._records = _NO_ROOM, 0, 0
        if self._pool is None:
            self.add_piece(self.compress(data, records))
            return
        self._running.append((self._pool.submit(self.compress, data, records), len(data)))
        self._running_bytes += len(data)
        while self._running and (
            self._running[0][0].done() or self._running_bytes > self._most_running_bytes
        ):
            self._write_oldest()

    def _write_oldest(self) -> None:
        future, size = self._running.popleft()
        self._running_bytes -= size
        self.add_piece(future.result())

    def finish(self) -> None:
        if self._used:
            self._submit_piece()
        while self._running:
            self._write_oldest()

    def release(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class Codec:
    """A compression format: its names, its levels, and how to detect, read and write it."""

    name: str
    aliases: tuple[str, ...]
    suffixes: tuple[str, ...]  # the first is the one that we add
    levels: range  # empty if it has none
    default_level: int
    compressor: type[Compressor]
    # Takes the record size limit too, since a block may be as large as a record.
    decompress: Callable[[ByteStream, int], Iterator[Bytes]]
    starts_like: Callable[[bytes], bool]  # tests a file's first bytes
    tensorflow_name: str | None = None  # None if TensorFlow cannot read it
    copy_reach: int = 0  # how far back it usually copies bytes from, and so spreads damage
    # For a codec whose files can be read in parts: decompresses one such part, given its CRC-32
    # if the table has that.
    decompress_range: Callable[[ByteStream, int | None], Iterator[Bytes]] | None = None
    # Decompresses one frame of a known size in a single call. It returns None for any damage.
    decompress_block: Callable[[Bytes, int], Bytes | None] | None = None
    # For a codec whose files list their frames: reads that list, given a file and its size.
    read_seek_table: Callable[[BinaryIO, int], SeekTable | None] | None = None
