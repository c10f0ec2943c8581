"""The gzip and zlib codecs.

We write one gzip member, because TensorFlow can lose records from a file with several. The member
is made of pieces that are compressed separately, so that threads can share the writing. It ends in
a table of those pieces, so that several readers can share the reading.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import Any

import zstandard
from isal import isal_zlib
from zlib_ng import zlib_ng

from beam_tfrecord._arrow.arrays import allocate
from beam_tfrecord._errors import first_line
from beam_tfrecord._kernels import deflater

from . import block_table, plain
from .block_table import GZIP_HEADER, LAST_BLOCK
from .byte_stream import Bytes, ByteStream, RewindableStream
from .codec import (
    END_OF_MEMBER,
    OUTPUT_BYTES,
    PIECE_BYTES,
    Piece,
    PieceCompressor,
    StreamError,
    Write,
    cut_short,
)

DEFAULT_LEVEL = -1  # as in zlib
# The library's level where our kernel is not used. On Examples its files are as small as those of
# zlib's default, in up to half the time of level 6.
_FALLBACK_LEVEL = 5
# Bytes that shrink to under this ratio need long matches, which only the higher level finds.
_REPETITIVE, _REPETITIVE_LEVEL = 1 / 16, 7
_RAW = -15
_STORED_BLOCK_BYTES = 0xFFFF

_SAMPLE_BYTES = 32 << 10
_MOST_SAMPLE_BYTES = 256 << 10
# Smaller data is not sampled, since the sample would be much of the work.
_LEAST_SAMPLED_BYTES = 4 * _SAMPLE_BYTES
# The library is several times as slow as our kernel, so it is used only if its output is under this
# fraction of the kernel's.
_WORTH_THE_LIBRARY = 0.95
# A sample stands for the whole if their compression ratios are this close.
_LIKE_THE_SAMPLE = 0.1
_ZLIB, _GZIP = 15, 31
_ZLIB_HEADER = b"\x78\x9c"
_RESERVED_FLAGS = 0xE0  # in the fourth byte of gzip's header
_INPUT_BYTES = 1 << 17
_ADLER_MODULUS = 65521
_ISAL_ERROR: Any = isal_zlib.error  # Its stub wrongly types this class as an instance.


def deflate(data: Bytes, level: int) -> Bytes:
    """Compresses data to deflate blocks that refer to no earlier data, and end on a whole byte.

    No block is marked as the last, so the results of several calls can be joined.
    """
    view, count = memoryview(data), max(1, -(-len(data) // deflater.MAX_BYTES))
    cuts = [len(view) * number // count for number in range(count + 1)]
    # Joining also lets go of the kernel's buffer, which has room for the worst case.
    return b"".join(_deflate_part(view[start:end], level) for start, end in pairwise(cuts))


def _deflate_part(data: memoryview, level: int) -> Bytes:
    """Compresses data with our kernel or a library, or stores it if it will not compress."""
    if level == 0:
        return _stored_blocks(data)
    ratio = _estimate_ratio(data[len(data) // 2 :][: _SAMPLE_BYTES // 2])
    if ratio >= 0.97 and _estimate_ratio(data) > 0.995:  # It will not compress.
        return _stored_blocks(data)
    if level != DEFAULT_LEVEL:
        return _by_library(data, level)
    is_repetitive = ratio < _REPETITIVE
    by_library = partial(_by_library, level=_REPETITIVE_LEVEL if is_repetitive else _FALLBACK_LEVEL)
    if (example := deflater.first_example(data)) is None:
        return by_library(data)
    if len(data) < _LEAST_SAMPLED_BYTES:
        return min(deflater.deflate(data, allocate), by_library(data), key=len)

    # The kernel knows only whole records, so the sample holds more than one if it can. If records
    # repeat much, a short sample would hold little but the first copy of each.
    start, end = example
    least = _MOST_SAMPLE_BYTES if is_repetitive else _SAMPLE_BYTES
    sample = data[start:][: min(max(least, (end - start) * 9 // 8), _MOST_SAMPLE_BYTES)]
    ours = len(deflater.deflate(sample, allocate))
    if len(by_library(sample)) < _WORTH_THE_LIBRARY * ours:
        return by_library(data)
    blocks = deflater.deflate(data, allocate)
    if abs(len(blocks) / len(data) - ours / len(sample)) <= _LIKE_THE_SAMPLE:
        return blocks
    return min(blocks, by_library(data), key=len)


def _by_library(data: memoryview, level: int) -> Bytes:
    library: ModuleType = isal_zlib if level == 1 else zlib_ng
    stream = library.compressobj(level, library.DEFLATED, _RAW)
    return bytes(stream.compress(data) + stream.flush(library.Z_SYNC_FLUSH))


def _estimate_ratio(data: memoryview) -> float:
    """Estimates the compressed size as a fraction of the data's. It uses zstd, for speed."""
    return len(zstandard.ZstdCompressor(level=1).compress(data)) / max(1, len(data))


def _stored_blocks(data: memoryview) -> bytes:
    """Returns the data as deflate's stored blocks, which are not compressed."""
    parts: list[Bytes] = []
    for start in range(0, len(data), _STORED_BLOCK_BYTES):
        block = data[start : start + _STORED_BLOCK_BYTES]
        parts += [struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF), block]
    return b"".join(parts)


def _combine_adler32(first: int, second: int, second_size: int) -> int:
    """Returns the Adler-32 of two joined runs of bytes, given the Adler-32 of each."""
    carried = (first & 0xFFFF) - 1  # When joined, the second run's sum starts this much higher.
    total = (carried + (second & 0xFFFF)) % _ADLER_MODULUS
    total_of_totals = ((first >> 16) + (second >> 16) + second_size * carried) % _ADLER_MODULUS
    return total_of_totals << 16 | total


class GzipCompressor(PieceCompressor):
    def __init__(
        self, write: Write, level: int, threads: int, piece_bytes: int = PIECE_BYTES
    ) -> None:
        super().__init__(write, level, threads, piece_bytes)
        self._blocks: list[tuple[int, int, int, int]] = []
        write(GZIP_HEADER)

    @classmethod
    def compress_piece(cls, data: Bytes, records: int, level: int) -> Piece:
        return Piece(deflate(data, level), len(data), records, zlib_ng.crc32(data))

    def add_piece(self, piece: Piece) -> None:
        self._write(piece.data)
        self._blocks.append((len(piece.data), piece.size, piece.records, piece.checksum))

    def finish(self) -> None:
        super().finish()
        self._write(block_table.build(self._blocks))


class ZlibCompressor(PieceCompressor):
    def __init__(self, write: Write, level: int, threads: int) -> None:
        super().__init__(write, level, threads)
        self._checksum = zlib_ng.adler32(b"")
        write(_ZLIB_HEADER)

    @classmethod
    def compress_piece(cls, data: Bytes, records: int, level: int) -> Piece:
        return Piece(deflate(data, level), len(data), records, zlib_ng.adler32(data))

    def add_piece(self, piece: Piece) -> None:
        self._write(piece.data)
        self._checksum = _combine_adler32(self._checksum, piece.checksum, piece.size)

    def finish(self) -> None:
        super().finish()
        self._write(LAST_BLOCK + struct.pack(">I", self._checksum))


def starts_like_gzip(head: bytes) -> bool:
    return head.startswith(GZIP_HEADER[:3])


def starts_like_zlib(head: bytes) -> bool:
    """Returns whether these first bytes are a zlib stream that holds records, or is empty.

    One file in a thousand has a valid zlib header by chance, so the first record's header must
    confirm it.
    """
    stream = zlib_ng.decompressobj(_ZLIB)
    try:
        start = stream.decompress(head, plain.HEADER_BYTES)
    except zlib_ng.error:
        return False
    return plain.starts_like(start) or (stream.eof and not start)


def decompress_gzip(source: ByteStream, max_record_bytes: int) -> Iterator[Bytes]:
    return _inflate(source, partial(_inflate_members, source, _GZIP, "gzip"))


def decompress_gzip_range(source: ByteStream, checksum: int | None) -> Iterator[Bytes]:
    """Inflates whole blocks from the middle of a file, which must have this CRC-32."""
    return _inflate(source, partial(_inflate_blocks, source, checksum))


def _inflate_blocks(
    source: ByteStream, checksum: int | None, library: ModuleType
) -> Iterator[Bytes]:
    stream, found = library.decompressobj(_RAW), 0
    for output in _inflate_stream(source, stream, "gzip", can_salvage=library is zlib_ng):
        found = zlib_ng.crc32(output, found)
        yield output
    if stream.eof or found != checksum:
        raise StreamError("the gzip stream is damaged (it does not fit its table of blocks)")
    yield END_OF_MEMBER


def decompress_gzip_block(data: Bytes, size: int) -> Bytes | None:
    """Returns the contents of one block at once, or None if it is damaged."""
    try:
        return bytes(isal_zlib.decompressobj(_RAW).decompress(data, size + 1))
    except _ISAL_ERROR:
        return None


def decompress_zlib(source: ByteStream, max_record_bytes: int) -> Iterator[Bytes]:
    return _inflate(source, partial(_inflate_members, source, _ZLIB, "zlib"))


def _inflate(
    source: ByteStream, by_library: Callable[[ModuleType], Iterator[Bytes]]
) -> Iterator[Bytes]:
    """Yields the chunks of `by_library`, which is called with ISA-L or zlib-ng.

    ISA-L is up to twice as fast, but only zlib-ng can give all the bytes before some damage. So
    ISA-L goes first if the source can be rewound. If it fails, zlib-ng starts again, skips what was
    yielded already, and decides whether there is an error.
    """
    given = members = 0
    if isinstance(source, RewindableStream):
        with suppress(StreamError, _ISAL_ERROR):
            for chunk in by_library(isal_zlib):
                given, members = given + len(chunk), members + (chunk is END_OF_MEMBER)
                yield chunk
            return
        source.rewind()
    for chunk in by_library(zlib_ng):
        if chunk is END_OF_MEMBER:
            members -= 1
            yield from [chunk] if members < 0 else []
        elif given < len(chunk):
            yield chunk[max(0, given) :]
        given -= len(chunk)


def _inflate_members(
    source: ByteStream, container: int, name: str, library: ModuleType
) -> Iterator[Bytes]:
    """Inflates every gzip member, or zlib stream, up to the source's end."""
    while not source.at_end():
        head = source.peek(4)[:4] if container == _GZIP and library is isal_zlib else b""
        if any(flags & _RESERVED_FLAGS for flags in head[3:]):  # ISA-L would accept these flags.
            raise StreamError("unknown header flags")
        stream = library.decompressobj(container)
        yield from _inflate_stream(source, stream, name, can_salvage=library is zlib_ng)
        if not stream.eof:
            raise cut_short(name)
        yield END_OF_MEMBER


def _inflate_stream(
    source: ByteStream, stream: Any, name: str, can_salvage: bool
) -> Iterator[Bytes]:
    """Inflates up to the stream's end or, if that comes first, the source's.

    With `can_salvage`, the stream is copied before each step, so that the bytes before any damage
    can still be yielded. Only zlib-ng's streams can be copied.
    """
    while not stream.eof:
        data, before = source.peek(1)[:_INPUT_BYTES], can_salvage and stream.copy()
        try:
            output = stream.decompress(data, OUTPUT_BYTES)
        except zlib_ng.error as error:
            yield _salvage(before, data)
            cause = first_line(error).rpartition(": ")[2]
            raise StreamError(f"the {name} stream is damaged ({cause})") from None
        if not (data or output):
            return
        source.skip(len(data) - len(stream.unused_data if stream.eof else stream.unconsumed_tail))
        yield output


def _salvage(stream: Any, data: memoryview) -> bytes:
    """Returns what can be decompressed from `data` before its damage.

    A call that fails returns nothing, so this goes byte by byte.
    """
    outputs = []
    with suppress(zlib_ng.error):
        outputs.append(stream.decompress(b""))
        for position in range(len(data)):
            outputs.append(stream.decompress(data[position : position + 1]))
    return b"".join(outputs)
