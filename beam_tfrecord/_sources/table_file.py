"""What a table format provides. Schema merging, filters and folder columns are done for it."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._codecs.lookalikes import READ_APART, WRITE_AGAIN, Lookalike, lookalike_of
from beam_tfrecord._counters import tally
from beam_tfrecord._files.patterns import Match

from .file_versions import Version, changed_error
from .filters.row_filter import RowFilter
from .shares import Finding

if TYPE_CHECKING:
    from .table_source import TableSource

# Files are cut into sections of about this many bytes, where they can be.
SECTION_BYTES = 16 << 20

_LOG = logging.getLogger("beam_tfrecord")
_MOST_LOGGED = 100

_File = TypeVar("_File", bound="KnownFile")


class SectionSize(NamedTuple):
    """The size of a section: some rows that can be read without the rest of their file."""

    rows: int | None  # None if the rows must be read to be counted, as a source's survey does
    size: int  # roughly, the bytes of the chosen columns before compression


class TableFile(Protocol):
    """One open file of a table format. Only one thread at a time uses it."""

    @property
    def schema(self) -> pa.Schema:
        """The file's own columns."""

    @property
    def fingerprint(self) -> int:
        """A number that differs if the file is replaced, such as a checksum of its metadata."""

    def sections(self, columns: Collection[str]) -> list[SectionSize]:
        """Returns the file's sections in order. A section's number is its place in this list."""

    def possible_sections(
        self, condition: pc.Expression, schema: pa.Schema, constants: dict[str, pa.Scalar]
    ) -> Collection[int]:
        """Returns the numbers of the sections that may hold a row which meets the condition.

        It is always right to return them all. `schema` has the columns that the condition uses,
        and `constants` has the values of those that come from folder names.
        """

    def batches(
        self, sections: Sequence[int], columns: Collection[str]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yields the rows of these sections, as `(number of the first row, batch)` pairs.

        A batch has at least those of the `columns` that the file has.
        """


# Opens one file. It must pickle. It must turn errors in its block into ours, naming the file.
FileOpener: TypeAlias = Callable[[], AbstractContextManager[TableFile]]
IsWanted: TypeAlias = Callable[[str], bool]  # tells whether a job may read the column of this name


class BadLine(NamedTuple):
    """A row of a text table that was skipped."""

    path: str
    line: int  # from 1
    text: bytes
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: line {self.line:,}: {self.reason}"


def log_bad_lines(lines: Sequence[BadLine]) -> None:
    for line in lines[:_MOST_LOGGED]:
        _LOG.warning("skipped: %s", line)
    if lines:
        _LOG.warning(
            "%s bad %s skipped.", f"{len(lines):,}", "lines were" if lines[1:] else "line was"
        )
        tally("damage_skipped", len(lines))


OnBadLines: TypeAlias = Callable[[Sequence[BadLine]], object]


class Request(NamedTuple):
    """What a job will do with a table. A format may use this to save work."""

    is_wanted: IsWanted
    casts: Mapping[str, str]
    named_columns: Sequence[str] | None  # every column that the job reads, or None if unknown
    condition: RowFilter | None  # The job applies this filter, even if the format does too.
    # The columns that must keep their types, while any other may be read as a dictionary. None
    # means that all must keep their types.
    plain_columns: Collection[str] | None = None


# Returns an opener for each file of a data set. It reads nothing, and must pickle.
Scan: TypeAlias = Callable[[Sequence[Match], Request], Iterable[FileOpener]]


class TextScan(NamedTuple):
    """Opens a format whose types are known only once all its files have been read."""

    # Reads some files, on any worker, and returns what it finds.
    read: Callable[[Sequence[Match], Request], Finding]
    # Takes the results of `read` for all the files, in order, and returns an opener for each file.
    combine: Callable[[Sequence[Finding], Request, OnBadLines], Iterable[FileOpener]]


@dataclass(frozen=True)
class Table:
    """The files of one data set, and how to read them."""

    format_name: str
    files: Sequence[Match]
    scan: Scan | TextScan
    schema: pa.Schema | None = None  # the columns, if a log or a manifest states them
    # Each file's partition values, if they come from there too, and not from its folders' names.
    partition_values: Sequence[dict[str, pa.Scalar]] | None = None
    path: str = ""  # names such a table in errors, since it may have no files
    has_log: bool = False  # whether a log lists its files, so that others in its folder are ignored
    finish: "Callable[[TableSource], TableSource] | None" = None  # may check or adapt its source
    has_footers: bool = False  # whether a file can be opened by reading only a little of it
    knows_rows: bool = True  # False if its row counts remain estimates even after a survey
    extra: str | None = None  # the extra of this package that workers need to read it
    findings: Sequence[Finding] | None = None  # the results of its shares, if workers read them


def each_by_itself(
    open_file: Callable[[str, int], AbstractContextManager[TableFile]],
) -> Scan:
    """Returns a `Scan` that opens each file independently, with `open_file(path, size)`."""
    return partial(_openers, open_file)


def _openers(
    open_file: Callable[[str, int], AbstractContextManager[TableFile]],
    files: Sequence[Match],
    request: Request,
) -> Iterator[FileOpener]:
    return (partial(open_file, file.path, file.size) for file in files)


class ScannedSection(NamedTuple):
    """A section of a `ScannedFile`. The format decides what `start` and `end` count."""

    start: int
    end: int
    first_row: int
    rows: int
    size: int


def add_rows(
    sections: list[ScannedSection], start: int, end: int, rows: int, size: int, full_size: float
) -> None:
    """Adds rows to the last section or, once that has `full_size` bytes, begins a new section."""
    last = sections[-1] if sections else ScannedSection(0, 0, 0, 0, 0)
    if sections and last.size < full_size:
        sections[-1] = last._replace(end=end, rows=last.rows + rows, size=last.size + size)
    else:
        sections.append(ScannedSection(start, end, last.first_row + last.rows, rows, size))


class KnownFile:
    """A base for a `TableFile` that holds nothing open, so that one instance can be reused."""

    def open(self: _File) -> AbstractContextManager[_File]:
        return nullcontext(self)

    def possible_sections(
        self, condition: pc.Expression, schema: pa.Schema, constants: dict[str, pa.Scalar]
    ) -> Collection[int]:
        return range(len(self.sections(())))

    def sections(self, columns: Collection[str]) -> list[SectionSize]:
        raise NotImplementedError


@dataclass(frozen=True)
class ScannedFile(KnownFile):
    """A `TableFile` that was read once to find its sections."""

    version: Version
    schema: pa.Schema
    scanned_sections: Sequence[ScannedSection]

    def read(self, section: ScannedSection, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        """Yields exactly the rows of one section, with those of the `columns` that the file has.

        If it has none of them, the batches must still have the right lengths.
        """
        raise NotImplementedError

    @property
    def fingerprint(self) -> int:
        return 0  # `batches` detects a changed file by its `version` instead.

    def sections(self, columns: Collection[str]) -> list[SectionSize]:
        return [SectionSize(section.rows, section.size) for section in self.scanned_sections]

    def batches(
        self, sections: Sequence[int], columns: Collection[str]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        with self.version.unchanged():
            for section in (self.scanned_sections[number] for number in sections):
                row = section.first_row
                for batch in self.read(section, columns):
                    if len(batch):
                        yield row, batch
                    row += len(batch)
                if row != section.first_row + section.rows:
                    raise changed_error(self.version.path)


def not_of_format(described: str, path: str, head: bytes) -> str:
    """Returns the reason to refuse a file whose first bytes are not those of its format."""
    unknown = (
        Lookalike("something else", READ_APART) if head else Lookalike("an empty file", WRITE_AGAIN)
    )
    return (lookalike_of(path, head) or unknown).in_place_of(described)
