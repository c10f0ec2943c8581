"""Reads a file of CSV or JSON Lines as chunks of whole rows."""

import codecs
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from beam_tfrecord._arrow.arrays import Indices
from beam_tfrecord._codecs import CODECS, NONE, SNAPPY, ZLIB
from beam_tfrecord._codecs.byte_stream import Bytes, ByteStream
from beam_tfrecord._codecs.choice import HEAD_BYTES, codec_for_path, codec_of_bytes
from beam_tfrecord._codecs.codec import Codec, StreamError
from beam_tfrecord._codecs.lookalikes import LFS_POINTER, TEXT, lookalike_of
from beam_tfrecord._errors import DataError
from beam_tfrecord._files import storage
from beam_tfrecord._sources.table_file import SECTION_BYTES, ScannedSection

from .options import ENCODING_ADVICE, QUOTE_ADVICE, UTF8

MAX_ROW_BYTES = 64 << 20
CHUNK_BYTES = 4 << 20

_LINE_FEED, _RETURN = b"\n\r"
_BREAK = re.compile(rb"[\r\n]")
_MAX_BLOCK_BYTES = 256 << 20  # of a codec that decompresses a block at once


class Chunk(NamedTuple):
    """Some whole rows of a file, as UTF-8."""

    text: memoryview
    start: int  # its byte offset in the file's text, after decompression and conversion to UTF-8

    def without(self, places: Iterable[Sequence[int]]) -> "Chunk":
        """Returns the chunk with line feeds in place of these `(start, end)` ranges of it."""
        text = np.frombuffer(self.text, np.uint8).copy()
        for start, end in places:
            text[max(0, start) : end] = _LINE_FEED
        return Chunk(text.data, self.start)


@dataclass(frozen=True)
class TextFile:
    """A text file, with what is needed to read it as UTF-8. It holds nothing open."""

    path: str
    codec: str
    encoding: str
    # The start and the end of each bad line, in order. They are read as empty.
    skipped: Indices | None = field(default=None, compare=False)

    @classmethod
    def of(cls, path: str, encoding: str = UTF8) -> "TextFile":
        head = storage.read_start(path, HEAD_BYTES)
        codec, looks = codec_of_text(path, head), lookalike_of(path, head) or TEXT
        # Text may start with another format's magic, as a CSV header "ORCID" starts with "ORC".
        if codec is NONE and looks != TEXT and (b"\0" in head or looks == LFS_POINTER):
            raise DataError(f"{path}: {looks.in_place_of('text')}")
        return cls(path, codec.name, encoding)

    @property
    def can_be_split(self) -> bool:
        """Whether reading can start anywhere, because text offsets are also file offsets."""
        return self.codec == NONE.name and self.encoding == UTF8

    @property
    def section_bytes(self) -> float:
        return SECTION_BYTES if self.can_be_split else float("inf")

    def _read_text(self, start: int, end: int | None) -> Generator[Bytes, None, None]:
        path = self.path
        with storage.open_for_reading(path) as file, storage.reporting(path, "read it"):
            if self.can_be_split:
                file.seek(start)
                yield from storage.read_through(file, None if end is None else end - start)
                return
            try:
                stored = ByteStream(storage.read_through(file))
                chunks: Iterable[Bytes] = CODECS[self.codec].decompress(stored, _MAX_BLOCK_BYTES)
                if self.encoding != UTF8:
                    chunks = map(str.encode, codecs.iterdecode(map(bytes, chunks), self.encoding))
                text = ByteStream(chunks)
                text.discard(start)
                while data := text.read_some(CHUNK_BYTES):
                    yield bytes(data)
            except StreamError as error:
                raise DataError(f"{path}: {error}. Restore the file.") from None
            except UnicodeError:
                raise DataError(f"{path}: it is not {self.encoding}. {ENCODING_ADVICE}") from None

    def opened(self, section: ScannedSection | None = None) -> "Text":
        start, end = (0, None) if section is None else (section.start, section.end)
        chunks = self._read_text(start, end)
        if self.skipped is not None:
            chunks = _blank_skipped(chunks, start, self.skipped)
        return Text(self, chunks, start)

    def lines(self, positions: Sequence[int] | Indices) -> list[int]:
        """Returns the line number of each sorted position in the text, by rereading the file."""
        counts = np.zeros((2, len(positions)), np.int64)
        with closing(replace(self, skipped=None).opened()) as text:
            while data := text.read_some(min(positions[-1] - text.position, CHUNK_BYTES)):
                within = np.asarray(positions) - (text.position - len(data))
                for breaks, byte in zip(counts, (_LINE_FEED, _RETURN), strict=True):
                    breaks += np.searchsorted(
                        np.flatnonzero(np.frombuffer(data, np.uint8) == byte), within
                    )
        return list(map(int, np.where(counts[0], counts[0], counts[1]) + 1))

    def error(self, position: int, reason: str) -> DataError:
        return DataError(f"{self.path}: line {self.lines([position])[0]:,}: {reason}")


def _blank_skipped(
    chunks: Generator[Bytes, None, None], start: int, skipped: Indices
) -> Generator[Bytes, None, None]:
    """Yields the text from `start` on, with the `skipped` ranges replaced by line feeds."""
    starts, ends = np.ascontiguousarray(skipped.T)
    with closing(chunks):
        for text in chunks:
            end = start + len(text)
            ranges = skipped[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)]
            yield (
                Chunk(memoryview(text), start).without((ranges - start).tolist()).text
                if len(ranges)
                else text
            )
            start = end


class Text(ByteStream):
    """An open file's text, as UTF-8."""

    def __init__(self, file: TextFile, chunks: Generator[Bytes, None, None], start: int) -> None:
        super().__init__(chunks, start)
        self._file, self.close = file, chunks.close

    def skip_mark(self) -> None:
        """Passes over a byte order mark, and refuses text that is plainly in another encoding."""
        start = bytes(self.peek(4)[:4])
        if start.startswith(codecs.BOM_UTF8):
            self.skip(len(codecs.BOM_UTF8))
        elif b"\0" in start or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise DataError(
                f"{self._file.path}: it is not {self._file.encoding} text. {ENCODING_ADVICE}"
            )

    def take(
        self, rows_end: Callable[[Chunk], int], size: int, takes_open_rows: bool = False
    ) -> Chunk | None:
        """Consumes and returns whole rows of about `size` bytes, or returns None at the end.

        `rows_end` returns where the last whole row of a chunk ends, or 0 if it has none. A row that
        never ends is an error. With `takes_open_rows`, its first line is returned instead, so that
        the caller can skip it.
        """
        while text := self.peek(size)[:size]:
            chunk = Chunk(text, self.position)
            is_last = len(text) < size
            if is_last:  # It may lack its line break.
                chunk = Chunk(memoryview(b"".join([text, b"\n"])), self.position)
            end, is_most = rows_end(chunk), is_last or size >= MAX_ROW_BYTES
            if not end and is_most and takes_open_rows and (line := _BREAK.search(chunk.text)):
                end = line.end()
            if end:
                self.skip(min(end, len(text)))
                return Chunk(chunk.text[:end], chunk.start)
            if is_most:
                where = "before the file does" if is_last else f"within {MAX_ROW_BYTES >> 20} MiB"
                raise self._file.error(
                    self.position,
                    f"this row does not end {where}.\nClose the quote or bracket that it opens. "
                    f"If the file is cut, restore it. For CSV: {QUOTE_ADVICE}",
                )
            size = min(4 * size, MAX_ROW_BYTES)
        return None

    def chunks(
        self, rows_end: Callable[[Chunk], int], takes_open_rows: bool = False
    ) -> Iterator[Chunk]:
        return iter(lambda: self.take(rows_end, CHUNK_BYTES, takes_open_rows), None)


def codec_of_text(path: str, head: bytes) -> Codec:
    """Returns a text file's codec, judging by its first bytes.

    zlib and Snappy have no reliable magic, so they are recognized by their suffix.
    """
    by_name = CODECS[codec_for_path(path)]
    return codec_of_bytes(head) or (by_name if head and by_name in (ZLIB, SNAPPY) else NONE)
