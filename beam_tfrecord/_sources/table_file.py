"""What a table format provides. Schema merging, filters and folder columns are done for it."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._codecs.choice import foreign_format
from beam_tfrecord._counters import tally
from beam_tfrecord._files.patterns import Match

from .file_versions import Version, changed_error
from .filters.row_filter import RowFilter

if TYPE_CHECKING:
    from .table_source import TableSource

# Files are cut into sections of about this many bytes, where they can be.
SECTION_BYTES = 16 << 20

_LOG = logging.getLogger("beam_tfrecord")
_MOST_LOGGED = 100


class SectionSize(NamedTuple):
    """A run of rows that can be read without the rest of its file."""

    rows: int | None  # None if only reading tells, which its source's survey then does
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


# Opens one file. It must pickle. Inside the block, errors become ours and name the file.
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
    """What a job will do with a table. A format may use it to save work."""

    is_wanted: IsWanted
    casts: Mapping[str, str]
    named_columns: Sequence[str] | None  # all that it reads, if they are known by name
    condition: RowFilter | None  # The job applies it in any case.
    # The columns that must have their own types, if all the others may come as dictionaries.
    plain_columns: Collection[str] | None = None


# Returns an opener for each file of a data set. It reads nothing, and must pickle.
Scan: TypeAlias = Callable[[Sequence[Match], Request], Iterable[FileOpener]]


class TextScan(NamedTuple):
    """How a format is opened whose types are known only once all its files have been read."""

    # Reads some files, on any worker, and returns what it finds.
    read: Callable[[Sequence[Match], Request], Any]
    # Takes what was found in all the files, in order, and returns an opener for each.
    combine: Callable[[Sequence[Any], Request, OnBadLines], Iterable[FileOpener]]


@dataclass(frozen=True)
class Table:
    """The files of one data set, and how to read them."""

    format_name: str
    files: Sequence[Match]
    scan: Scan | TextScan
    # From a table's log or manifest: its columns, and each file's values in place of its folders'.
    schema: pa.Schema | None = None
    partition_values: Sequence[dict[str, pa.Scalar]] | None = None
    path: str = ""  # of such a table, which may have no files
    has_log: bool = False  # and so ignores any other file in its folder
    finish: "Callable[[TableSource], TableSource] | None" = None  # may check or adapt its source
    has_footers: bool = False  # and so opening a file reads little of it
    knows_rows: bool = True  # False if its sections' rows are estimates, which no survey mends
    extra: str | None = None  # of this package, which workers need to read it
    findings: Sequence[Any] | None = None  # of its shares, if workers have read those


def each_by_itself(
    open_file: Callable[[str, int], AbstractContextManager[TableFile]],
) -> Scan:
    """Returns the `Scan` of most formats, given what opens a path of a given size."""
    return partial(_openers, open_file)


def _openers(
    open_file: Callable[[str, int], AbstractContextManager[TableFile]],
    files: Sequence[Match],
    request: Request,
) -> Iterator[FileOpener]:
    return (partial(open_file, file.path, file.size) for file in files)


class Stretch(NamedTuple):
    """A section, with its place in terms that its format understands."""

    start: int
    end: int
    first_row: int
    rows: int
    size: int


def grown(
    stretches: list[Stretch], start: int, end: int, rows: int, size: int, most: float
) -> None:
    """Adds rows to the last of the stretches or, once that has `most` bytes, begins another."""
    last = stretches[-1] if stretches else Stretch(0, 0, 0, 0, 0)
    if stretches and last.size < most:
        stretches[-1] = last._replace(end=end, rows=last.rows + rows, size=last.size + size)
    else:
        stretches.append(Stretch(start, end, last.first_row + last.rows, rows, size))


class KnownFile:
    """A base for a `TableFile` that holds nothing open, and so is kept once it has been opened."""

    def open(self) -> AbstractContextManager[Any]:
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
    stretches: Sequence[Stretch]

    def read(self, stretch: Stretch, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        raise NotImplementedError

    @property
    def fingerprint(self) -> int:
        return 0  # `batches` compares the version.

    def sections(self, columns: Collection[str]) -> list[SectionSize]:
        return [SectionSize(stretch.rows, stretch.size) for stretch in self.stretches]

    def batches(
        self, sections: Sequence[int], columns: Collection[str]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        with self.version.unchanged():
            for stretch in (self.stretches[number] for number in sections):
                row = stretch.first_row
                for batch in self.read(stretch, columns):
                    if len(batch):
                        yield row, batch
                    row += len(batch)
                if row != stretch.first_row + stretch.rows:
                    raise changed_error(self.version.path)


def not_of_format(described: str, path: str, head: bytes) -> str:
    """Returns the reason to refuse a file whose first bytes are not those of its format."""
    looks = foreign_format(path, head) or ("something else" if head else "an empty file")
    return f"this is not {described}: it looks like {looks}. Check the path."
