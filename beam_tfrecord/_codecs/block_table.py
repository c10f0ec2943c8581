"""Writes and reads the table inside our gzip files, which lets a reader split them.

An empty stored block of deflate is five bytes, and readers ignore five bits of the first. A run of
such blocks carries the table, so the file stays one member. docs/formats.md has the layout.

    | header | block | block | ... | entries | footer | last block | CRC, size |
"""

import struct
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from beam_tfrecord._arrow.arrays import offsets_of
from beam_tfrecord._arrow.records import FRAMING_BYTES
from beam_tfrecord._kernels import framing

from .byte_stream import read_range
from .seek_table import MAX_FRAMES, SeekTable

# The header has no flags, no timestamp and an unknown system, so equal records give equal files.
GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
LAST_BLOCK = b"\x03\x00"

_NAME, _VERSION = b"TFR", 1
_ENTRY_BYTES = 16  # a block's stored size, size, records and CRC-32
_FOOTER = struct.Struct("<3sBII")  # name, version, blocks, CRC of the entries
_TRAILER = struct.Struct("<II")  # gzip's own: the CRC-32 and the size of all contents
_EMPTY_BLOCK = np.frombuffer(b"\x00\x00\x00\xff\xff", np.uint8)
_FREE_BITS = 5  # the upper bits of an empty block's first byte


def _hidden_size(size: int) -> int:
    """Returns how many bytes of empty blocks it takes to carry `size` bytes."""
    return len(_EMPTY_BLOCK) * -(-8 * size // _FREE_BITS)


def _hide(data: bytes) -> bytes:
    """Returns empty blocks that carry these bytes, the highest bits first."""
    bits = np.unpackbits(np.frombuffer(data, np.uint8))
    groups = np.pad(bits, (0, -len(bits) % _FREE_BITS)).reshape(-1, _FREE_BITS)
    blocks = np.tile(_EMPTY_BLOCK, (len(groups), 1))
    blocks[:, :1] = np.packbits(groups, axis=1)
    return blocks.tobytes()


def _reveal(blocks: bytes, size: int) -> bytes | None:
    """Returns the `size` bytes that `_hide` put in these blocks, or None for any other blocks."""
    if len(blocks) != _hidden_size(size):
        return None
    firsts = np.frombuffer(blocks, np.uint8)[:: len(_EMPTY_BLOCK), None]
    data = np.packbits(np.unpackbits(firsts, axis=1, count=_FREE_BITS))[:size].tobytes()
    return data if _hide(data) == blocks else None


def _last_bytes(table: SeekTable) -> bytes:
    """Returns what follows the table: deflate's last block, and gzip's trailer."""
    checksum = table.checksum(0, len(table.positions) - 1)
    return LAST_BLOCK + _TRAILER.pack(checksum, int(table.offsets[-1]) & 0xFFFFFFFF)


def _as_table(entries: bytes) -> SeekTable:
    stored, sizes, counts, checksums = (
        np.frombuffer(entries, "<u4").reshape(-1, 4).T.astype(np.int64)
    )
    positions = offsets_of(stored) + len(GZIP_HEADER)
    return SeekTable("gzip", positions, offsets_of(sizes), offsets_of(counts), checksums=checksums)


def build(blocks: Sequence[Sequence[int]]) -> bytes:
    """Returns the end of a file whose blocks have these stored sizes, sizes, records and CRCs."""
    entries = np.array(blocks, "<u4").tobytes()
    footer = _FOOTER.pack(_NAME, _VERSION, len(blocks), framing.masked_crc(entries))
    return _hide(entries) + _hide(footer) + _last_bytes(_as_table(entries))


def read(file: BinaryIO, size: int) -> SeekTable | None:
    """Returns a file's table, or None unless it accounts for every byte of the file.

    A file that was cut, joined to another or compressed anew gives None, and is read whole.
    """
    footer_bytes = _hidden_size(_FOOTER.size)
    end = size - footer_bytes - len(LAST_BLOCK) - _TRAILER.size
    if end < len(GZIP_HEADER):
        return None
    tail = read_range(file, end, size - end)
    if (footer := _reveal(tail[:footer_bytes], _FOOTER.size)) is None:
        return None
    name, version, blocks, checksum = _FOOTER.unpack(footer)
    start = end - _hidden_size(blocks * _ENTRY_BYTES)
    if (name, version) != (_NAME, _VERSION) or blocks > MAX_FRAMES or start < len(GZIP_HEADER):
        return None
    entries = _reveal(read_range(file, start, end - start), blocks * _ENTRY_BYTES)
    if entries is None or framing.masked_crc(entries) != checksum:
        return None
    table = _as_table(entries)
    counts = np.diff(table.records)
    is_possible = bool(((counts > 0) & (FRAMING_BYTES * counts <= np.diff(table.offsets))).all())
    is_whole = table.positions[-1] == start and tail[footer_bytes:] == _last_bytes(table)
    has_our_header = read_range(file, 0, len(GZIP_HEADER)) == GZIP_HEADER
    return table if is_possible and is_whole and has_our_header else None
