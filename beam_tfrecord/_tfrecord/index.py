"""Reads and writes the index files of NVIDIA DALI.

An index has an `offset length` line for each framed record of an uncompressed TFRecord file.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow.arrays import Indices, from_byte_strings, from_numbers, numbers
from beam_tfrecord._arrow.records import FRAMING_BYTES, Records, framed_offsets
from beam_tfrecord._errors import DataError, FileError
from beam_tfrecord._files import storage
from beam_tfrecord._files.staging import staged

SUFFIXES = (".idx", ".index", ".tfindex")

_MAX_LINE_BYTES = 64
_MAX_OFFSET = 2**60


def index_names(path: str) -> list[str]:
    """Returns the paths that a file's index may have.

    For `x.tfrecord` those are `x.tfrecord.idx` and `x.idx`, and the same with the other `SUFFIXES`.
    """
    stems = dict.fromkeys([path, re.sub(r"\.tfrecords?$", "", path)])
    return [stem + suffix for stem in stems for suffix in SUFFIXES]


def find_index(path: str) -> str | None:
    """Returns the path of a file's index, or None if it has none."""
    return next((name for name in index_names(path) if storage.find_file(name)), None)


def delete_indexes(paths: list[str]) -> None:
    """Deletes the files among these that start like an index.

    The name does not tell: MXNet's `x.idx` and a checkpoint's `x.index` are other things.
    """
    if paths:
        verdicts = storage.map_files(_starts_as_index, paths, paths[0])
        storage.delete([path for path, is_index in zip(paths, verdicts, strict=True) if is_index])


def _starts_as_index(path: str) -> bool:
    with suppress(DataError, FileError):
        head = storage.read_start(path, _MAX_LINE_BYTES)
        return not head or any(parse_index(path, [head.partition(b"\n")[0]]))
    return False


def write_index(batches: Iterable[Records], path: str) -> int:
    """Writes the index of a file that holds these batches. Returns the number of records."""
    from pyarrow import csv

    options = csv.WriteOptions(include_header=False, delimiter=" ")
    position = count = 0
    with staged(path) as temporary, storage.create(temporary) as file:
        for records in batches:
            offsets = framed_offsets(records) + position
            columns = [from_numbers(offsets[:-1]), from_numbers(np.diff(offsets))]
            lines = pa.BufferOutputStream()
            csv.write_csv(pa.Table.from_arrays(columns, ["offset", "length"]), lines, options)
            file.write(lines.getvalue())
            position, count = int(offsets[-1]), count + len(records)
    return count


def index_entries(path: str) -> Iterator[tuple[Indices, Indices]]:
    """Yields an index file's entries in batches, as arrays of offsets and of lengths.

    Raises DataError unless the records follow each other from offset 0.
    """
    with storage.open_for_reading(path) as file, storage.reporting(path, "read it"):
        yield from parse_index(path, storage.read_through(file))


def parse_index(path: str, chunks: Iterable[bytes]) -> Iterator[tuple[Indices, Indices]]:
    """Yields an index's entries from its bytes, as `index_entries` does. `path` is for errors."""
    end = 0
    for text in _whole_lines(path, chunks):
        offsets, lengths = _parse_lines(path, text)
        if len(offsets) == 0:
            continue
        in_range = (lengths >= FRAMING_BYTES) & (lengths < _MAX_OFFSET) & (offsets < _MAX_OFFSET)
        if not in_range.all() or offsets[0] != end or (np.diff(offsets) != lengths[:-1]).any():
            raise DataError(f"{path}: its records do not follow each other.")
        end = int(offsets[-1] + lengths[-1])
        yield offsets, lengths


def _whole_lines(path: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        text, _, rest = (rest + chunk).rpartition(b"\n")
        if len(rest) > _MAX_LINE_BYTES:
            raise _not_an_index(path)
        yield text
    yield rest


def _parse_lines(path: str, text: bytes) -> tuple[Indices, Indices]:
    if not (text := text.strip()):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    try:
        whole = from_byte_strings(np.array([0, len(text)], np.int64), text).cast(pa.large_string())
        fields = numbers(pc.ascii_split_whitespace(whole).flatten().cast(pa.int64()))
    except (pa.ArrowInvalid, UnicodeDecodeError):
        raise _not_an_index(path) from None
    if len(fields) % 2:
        raise _not_an_index(path)
    return fields[0::2], fields[1::2]


def _not_an_index(path: str) -> DataError:
    return DataError(f"{path}: it is not an index, which has an offset and a length on each line.")
