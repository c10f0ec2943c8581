"""The skippable frame that follows each zstd frame of ours, and lists its records' lengths.

TensorFlow's own ops cannot follow the records' headers. With the lengths, they can cut a frame into
records.
"""

import struct

import numpy as np
import zstandard

from beam_tfrecord._arrow.arrays import allocate
from beam_tfrecord._arrow.records import FRAMING_BYTES
from beam_tfrecord._kernels import framing

from .byte_stream import Bytes, ByteStream
from .codec import StreamError, read_exactly

MAGIC = 0x184D2A5C
HEADER = struct.Struct("<II")  # the magic, and the size of the zstd frame that follows

_SLACK_BYTES = 1 << 10


def build(framed: Bytes, records: int) -> bytes:
    """Returns the frame of lengths for `framed`, which holds this number of framed records."""
    lengths = memoryview(framing.lengths(framed, records, allocate))
    inner = zstandard.ZstdCompressor(level=1, write_checksum=True).compress(lengths)
    return HEADER.pack(MAGIC, len(inner)) + inner


def check(source: ByteStream, frame_size: int) -> None:
    """Reads the frame of lengths that comes next, and raises StreamError if it is damaged.

    The records, with their framing, must add up to `frame_size`.
    """
    _, size = HEADER.unpack(read_exactly(source, HEADER.size, "zstd"))
    damaged = StreamError("the list of a zstd frame's record lengths is damaged")
    if size > frame_size + _SLACK_BYTES:
        raise damaged
    inner = read_exactly(source, size, "zstd")
    try:
        parameters = zstandard.get_frame_parameters(inner)
        if parameters.content_size > frame_size or not parameters.has_checksum:
            raise damaged
        lengths = np.frombuffer(zstandard.ZstdDecompressor().decompress(inner), "<u4")
    except (ValueError, zstandard.ZstdError):
        raise damaged from None
    if int(lengths.sum(dtype=np.int64)) + FRAMING_BYTES * len(lengths) != frame_size:
        raise damaged
