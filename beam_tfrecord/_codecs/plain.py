"""The codec of uncompressed files."""

from collections.abc import Iterator

from beam_tfrecord._kernels import framing

from .byte_stream import Bytes, ByteStream

HEADER_BYTES = 12


def starts_like(head: bytes) -> bool:
    """Returns whether the bytes start with a record's header: a length and its correct CRC."""
    stored = int.from_bytes(head[8:HEADER_BYTES], "little")
    return len(head) >= HEADER_BYTES and framing.masked_crc(head[:8]) == stored


def decompress(source: ByteStream, max_record_bytes: int) -> Iterator[Bytes]:
    while data := source.read(len(source.peek(1))):
        yield data
