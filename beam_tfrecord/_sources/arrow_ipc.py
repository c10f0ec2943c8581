"""Arrow's IPC format, as files (Feather) and as streams (Hugging Face's `save_to_disk`)."""

import io
import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from beam_tfrecord._arrow.arrays import record_batch
from beam_tfrecord._codecs.choice import HEAD_BYTES
from beam_tfrecord._errors import DataError, Error, first_line
from beam_tfrecord._files import storage
from beam_tfrecord._files.flaws import READ_ANYWAY, Incomplete
from beam_tfrecord._files.stores.downloads import RemoteFile

from .file_access import CUT, ArrowInput, Window, opened_for_arrow
from .file_versions import Version
from .table_file import (
    SECTION_BYTES,
    ScannedFile,
    ScannedSection,
    TableFile,
    add_rows,
    not_of_format,
)

FIRST_FEATHER_MAGIC = b"FEA1"
FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"

# A compressed batch may expand to this size, or by this factor.
MAX_EXPANDED_BYTES, MAX_EXPANSION = 256 << 20, 20

_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3
_DICTIONARY, _RECORD_BATCH = 2, 3
_DICTIONARY_BATCH, _BUFFERS, _COMPRESSION = 1, 2, 3
_FOOTER_DICTIONARIES, _FOOTER_BATCHES = 2, 3
_BLOCK, _BUFFER = struct.Struct("<qi4xq"), struct.Struct("<qq")


@dataclass(frozen=True)
class IpcFile(ScannedFile):
    """An IPC file, which has a footer. A section's `start` and `end` are batch numbers."""

    def read(self, section: ScannedSection, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        with _open(self.version) as source:
            for batch in self._read_stored(source, section):
                wanted = [index for index, name in enumerate(self.schema.names) if name in columns]
                schema = pa.schema(map(self.schema.field, wanted), self.schema.metadata)
                rows = record_batch(list(map(batch.column, wanted)), schema, len(batch))
                rows.validate(full=True)  # The reader trusts the offsets that the file gives.
                yield rows

    def _read_stored(self, source: ArrowInput, section: ScannedSection) -> Iterator[pa.RecordBatch]:
        return map(pa.ipc.open_file(source).get_batch, range(section.start, section.end))


@dataclass(frozen=True)
class IpcStream(IpcFile):
    """An IPC stream. A section's `start` and `end` are byte offsets.

    To read a section, the schema and the dictionaries that come before it are read first.
    """

    preludes: Sequence[tuple[int, int]]  # the byte range of each message that is not a batch

    def _read_stored(self, source: ArrowInput, section: ScannedSection) -> Iterator[pa.RecordBatch]:
        ranges = [item for item in self.preludes if item[0] < section.start]
        ranges.append((section.start, section.end))
        if isinstance(source, RemoteFile):
            source.prefetch(ranges)
        yield from pa.ipc.open_stream(_Ranges(source, ranges))


class _Ranges(io.RawIOBase):
    """Presents some byte ranges of a file as one stream.

    A read never spans two ranges, since each range holds whole messages.
    """

    def __init__(self, source: ArrowInput, ranges: list[tuple[int, int]]) -> None:
        self._source, self._ranges = source, ranges[::-1]
        self._read = getattr(source, "read_buffer", source.read)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> "bytes | pa.Buffer":
        if not self._ranges:
            return b""
        start, end = self._ranges.pop()
        if start + size < end:
            self._ranges.append((start + size, end))
        self._source.seek(start)
        return self._read(min(size, end - start))


@contextmanager
def _open(version: Version) -> Iterator[ArrowInput]:
    """Opens the file for Arrow. Inside the block, errors become ours and name the file."""
    path = version.path
    with opened_for_arrow(path, version.size) as source:
        try:
            yield source
        except (Error, MemoryError):
            raise
        except (pa.ArrowException, OSError, ValueError, struct.error) as error:
            raise DataError(f"{path}: {_explain(path, error)}") from None


def _explain(path: str, error: Exception) -> str:
    head = storage.read_start(path, HEAD_BYTES)
    if head.startswith(FIRST_FEATHER_MAGIC):
        return "it is in Feather's first version, which is not Arrow IPC. Save it again."
    if not head:
        return "it is empty, and so not an Arrow file. Write it again, or remove it."
    if not head.startswith((FILE_MAGIC, STREAM_MAGIC)):
        return not_of_format("an Arrow IPC file", path, head)
    return (
        f"cannot read it as Arrow IPC: {first_line(error)}.\n"
        f"If other tools read it, pyarrow {pa.__version__} is too old. Otherwise restore it."
    )


def _scan(may_be_cut: bool, version: Version) -> IpcFile:
    """Reads the schema and the headers of the messages, and groups the batches into sections."""
    sections: list[ScannedSection] = []
    preludes = []
    with _open(version) as source:
        index = MessageIndex(source, version.path, version.size, may_be_cut)
        for number, (start, end, rows) in enumerate(index.messages()):
            if rows is None:
                preludes.append((start, end))
            else:
                place = (start, end) if index.is_stream else (number, number + 1)
                add_rows(sections, *place, rows, end - start, SECTION_BYTES)
        source.seek(0)
        if index.is_stream:
            return IpcStream(version, pa.ipc.open_stream(source).schema, sections, preludes)
        return IpcFile(version, pa.ipc.open_file(source).schema, sections)


def open_ipc(may_be_cut: bool, path: str, size: int) -> AbstractContextManager[TableFile]:
    return _scan(may_be_cut, Version(path, size).with_checksum()).open()


class Message(NamedTuple):
    """The byte range of one IPC message, and its number of rows."""

    start: int
    end: int
    rows: int | None  # None for a schema or a dictionary


class MessageIndex:
    """Finds a file's messages and their row counts. pyarrow would have to read the rows for that.

    A message is a marker, a length, a FlatBuffer of that length, and a body. The field numbers are
    those of Arrow's Message.fbs and File.fbs. Damage raises ValueError or struct.error.
    """

    def __init__(self, file: BinaryIO, path: str, size: int, may_be_cut: bool) -> None:
        self._path, self._size, self._may_be_cut = path, size, may_be_cut
        self._read = Window(file, path, size).read
        self.is_stream = self._read(0, len(FILE_MAGIC)) != FILE_MAGIC

    def _message(self, start: int) -> Message | None:
        """Returns the message at `start`, or None at the marker that ends a stream."""
        # In old files, a message starts with its length and has no marker.
        flat = start + 4 * (1 + (self._read(start, 4) == STREAM_MAGIC))
        length = _number(self._read(flat - 4, 4), "i", 0)
        if not length:
            return None
        data = self._read(flat, length)
        root, rows = _follow(data, 0), None
        kind, batch = _scalar(data, root, _HEADER_TYPE, "B"), 0
        if kind in (_RECORD_BATCH, _DICTIONARY):
            batch = _follow(data, _field(data, root, _HEADER))
        if kind == _RECORD_BATCH:
            rows = _scalar(data, batch, 0, "q")
        elif kind == _DICTIONARY:
            batch = _follow(data, _field(data, batch, _DICTIONARY_BATCH))
        body = _scalar(data, root, _BODY_LENGTH, "q")
        if body < 0 or (rows or 0) < 0:
            raise ValueError("a length in it is negative")
        if flat + length + body > self._size:
            raise ValueError(CUT)
        if batch:
            self._check_expansion(data, batch, flat + length, body)
        return Message(start, flat + length + body, rows)

    def messages(self) -> Iterator[Message]:
        """Yields all the messages of a stream, or the batches of a file."""
        return self._stream_messages() if self.is_stream else self._file_messages()

    def _stream_messages(self) -> Iterator[Message]:
        position = 0
        while position < self._size:
            if (message := self._message(position)) is None:
                if self._size - position > 8:
                    raise ValueError("more follows the end of its stream")
                return
            yield message
            position = message.end
        if not self._may_be_cut:
            raise Incomplete(
                f"{self._path}: the Arrow stream lacks its end marker, so it may be cut or still "
                f"being written.\nRestore it, or have its writer close it. {READ_ANYWAY}"
            )

    def _check_expansion(self, data: bytes, batch: int, body: int, size: int) -> None:
        """Refuses a compressed batch that would expand too much, since it is read whole.

        Each of its buffers starts with its size after decompression.
        """
        if not _field(data, batch, _COMPRESSION):
            return
        buffers, expanded = _follow(data, _field(data, batch, _BUFFERS)), 0
        for number in range(_number(data, "I", buffers)):
            offset, length = _BUFFER.unpack_from(data, buffers + 4 + number * _BUFFER.size)
            if length >= 8:
                expanded += max(length, _number(self._read(body + offset, 8), "q", 0))
        if expanded > max(MAX_EXPANDED_BYTES, MAX_EXPANSION * size):
            raise DataError(
                f"{self._path}: one batch of {size:,} bytes expands to {expanded:,}, and is read "
                "whole.\nWrite the file in smaller batches, or without compression."
            )

    def _file_messages(self) -> Iterator[Message]:
        tail = self._read(self._size - 10, 10)
        if tail[4:] != FILE_MAGIC:
            raise ValueError(CUT)
        length = _number(tail, "i", 0)
        data = self._read(self._size - 10 - length, length)
        for number in (_FOOTER_DICTIONARIES, _FOOTER_BATCHES):
            place = _field(data, _follow(data, 0), number)
            blocks = place and _follow(data, place)
            for block in range(_number(data, "I", blocks) if place else 0):
                start, _, _ = _BLOCK.unpack_from(data, blocks + 4 + block * _BLOCK.size)
                message = self._message(start)
                if message is None or (message.rows is None) == (number == _FOOTER_BATCHES):
                    raise ValueError("its footer lists a batch where there is none")
                if number == _FOOTER_BATCHES:
                    yield message


def _number(data: bytes, code: str, position: int) -> int:
    return int(struct.unpack_from(f"<{code}", data, position)[0])


def _follow(data: bytes, position: int) -> int:
    """Returns the position that the FlatBuffer offset at `position` points to."""
    return position + _number(data, "I", position)


def _field(data: bytes, table: int, number: int) -> int:
    """Returns where a FlatBuffer table's field lies, or 0 if it was left out."""
    directory, slot = table - _number(data, "i", table), 4 + 2 * number
    offset = _number(data, "H", directory + slot) if slot < _number(data, "H", directory) else 0
    return offset and table + offset


def _scalar(data: bytes, table: int, number: int, code: str) -> int:
    position = _field(data, table, number)
    return position and _number(data, code, position)
