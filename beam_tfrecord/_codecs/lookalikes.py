"""Tells what a file looks like when it is not what its reader expects, and what to do about it."""

from typing import NamedTuple

import pyarrow as pa

from . import SNAPPY
from .choice import FOREIGN_SUFFIXES, suffix_bounds

READ_APART = (
    "Narrow the pattern to leave it out, or read it by itself with convert, TableToTFRecord or "
    "ReadTableBatches, which find its format."
)
SAVE_AS_PARQUET = "Narrow the pattern to leave it out, or save its data as Parquet."
WRITE_AGAIN = "Write it again, or remove it."
_OWN_STEP = "Narrow the pattern to leave it out, or read it in a step before WriteDataset."
UNPACK = "Unpack it first."


class Lookalike(NamedTuple):
    description: str
    advice: str

    def in_place_of(self, expected: str) -> str:
        """Returns the reason and the advice for an error, given what the file should have been."""
        return f"this is not {expected}: it looks like {self.description}.\n{self.advice}"


def _lacking(codec: str) -> Lookalike:
    return Lookalike(f"{codec}, a codec that this library lacks", UNPACK)


TEXT = Lookalike("a text file", READ_APART)
LFS_POINTER = Lookalike("a Git LFS pointer", "Fetch the real file, with `git lfs pull`.")
_BY_MAGIC = {
    b"PAR1": Lookalike("a Parquet file", READ_APART),
    b"ARROW1": Lookalike("an Arrow IPC file", READ_APART),
    b"Obj\x01": Lookalike("an Avro file", READ_APART),
    b"ORC": Lookalike("an ORC file", READ_APART),
    b"SEQ\x06": Lookalike("a Hadoop sequence file", SAVE_AS_PARQUET),
    b"PK\x03\x04": Lookalike("a zip archive", UNPACK),
    b"\x93NUMPY": Lookalike("a NumPy file", SAVE_AS_PARQUET),
    b"\x89PNG": Lookalike("a PNG image", _OWN_STEP),
    b"\xff\xd8\xff": Lookalike("a JPEG image", _OWN_STEP),
    b"\x04\x22\x4d\x18": _lacking("LZ4"),
    b"\x89LZO": _lacking("LZO"),
    b"version https://git-lfs": LFS_POINTER,
}


def lookalike_of(path: str, head: bytes) -> Lookalike | None:
    """Returns what a file's first bytes or name show it to be. It does not look for TFRecord."""
    for magic, lookalike in _BY_MAGIC.items():
        if head.startswith(magic):
            return lookalike
    suffix = path[slice(*suffix_bounds(path))].lower()
    if name := "Hadoop's LZ4" if _is_hadoop_lz4(head) else FOREIGN_SUFFIXES.get(suffix):
        return _lacking(name)
    text = head.decode(
        "utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "ignore"
    )
    is_text = len(text) > len(head) / 4 and "".join(text.split()).isprintable()
    return TEXT if is_text and len(head) > 1 else None


def _is_hadoop_lz4(head: bytes) -> bool:
    """Returns whether a file starts like TFRecord data in Hadoop's LZ4 format.

    That is Hadoop's block header, then an LZ4 sequence whose literals are the start of the first
    record's length.
    """
    total, size = int.from_bytes(head[:4], "big"), int.from_bytes(head[4:8], "big")
    if not 0 < size <= total + total // 255 + 16 or total > 1 << 26:
        return False
    if len(head) < 8 + size:  # The block is not all here, so judge by its first literal count.
        return len(head) > 8 and 1 <= head[8] >> 4 <= 8 and not SNAPPY.starts_like(head)
    try:
        pa.decompress(head[8 : 8 + size], total, "lz4_raw")
    except (pa.ArrowException, OSError):
        return False
    return True
