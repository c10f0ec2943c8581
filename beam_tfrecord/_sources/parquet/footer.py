"""Reads the footer of a Parquet file, and explains a file that cannot be read.

"PAR1" | row groups | metadata, in Thrift | its length, in 4 bytes | "PAR1"
"""

import base64
import re
from typing import BinaryIO

import pyarrow as pa

from beam_tfrecord._codecs import NONE
from beam_tfrecord._codecs.choice import HEAD_BYTES, codec_of_bytes
from beam_tfrecord._codecs.lookalikes import (
    READ_APART,
    SAVE_AS_PARQUET,
    WRITE_AGAIN,
    Lookalike,
    lookalike_of,
)
from beam_tfrecord._errors import first_line
from beam_tfrecord._files import storage

MAGIC = b"PAR1"
# Most footers fit in this many bytes, and so take one request.
TAIL_BYTES = 64 << 10
ENCRYPTED = (
    "the Parquet file is encrypted, and no keys can be given here.\n"
    "Decrypt it first, or if its footer is plain, pick the plain columns (columns, --columns)."
)

_ENCRYPTED_MAGIC = b"PARE"
_TRAILER_BYTES = 8
# What follows the plain metadata of a file with encrypted columns: a nonce and a tag.
_SIGNATURE_BYTES = 28
_ARROW_WRITER = re.compile(rb"parquet-cpp-arrow version ((\d+)[.\d]*)")


def read_tail(file: BinaryIO, size: int) -> bytes:
    """Returns the end of a file: at least its whole footer, if it has one."""
    start = max(0, size - TAIL_BYTES)
    tail = storage.read_range(file, start, size - start)
    missing = _metadata_bytes(tail) + _TRAILER_BYTES - len(tail)
    if tail.endswith(MAGIC) and 0 < missing <= start:
        return storage.read_range(file, start - missing, missing) + tail
    return tail


def _metadata_bytes(tail: bytes) -> int:
    return int.from_bytes(tail[-_TRAILER_BYTES : -len(MAGIC)], "little")


def is_signed(tail: bytes, parsed_bytes: int) -> bool:
    """Returns whether a plain footer has a signature, which means that columns are encrypted.

    pyarrow does not report that. `parsed_bytes` is the size of the metadata that it parsed.
    """
    return _metadata_bytes(tail) - parsed_bytes == _SIGNATURE_BYTES


def with_arrow_schema(tail: bytes, stored: bytes, schema: pa.Schema) -> bytes:
    """Returns the footer with `schema` in place of the `stored` value of its "ARROW:schema".

    pyarrow reads a file in the types that it finds there, and has no option to ask for others.
    """
    metadata = tail[-_TRAILER_BYTES - _metadata_bytes(tail) : -_TRAILER_BYTES]
    new = base64.b64encode(schema.serialize())
    metadata = metadata.replace(_thrift_bytes(stored), _thrift_bytes(new))
    return metadata + len(metadata).to_bytes(4, "little") + MAGIC


def _thrift_bytes(value: bytes) -> bytes:
    length, varint = len(value), bytearray()
    while length > 0x7F:
        varint.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*varint, length]) + value


def explain(path: str, file: BinaryIO, size: int, error: Exception) -> str:
    """Returns why pyarrow raised this error on a file, and what to do about it."""
    if not file.seekable():
        return "Parquet cannot be read from a pipe. Save it to a file first."
    with storage.reporting(path, "read it"):
        head, tail = storage.read_range(file, 0, min(size, HEAD_BYTES)), read_tail(file, size)
    if not head:
        return f"it is empty, and so not a Parquet file. {WRITE_AGAIN}"
    if head.startswith(_ENCRYPTED_MAGIC):
        return ENCRYPTED
    if tail.endswith(MAGIC) and size > _TRAILER_BYTES:
        return f"cannot read it as Parquet: {first_line(error)}.\n{_advice(tail)}"
    if MAGIC.startswith(head[:4]):
        return "the Parquet file has no footer, so it is cut. Write or copy it again."
    if codec := codec_of_bytes(head):
        what = "a TFRecord file" if codec is NONE else f"a TFRecord or other file in {codec.name}"
        looks = Lookalike(what, READ_APART)
    else:
        looks = lookalike_of(path, head) or Lookalike(
            "neither Parquet nor TFRecord", SAVE_AS_PARQUET
        )
    return looks.in_place_of("a Parquet file")


def _advice(tail: bytes) -> str:
    """Returns what to do about an unreadable file, judging by the version of its writer.

    pyarrow raises the same errors for damage as for features that it is too old to know.
    """
    ours, writer = pa.__version__, _ARROW_WRITER.search(tail)
    if writer is None:
        return f"If other tools read it, pyarrow {ours} is too old. If it is damaged, restore it."
    if int(writer[2]) > int(ours.split(".")[0]):
        return (
            f"Arrow {writer[1].decode()} wrote it, and pyarrow {ours} may be too old for it. "
            "Upgrade pyarrow. If that does not help, restore the file."
        )
    return f"pyarrow {ours} is new enough for it. If it is damaged, restore it."
