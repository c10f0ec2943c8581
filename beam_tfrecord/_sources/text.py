"""What CSV and JSON Lines share: their options, and reading a file as chunks of whole rows."""

import codecs
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import pyarrow as pa

from beam_tfrecord._arrow.schemas import as_arrow_schema
from beam_tfrecord._codecs import CODECS, NONE, SNAPPY, ZLIB
from beam_tfrecord._codecs.byte_stream import Bytes, ByteStream, file_chunks
from beam_tfrecord._codecs.choice import (
    HEAD_BYTES,
    codec_for_path,
    codec_of_bytes,
    foreign_format,
    usable_cores,
)
from beam_tfrecord._codecs.codec import Codec, StreamError
from beam_tfrecord._errors import DataError, OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._files.matching import Match
from beam_tfrecord._options import check_choice, check_count, suggest
from beam_tfrecord._read_ahead import map_ahead

from .options import FormatOptions
from .table_file import PIECE_BYTES, Stretch

MAX_ROW_BYTES = 256 << 20
CHUNK_BYTES = 4 << 20
ENCODING_ADVICE = "Pass its encoding (encoding, --encoding), such as cp1252 or utf-16."

_UTF8 = "utf-8"
_TAB_NAMES = ("\\t", "tab")

_T = TypeVar("_T")


@dataclass(frozen=True)
class TextOptions:
    """The `FormatOptions` for text, after checking."""

    schema: pa.Schema
    delimiter: str | None = None
    encoding: str = _UTF8
    skip_rows: int = 0
    decimal_point: str | None = None

    @classmethod
    def of(cls, options: FormatOptions) -> "TextOptions":
        delimiter, point = options["delimiter"], options["decimal_point"]
        if str(delimiter).lower() in _TAB_NAMES:
            delimiter = "\t"
        is_one_byte = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii()
        if delimiter is not None and (not is_one_byte or delimiter in '"\r\n'):
            raise OptionError(
                f'delimiter must be one ASCII character, such as ";" or "\\t", not {delimiter!r}.'
            )
        if point is not None:
            check_choice("decimal_point", point, (".", ","))
        check_count("skip_rows", options["skip_rows"], least=0)
        encoding = options["encoding"] or _UTF8
        try:
            "".encode(encoding), b"x".decode(encoding, "ignore")
        except (LookupError, TypeError, ValueError):
            raise OptionError(f"Unknown encoding {encoding!r}. {ENCODING_ADVICE}") from None
        encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        schema = pa.schema([]) if options["schema"] is None else as_arrow_schema(options["schema"])
        return cls(schema, delimiter, encoding, int(options["skip_rows"] or 0), point)

    def given_type(self, name: str) -> pa.DataType | None:
        return self.schema.field(name).type if self.schema.get_field_index(name) >= 0 else None

    def check_schema(self, names: Iterable[str], path: str) -> None:
        known = dict.fromkeys(names)
        for name in self.schema.names:
            if name not in known:
                raise OptionError(
                    f'{path}: schema names "{name}", which is not a column. {suggest(name, known)}'
                )


class Chunk(NamedTuple):
    """Whole rows of UTF-8."""

    text: memoryview
    start: int  # among all the text of its file


@dataclass(frozen=True)
class TextFile:
    path: str
    codec: str
    encoding: str

    @classmethod
    def of(cls, path: str, encoding: str = _UTF8) -> "TextFile":
        head = storage.read_start(path, HEAD_BYTES)
        codec, foreign = codec_of_text(path, head), foreign_format(path, head) or "a text file"
        # Text may start as another format does: ORCID is no ORC file.
        if codec is NONE and foreign != "a text file" and (b"\0" in head or "LFS" in foreign):
            raise DataError(f"{path}: this is not text: it looks like {foreign}. Convert it first.")
        return cls(path, codec.name, encoding)

    @property
    def can_be_split(self) -> bool:
        """Whether a position in its text is one in the file."""
        return self.codec == NONE.name and self.encoding == _UTF8

    @property
    def piece_bytes(self) -> float:
        return PIECE_BYTES if self.can_be_split else float("inf")

    def _text(self, start: int, end: int | None) -> Generator[Bytes, None, None]:
        path = self.path
        with storage.open_for_reading(path) as file, storage.reporting(path, "read it"):
            size = storage.read_size(path)
            if self.can_be_split:
                file.seek(start)
                yield from file_chunks(file, None if end is None else end - start, size)
                return
            try:
                stored = ByteStream(file_chunks(file, size=size))
                chunks: Iterable[Bytes] = CODECS[self.codec].decompress(stored, MAX_ROW_BYTES)
                if self.encoding != _UTF8:
                    chunks = map(str.encode, codecs.iterdecode(map(bytes, chunks), self.encoding))
                text = ByteStream(chunks)
                text.discard(start)
                while data := text.read_some(CHUNK_BYTES):
                    yield bytes(data)
            except StreamError as error:
                raise DataError(f"{path}: {error}. Restore the file.") from None
            except UnicodeError:
                raise DataError(f"{path}: it is not {self.encoding}. {ENCODING_ADVICE}") from None

    def opened(self, stretch: Stretch | None = None) -> "Text":
        start, end = (0, None) if stretch is None else (stretch.start, stretch.end)
        return Text(self, self._text(start, end), start)

    def check_utf8(self, chunk: "Chunk") -> None:
        try:
            str(chunk.text, "utf-8")
        except UnicodeDecodeError as error:
            reason = f"it is not UTF-8. {ENCODING_ADVICE}"
            raise self.error(chunk.start + error.start, reason) from None

    def error(self, position: int, reason: str) -> DataError:
        """Returns an error for this position in the text. Finding its line reads the file again."""
        feeds = returns = 0
        with closing(self.opened()) as text:
            while data := bytes(text.read_some(min(position - text.position, CHUNK_BYTES))):
                feeds, returns = feeds + data.count(b"\n"), returns + data.count(b"\r")
        return DataError(f"{self.path}: line {(feeds or returns) + 1:,}: {reason}")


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

    def take(self, rows_end: Callable[[Chunk], int], size: int) -> Chunk | None:
        """Returns whole rows of about `size` bytes, or None at the end.

        `rows_end` tells where the last whole row ends in some text, or gives 0.
        """
        while text := self.peek(size)[:size]:
            chunk = Chunk(text, self.position)
            is_last = len(text) < size
            if is_last:  # It may lack its line break.
                chunk = Chunk(memoryview(bytes(text) + b"\n"), self.position)
            if end := rows_end(chunk):
                self.skip(min(end, len(text)))
                return Chunk(chunk.text[:end], chunk.start)
            if is_last or size >= MAX_ROW_BYTES:
                where = "before the file does" if is_last else f"within {MAX_ROW_BYTES >> 20} MiB"
                raise self._file.error(
                    self.position,
                    f"this row does not end {where}.\n"
                    "Close the quote or bracket that it opens. If the file is cut, restore it.",
                )
            size *= 4
        return None

    def chunks(self, rows_end: Callable[[Chunk], int], size: int = CHUNK_BYTES) -> Iterator[Chunk]:
        return iter(lambda: self.take(rows_end, size), None)


def codec_of_text(path: str, head: bytes) -> Codec:
    """Goes by the bytes. zlib and Snappy have no sure mark of their own, and need their suffix."""
    by_name = CODECS[codec_for_path(path)]
    return codec_of_bytes(head) or (by_name if head and by_name in (ZLIB, SNAPPY) else NONE)


def scan_all(scan: Callable[[Match, int], _T], files: Sequence[Match]) -> list[_T]:
    """Scans files side by side. `scan` also takes the number of threads that it may use."""
    cores = min(usable_cores(), 8)
    together = max(cores, 4) if storage.is_remote(files[0].path) else cores
    threads = max(1, cores // len(files))
    return list(map_ahead(lambda file: scan(file, threads), files, together))
