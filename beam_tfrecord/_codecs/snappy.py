"""The three file formats that are called Snappy. We read all of them, and write TensorFlow's.

TensorFlow's   (big-endian compressed size, raw block), repeated
Hadoop's       big-endian uncompressed total, then such blocks until it is reached; repeated
framed         (type, three-byte size, masked CRC32C, data), repeated, after a magic chunk
"""

import io
import struct
from collections.abc import Iterator
from typing import Literal

import snappy

from beam_tfrecord._kernels import framing

from . import plain
from .byte_stream import Bytes, ByteStream
from .codec import END_OF_MEMBER, Piece, PieceCompressor, StreamError, cut_short, read_exactly

# TensorFlow refuses a block of more than this, although its own writer makes them.
TENSORFLOW_BLOCK_LIMIT = 1 << 18
# We write half of that, so that a block fits TensorFlow's buffers even if compression grows it.
_BLOCK_BYTES = TENSORFLOW_BLOCK_LIMIT // 2
_FRAMED_MAGIC = b"\xff\x06\x00\x00sNaPpY"
_FRAMED_CHUNK_LIMIT = 1 << 16
_COMPRESSED_CHUNK, _PLAIN_CHUNK, _FIRST_SKIPPABLE_CHUNK = 0x00, 0x01, 0x80
# Four zero bytes are an empty Hadoop file, but this many mean a hole on a disk.
_ZEROED = bytes(64)
_LITERAL, _SHORT_COPY = 0, 1
_BEST_RATIO = 22  # three bytes can copy 64
_BLOCK_ALLOWANCE = 1 << 26  # a block may hold this much besides the largest record


def _compress(data: Bytes) -> bytes:
    parts = []
    for start in range(0, len(data), _BLOCK_BYTES):
        block = snappy.compress(bytes(data[start : start + _BLOCK_BYTES]))
        parts += [struct.pack(">I", len(block)), block]
    return b"".join(parts)


class SnappyCompressor(PieceCompressor):
    @classmethod
    def compress_piece(cls, data: Bytes, records: int, level: int) -> Piece:
        return Piece(_compress(data), len(data), records)


def form_of(head: bytes) -> Literal["tensorflow", "hadoop", "framed"]:
    """Returns which of the three formats a Snappy file has, judging by its first bytes."""
    if head.startswith(_FRAMED_MAGIC):
        return "framed"
    # The fifth byte tells them apart. In TensorFlow's form it starts the raw block's size, which is
    # never zero. In Hadoop's it is the top byte of a compressed size.
    return "hadoop" if head == bytes(4) or head[4:5] == b"\0" else "tensorflow"


def starts_like(head: bytes) -> bool:
    form = form_of(head)
    if form == "framed" or head == bytes(4):
        return True
    if form == "hadoop":
        while head.startswith(bytes(4)):  # Skip empty files that were joined in front.
            head = head[4:]
        head = head[4:]
    # With no magic to go by, the first record's header must confirm it.
    size = _plausible_size(head[4:10], int.from_bytes(head[:4], "big"))
    return size is not None and plain.starts_like(_first_bytes(head[4:], plain.HEADER_BYTES))


def _first_bytes(block: bytes, count: int) -> bytes:
    """Decompresses the start of a raw block, until it has `count` bytes or can go no further.

    The snappy library would need the whole block.
    """
    source, output = io.BytesIO(block), bytearray()
    while source.read(1) >= b"\x80":  # Skip the block's size, a varint.
        pass
    while len(output) < count and (tag := source.read(1)):
        element, size = tag[0] & 3, (tag[0] >> 2) + 1
        if element == _LITERAL:
            if size > 60:
                size = int.from_bytes(source.read(size - 60), "little") + 1
            output += source.read(size)
            continue
        distance = int.from_bytes(source.read(1 << element - 1), "little")
        if element == _SHORT_COPY:
            size, distance = (tag[0] >> 2 & 7) + 4, distance | tag[0] >> 5 << 8
        if not 0 < distance <= len(output):
            break
        output += (output[-distance:] * size)[:size]
    return bytes(output)


def _plausible_size(start: Bytes, compressed: int) -> int | None:
    """Returns the size that a raw block claims, or None if `compressed` bytes cannot give it."""
    size = 0
    for position, byte in enumerate(start[:5]):
        size |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            fits = 0 < compressed <= 32 + size + size // 6 and size <= _BEST_RATIO * compressed
            return size if fits else None
    return None


def _read_block(source: ByteStream, compressed: int, limit: int) -> bytes:
    start = source.peek(5)
    if len(start) < min(compressed, 5):
        raise cut_short("Snappy")
    size = _plausible_size(start, compressed)
    if size is None:
        raise StreamError("a Snappy block states sizes that cannot be true")
    if size > limit:
        raise StreamError(f"a Snappy block claims {size:,} bytes, and at most {limit:,} may follow")
    try:
        return bytes(snappy.uncompress(bytes(read_exactly(source, compressed, "Snappy"))))
    except snappy.UncompressError:
        raise StreamError("a Snappy block is damaged") from None


def _read_size(source: ByteStream) -> int:
    return int.from_bytes(read_exactly(source, 4, "Snappy"), "big")


def decompress(source: ByteStream, max_record_bytes: int) -> Iterator[Bytes]:
    form = form_of(bytes(source.peek(len(_FRAMED_MAGIC))[: len(_FRAMED_MAGIC)]))
    limit = max_record_bytes + _BLOCK_ALLOWANCE
    while not source.at_end():
        if form == "tensorflow":
            yield _read_block(source, _read_size(source), limit)
        elif form == "framed":
            yield _read_framed_chunk(source)
            yield END_OF_MEMBER
        else:
            if source.peek(len(_ZEROED))[: len(_ZEROED)] == _ZEROED:
                raise StreamError("the Snappy stream holds a run of zeros")
            remaining = _read_size(source)
            while remaining:
                block = _read_block(source, _read_size(source), min(remaining, limit))
                remaining -= len(block)
                yield block


def _read_framed_chunk(source: ByteStream) -> Bytes:
    header = read_exactly(source, 4, "Snappy")
    chunk_type, size = header[0], int.from_bytes(header[1:], "little")
    if chunk_type >= _FIRST_SKIPPABLE_CHUNK:
        skipped = read_exactly(source, size, "Snappy")
        if chunk_type < 0xFE and _is_data_chunk(skipped):
            raise StreamError("a Snappy chunk's type is damaged")
        return b""
    if chunk_type > _PLAIN_CHUNK or size < 4:
        raise StreamError("a Snappy chunk's header is damaged")
    stored = int.from_bytes(read_exactly(source, 4, "Snappy"), "little")
    data: Bytes
    if chunk_type == _COMPRESSED_CHUNK:
        data = _read_block(source, size - 4, _FRAMED_CHUNK_LIMIT)
    else:
        data = read_exactly(source, size - 4, "Snappy")
    if framing.masked_crc(data) != stored:
        raise StreamError("a Snappy chunk's CRC is wrong")
    return data


def _is_data_chunk(chunk: memoryview) -> bool:
    """Returns whether a skippable chunk is really a data chunk whose type is damaged.

    One flipped bit is enough for that. Such a chunk still starts with the CRC of its data.
    """
    stored, body = int.from_bytes(chunk[:4], "little"), chunk[4:]
    if framing.masked_crc(body) == stored:
        return True
    try:
        data = _read_block(ByteStream([body]), len(body), _FRAMED_CHUNK_LIMIT)
    except StreamError:
        return False
    return framing.masked_crc(data) == stored
