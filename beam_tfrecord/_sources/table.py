"""Many files of one table format as one source, with one schema, a filter and folder columns."""

import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import Mask, both, offsets_of, take_rows
from beam_tfrecord._arrow.origin import UNKNOWN_ROW, Batch, Origin
from beam_tfrecord._arrow.sizing import bounded_batches
from beam_tfrecord._files import storage
from beam_tfrecord._files.downloads import read_in_turn

from .changes import changed_error
from .row_filter import RowFilter, passing_rows
from .sampling import Sample
from .schemas import conform
from .source import Part, sample_runs
from .table_file import FileOpener, TableFile


@dataclass(frozen=True, slots=True)
class DataFile:
    """What is known of one file of the data set, apart from its pieces."""

    path: str
    opener: FileOpener
    fingerprint: int
    constants: dict[str, pa.Scalar]  # the columns that its folder names give
    absent_columns: tuple[str, ...]
    size: int
    name: str  # for a sample: sets it apart from the other files, wherever the data set lies

    @contextmanager
    def open(self) -> Iterator[TableFile]:
        """Opens the file again, and refuses it unless it is still the one that was planned for."""
        with self.opener() as table:
            if table.fingerprint != self.fingerprint:
                raise changed_error(self.path)
            yield table


@dataclass(frozen=True, slots=True)
class TablePart(Part):
    file: DataFile
    piece: int


@dataclass(frozen=True)
class TableSource:
    """A `Source` of Arrow rows. `TableReader.open` makes one."""

    schema: pa.Schema
    parts: Sequence[TablePart]
    selected: Sequence[str]  # the columns that its batches have
    condition: RowFilter | None = None
    tested: Sequence[str] = ()  # the columns that the condition uses
    sample: Sample | None = None
    is_counted: bool = False  # whether its parts count only the rows that pass

    @property
    def fingerprint(self) -> int:
        total = 0
        for file in (parts[0].file for parts in self._by_file()):
            total = zlib.crc32(ascii((file.path, file.size, file.fingerprint)).encode(), total)
        return total

    def with_parts(self, parts: Sequence[TablePart]) -> "TableSource":
        return replace(self, parts=parts)

    @property
    def drops_rows(self) -> bool:
        return self.condition is not None or self.sample is not None

    def needs_survey(self, exact_rows: bool) -> bool:
        return exact_rows and self.drops_rows and not self.is_counted

    def surveyed(self, exact_rows: bool, raise_if_stopped: Callable[[], None]) -> "TableSource":
        """Counts the rows that are kept, by reading only the filter's columns."""
        if not (self.parts and self.needs_survey(exact_rows)):
            return self
        counted = partial(self._counted, raise_if_stopped)
        by_file = storage.map_files(counted, self._by_file(), self.parts[0].path)
        passing = [part for parts in by_file for part in parts if part.rows]
        return replace(self, parts=passing, is_counted=True)

    def _counted(
        self, raise_if_stopped: Callable[[], None], parts: list[TablePart]
    ) -> list[TablePart]:
        file = parts[0].file
        with file.open() as table:
            starts = offsets_of(np.array([piece.rows for piece in table.pieces(())]))
            counts = np.zeros(len(starts), np.int64)
            for origin, batch in self._stored(table, parts, ()):
                raise_if_stopped()
                assert origin.kept is not None
                row = origin.first_row
                passing = row + np.flatnonzero(origin.kept)
                first, last = np.searchsorted(starts, [row, row + len(batch)], side="right")
                counts[first - 1 : last] += np.diff(
                    np.searchsorted(passing, starts[first - 1 : last]), append=len(passing)
                )
        return [replace(part, rows=int(counts[part.piece])) for part in parts]

    def estimate_bytes(self, measure: Callable[[Batch], int]) -> int:
        """Measures real rows, because a file's metadata counts a repeated string only once."""

        def estimate(parts: Sequence[TablePart]) -> int:
            batch = next(replace(self, parts=parts[:1], condition=None, sample=None).read(), None)
            row_bytes = 0 if batch is None else measure(batch) // len(batch)
            return sum(max(part.size, part.rows * row_bytes) for part in parts)

        return sum(map(estimate, (self.parts[run] for run in sample_runs(len(self.parts)))))

    def read(self) -> Iterator[Batch]:
        by_file = list(self._by_file())
        files = [storage.File(parts[0].path, parts[0].file.size) for parts in by_file]
        reads_most = self.condition is None and 2 * len(self.selected) >= len(self.schema)
        return read_in_turn(partial(self._read, self.batch_schema), by_file, files, reads_most)

    def _read(self, schema: pa.Schema, parts: list[TablePart]) -> Generator[Batch, None, None]:
        file = parts[0].file
        with file.open() as table:
            for origin, stored in self._stored(table, parts, self.selected):
                rows = conform(stored, schema, file.constants, table.schema.metadata)
                if origin.kept is not None:
                    rows = take_rows(rows, np.flatnonzero(origin.kept))
                yield from self._bounded(Batch(rows, origin, file.absent_columns, schema))

    @property
    def batch_schema(self) -> pa.Schema:
        return self._schema_of(self.selected)

    def _bounded(self, batch: Batch) -> Iterator[Batch]:
        return bounded_batches(batch)

    def _stored(
        self, table: TableFile, parts: Sequence[TablePart], columns: Sequence[str]
    ) -> Iterator[tuple[Origin, pa.RecordBatch]]:
        """Yields the batches of one file's parts as they are stored, with the rows to keep."""
        # Where rows have no numbers, each task counts from its own start, or samples would agree.
        file, row = parts[0].file, parts[0].piece << 40
        pieces = [part.piece for part in parts]
        for first_row, stored in table.batches(pieces, {*columns, *self.tested}):
            row = row if first_row == UNKNOWN_ROW else first_row
            kept = None if self.condition is None else self._passing(stored, file)
            if self.sample is not None:
                kept = both(kept, self.sample.kept(file.name, row, len(stored)))
            row += len(stored)
            yield Origin(file.path, first_row, kept), stored

    def _by_file(self) -> Iterator[list[TablePart]]:
        return (list(parts) for _, parts in groupby(self.parts, key=lambda part: part.path))

    def _passing(self, stored: pa.RecordBatch, file: DataFile) -> Mask:
        tested = conform(stored, self._schema_of(self.tested), file.constants)
        return passing_rows(self.condition, tested)

    def _schema_of(self, names: Sequence[str]) -> pa.Schema:
        return pa.schema([self.schema.field(name) for name in names])
