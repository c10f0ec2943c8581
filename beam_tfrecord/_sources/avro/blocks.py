"""Avro's container files. We find their blocks, and the package `jetliner` decodes them."""

import json
import tempfile
from collections.abc import Collection, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass

import pyarrow as pa

from beam_tfrecord._arrow.arrays import record_batch
from beam_tfrecord._arrow.sizes import batch_bytes, estimated_bytes
from beam_tfrecord._codecs.choice import HEAD_BYTES
from beam_tfrecord._errors import DataError, Error, FileError, first_line
from beam_tfrecord._files import storage
from beam_tfrecord._sources.file_access import Window
from beam_tfrecord._sources.file_versions import Version
from beam_tfrecord._sources.table_file import (
    SECTION_BYTES,
    ScannedFile,
    ScannedSection,
    TableFile,
    add_rows,
    not_of_format,
)

from .column_types import columns_of, plain_name

MAGIC = b"Obj\x01"

_SCHEMA = b"avro.schema"
_SYNC_BYTES, _LONG_BYTES = 16, 10
_SAMPLE_ROWS = 16


@dataclass(frozen=True)
class AvroFile(ScannedFile):
    """An Avro file. A section's `start` and `end` are the byte range of its blocks."""

    metadata: dict[bytes, bytes]
    sync: bytes

    def read(self, section: ScannedSection, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        path = self.version.path
        wanted = [number for number, name in enumerate(self.schema.names) if name in columns]
        schema, names = pa.schema(map(self.schema.field, wanted)), list(map(plain_name, wanted))
        if not wanted:
            yield record_batch([], schema, section.rows)
            return
        plain, translations = columns_of(json.loads(self.metadata[_SCHEMA]))
        header = _header({**self.metadata, _SCHEMA: json.dumps(plain).encode()}, self.sync)
        # The decoder takes only a whole file, by its path, so the section is copied to a new file.
        with tempfile.NamedTemporaryFile(suffix=".avro") as copy:
            with storage.open_for_reading(path) as file, storage.reporting(path, "copy some of it"):
                copy.write(header)
                copy.write(storage.read_range(file, section.start, section.end - section.start))
                copy.flush()
            with _explaining_errors(path):
                with closing(_decode(copy.name, names, _SAMPLE_ROWS)) as batches:
                    sample = next(batches)
                row_bytes = max(
                    estimated_bytes(sample) // len(sample), section.size // section.rows
                )
                for stored in _decode(
                    copy.name, names, batch_bytes(len(names)) // (row_bytes + 1) + 1
                ):
                    arrays = [
                        translations[column].convert(stored[name])
                        for column, name in zip(schema.names, names, strict=True)
                    ]
                    yield record_batch(arrays, schema, len(stored))


def _decode(path: str, names: list[str], rows: int) -> Generator[pa.RecordBatch, None, None]:
    import jetliner
    import polars

    with jetliner.AvroReader(path, batch_size=rows, projected_columns=names) as frames:
        for frame in frames:
            yield from frame.to_arrow(compat_level=polars.CompatLevel.oldest()).to_batches()


@contextmanager
def _explaining_errors(path: str) -> Iterator[None]:
    """Turns errors in the block into ours, which name the file."""
    try:
        yield
    except (Error, GeneratorExit, KeyboardInterrupt, MemoryError, SystemExit):
        raise
    except BaseException as error:  # A panic in jetliner's Rust code is not an Exception.
        raise DataError(
            f"{path}: cannot read it as Avro: {first_line(error)}.\n"
            "If other tools read it, export it to Parquet. Otherwise restore it."
        ) from None


def open_avro(path: str, size: int) -> AbstractContextManager[TableFile]:
    try:
        import jetliner  # noqa: F401
    except ImportError:
        raise FileError(
            f"{path}: Avro needs the package jetliner.\nRun: pip install 'beam-tfrecord[avro]'"
        ) from None
    return _scan(Version(path, size).with_checksum()).open()


def _scan(version: Version) -> AvroFile:
    """Reads the file's header and the headers of its blocks, and groups blocks into sections."""
    path = version.path
    sections: list[ScannedSection] = []
    if not (head := storage.read_start(path, HEAD_BYTES)).startswith(MAGIC):
        raise DataError(f"{path}: {not_of_format('an Avro file', path, head)}")
    with storage.open_for_reading(path) as file, _explaining_errors(path):
        cursor = _ByteCursor(Window(file, path, version.size))
        metadata, sync = cursor.metadata(), cursor.take(_SYNC_BYTES)
        while (start := cursor.position) < version.size:
            rows, size = cursor.long(), cursor.long()
            cursor.position += size
            if rows < 0 or size < 0 or cursor.take(_SYNC_BYTES) != sync:
                raise ValueError(f"its block at byte {start:,} is damaged")
            add_rows(sections, start, cursor.position, rows, size, SECTION_BYTES // 2)
        _, columns = columns_of(json.loads(metadata[_SCHEMA]))
    schema = pa.schema([(name, column.type) for name, column in columns.items()])
    needed = {key: value for key, value in metadata.items() if key.startswith(b"avro.")}
    return AvroFile(version, schema, sections, needed, sync)


class _ByteCursor:
    """Reads Avro's encoded values one after another, starting just after the file's magic."""

    def __init__(self, window: Window) -> None:
        self._window, self.position = window, len(MAGIC)

    def take(self, size: int) -> bytes:
        self.position += size
        return self._window.read(self.position - size, size)

    def long(self) -> int:
        value = 0
        for shift in range(0, 7 * _LONG_BYTES, 7):
            [byte] = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return (value >> 1) ^ -(value & 1)
        raise ValueError("a number in it is too long")

    def metadata(self) -> dict[bytes, bytes]:
        found = {}
        while count := self.long():
            if count < 0:  # A negative count is followed by the entries' size in bytes.
                self.long()
            for _ in range(abs(count)):
                key = self.take(self.long())
                found[key] = self.take(self.long())
        return found


def _header(metadata: dict[bytes, bytes], sync: bytes) -> bytes:
    """Returns the header of an Avro file with this metadata and sync marker."""

    def long(value: int) -> bytes:
        groups = [2 * value >> shift & 0x7F for shift in range(0, value.bit_length() + 1, 7)]
        return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])

    texts = (long(len(text)) + text for entry in metadata.items() for text in entry)
    return b"".join([MAGIC, long(len(metadata)), *texts, b"\0", sync])
