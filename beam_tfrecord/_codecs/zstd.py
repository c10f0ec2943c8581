"""Zstandard, written as frames of whole records and a seek table.

A file cut between two frames is still valid zstd. So our first frame opens with two empty
blocks, which every decoder ignores and no encoder writes, to say that a table must follow.
"""

import threading
from collections.abc import Iterator
from typing import cast

import zstandard

from beam_tfrecord._arrow.arrays import writable
from beam_tfrecord._errors import first_line

from . import record_lengths, seek_table
from .byte_stream import Bytes, ByteStream
from .codec import (
    BEAM_READ_BYTES,
    END_OF_MEMBER,
    PIECE_BYTES,
    Piece,
    PieceCompressor,
    StreamError,
    Write,
    cut_short,
    read_exactly,
)

LEVELS = range(-(1 << 17), zstandard.MAX_COMPRESSION_LEVEL + 1)
# A frame's window is the memory needed to read it. The zstandard library refuses a larger one.
_MAX_WINDOW_BYTES = (128 << 20) + 1

_MAGIC = b"\x28\xb5\x2f\xfd"
_MAX_HEADER_BYTES = 18
_EMPTY_BLOCK = bytes(3)
_TABLE_FOLLOWS = 2 * _EMPTY_BLOCK
_RUN_LENGTH_BLOCK = 1
HAS_CHECKSUM = 0x04  # a bit of the byte that follows a frame's magic

_this_thread = threading.local()


class ZstdCompressor(PieceCompressor):
    """Writes each piece as a frame of records, followed by a frame of their lengths."""

    def __init__(
        self,
        write: Write,
        level: int,
        threads: int,
        piece_bytes: int = PIECE_BYTES,
        beam_read_bytes: int = BEAM_READ_BYTES,
    ) -> None:
        super().__init__(write, level, threads, piece_bytes)
        self._beam_read_bytes = beam_read_bytes
        self._frames: list[tuple[int, int, int, int]] = []
        self._position = 0

    @classmethod
    def compress_piece(cls, data: Bytes, records: int, level: int) -> Piece:
        frame = zstandard.ZstdCompressor(level=level, write_checksum=True).compress(data)
        # The lengths come first in a piece, where their header tells how long they are.
        return Piece(record_lengths.build(data, records) + frame, len(data), records)

    def add_piece(self, piece: Piece) -> None:
        data, size, records, _ = piece
        lengths_size = record_lengths.HEADER.size + record_lengths.HEADER.unpack_from(data)[1]
        lengths, frame = memoryview(data)[:lengths_size], memoryview(data)[lengths_size:]
        blocks = b"" if self._frames else _TABLE_FOLLOWS
        # No frame may end where one of Beam's reads does. Empty blocks move the ends.
        ends = self._position + len(frame), self._position + len(data)
        while any((end + len(blocks)) % self._beam_read_bytes == 0 for end in ends):
            blocks += _EMPTY_BLOCK
        header = zstandard.frame_header_size(frame)
        self._write(bytes(frame[:header]) + blocks)
        self._write(frame[header:])
        self._write(lengths)
        self._frames.append((len(frame) + len(blocks), size, records, lengths_size))
        self._position += len(data) + len(blocks)

    def finish(self) -> None:
        super().finish()
        if not self._frames:
            self.add_piece(self.compress_piece(b"", 0, self._level))
        counts_end = self._position + seek_table.counts_frame_size(len(self._frames))
        padding = int(counts_end % self._beam_read_bytes == 0)
        self._write(seek_table.build(self._frames, padding))


def _is_skippable(head: Bytes) -> bool:
    return head[1:4] == b"\x2a\x4d\x18" and head[0] & 0xF0 == 0x50


def starts_like(head: bytes) -> bool:
    return head.startswith(_MAGIC) or _is_skippable(head)


def decompress(source: ByteStream, max_record_bytes: int) -> Iterator[Bytes]:
    return _decompress_frames(source, whole_file=True)


def decompress_range(source: ByteStream, checksum: int | None) -> Iterator[Bytes]:
    return _decompress_frames(source, whole_file=False)


def decompress_block(data: Bytes, size: int) -> Bytes | None:
    """Returns the contents of the first frame at once, or None if it is damaged."""
    if not hasattr(_this_thread, "context"):  # A new context costs as much as a small frame.
        _this_thread.context = zstandard.ZstdDecompressor()
    try:
        stated = zstandard.get_frame_parameters(data)
        is_as_listed = stated.content_size == size and stated.has_checksum
        return cast(bytes, _this_thread.context.decompress(data)) if is_as_listed else None
    except zstandard.ZstdError:
        return None


def _decompress_frames(source: ByteStream, whole_file: bool) -> Iterator[Bytes]:
    context = zstandard.ZstdDecompressor()
    awaiting_table = 0  # counts frames from the one that announced a table; 0 if none did
    frame_size = with_lengths = 0
    while head := source.peek(_MAX_HEADER_BYTES + len(_TABLE_FOLLOWS)):
        start = source.position
        try:
            magic = int.from_bytes(head[:4], "little")
            if awaiting_table and magic == seek_table.COUNTS_MAGIC:
                if (table := seek_table.take(source, awaiting_table)) is None:
                    raise StreamError("the zstd seek table is damaged or cut")
                if table.lengths_sizes is not None and with_lengths != awaiting_table:
                    raise StreamError("a zstd frame lacks the list of its record lengths")
                awaiting_table = with_lengths = 0
            elif magic == record_lengths.MAGIC and (awaiting_table or not whole_file):
                record_lengths.check(source, frame_size)
                with_lengths += 1
            elif _is_skippable(head):
                size = int.from_bytes(read_exactly(source, 8, "zstd")[4:], "little")
                if not source.discard(size):
                    raise cut_short("zstd")
            else:
                header = _read_header(source)
                if whole_file and source.peek(len(_TABLE_FOLLOWS))[:6] == _TABLE_FOLLOWS:
                    if awaiting_table:
                        raise StreamError("a cut zstd file was joined to another")
                    awaiting_table = 1
                elif awaiting_table:
                    awaiting_table += 1
                frame_size = min(zstandard.get_frame_parameters(header).content_size, 1 << 32)
                yield from _decompress_frame(source, header, context)
        except StreamError as error:
            raise type(error)(str(error), start) from None
        except zstandard.ZstdError as error:
            cause = first_line(error).rpartition(": ")[2]
            raise StreamError(f"a zstd frame cannot be read ({cause})", start) from None
    if awaiting_table:
        raise StreamError("the zstd seek table is missing, so the file is cut")


def _read_header(source: ByteStream) -> bytes:
    head = bytes(source.peek(_MAX_HEADER_BYTES)[:_MAX_HEADER_BYTES])
    if not head.startswith(_MAGIC[: len(head)]):
        raise StreamError("the bytes where a zstd frame should start are something else")
    if len(head) <= len(_MAGIC):
        raise cut_short("zstd")
    header = bytes(read_exactly(source, zstandard.frame_header_size(head), "zstd"))
    if zstandard.get_frame_parameters(header).window_size > _MAX_WINDOW_BYTES:
        raise StreamError(
            "a zstd frame cannot be read (its window is over 128 MiB; recompress without --long)"
        )
    return header


def _decompress_frame(
    source: ByteStream, header: bytes, context: zstandard.ZstdDecompressor
) -> Iterator[Bytes]:
    checksum_bytes = 4 if header[4] & HAS_CHECKSUM else 0
    if contents := _decompress_at_once(source, header, checksum_bytes, context):
        yield contents
    else:
        yield from _decompress_by_block(source, header, checksum_bytes, context)
    if checksum_bytes:
        yield END_OF_MEMBER


def _block_at(source: ByteStream, position: int) -> tuple[int, bool]:
    """Returns the stored size of the block `position` bytes ahead, and whether it is the last."""
    fields = int.from_bytes(source.peek(position + 3)[position : position + 3], "little")
    is_last, block_type, size = bool(fields & 1), fields >> 1 & 3, fields >> 3
    return 3 + (1 if block_type == _RUN_LENGTH_BLOCK else size), is_last


def _decompress_at_once(
    source: ByteStream, header: bytes, checksum_bytes: int, context: zstandard.ZstdDecompressor
) -> memoryview | None:
    """Decompresses a frame in one call, which takes fewer copies than going block by block.

    It returns None, and consumes nothing, if the frame is damaged, has an unusual or unknown size,
    or is not compressed to half its size.
    """
    size = zstandard.get_frame_parameters(header).content_size
    if not 0 < size <= 2 * PIECE_BYTES:
        return None
    end, is_last = 0, False
    while not is_last:
        stored, is_last = _block_at(source, end)
        end += stored
        # Looking ahead copies the stored bytes, so it pays only if they are few.
        if end > size // 2 or len(source.peek(end + checksum_bytes)) < end + checksum_bytes:
            return None
    end += checksum_bytes
    # With room to spare, the library goes on to check the frame's end.
    contents = writable(size + 1)
    try:
        if context.stream_reader(header + source.peek(end)[:end]).readinto(contents) != size:
            return None
    except zstandard.ZstdError:
        return None
    source.skip(end)
    return contents[:size]


def _decompress_by_block(
    source: ByteStream, header: bytes, checksum_bytes: int, context: zstandard.ZstdDecompressor
) -> Iterator[Bytes]:
    """Yields the contents of a frame of any size in bounded memory, up to any damage.

    The zstandard library cannot limit its output, but one block gives 128 KiB at most.
    """
    stream = context.decompressobj()
    stream.decompress(header)
    is_last = False
    while not is_last:
        stored, is_last = _block_at(source, 0)
        yield stream.decompress(read_exactly(source, stored, "zstd"))
    if checksum_bytes:
        yield stream.decompress(read_exactly(source, checksum_bytes, "zstd"))
    if not stream.eof:
        raise StreamError("a zstd frame is damaged")
