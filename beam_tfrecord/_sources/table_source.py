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
from beam_tfrecord._arrow.sizes import bounded_batches
from beam_tfrecord._files import storage
from beam_tfrecord._files.stores.downloads import read_in_turn

from .file_versions import changed_error
from .filters.row_filter import RowFilter, passing_rows
from .filters.sample import Sample
from .schemas import conform
from .source import Section, sample_slices
from .table_file import FileOpener, TableFile


@dataclass(frozen=True, slots=True)
class DataFile:
    """What is known of one file of the data set, apart from its sections."""

    path: str
    opener: FileOpener
    fingerprint: int
    constants: dict[str, pa.Scalar]  # the columns that its folder names give
    absent_columns: tuple[str, ...]  # the selected columns that it does not store
    size: int
    name: str  # seeds a `Sample`; unique in the data set, and the same wherever that is stored

    @contextmanager
    def open(self) -> Iterator[TableFile]:
        """Opens the file again, and raises an error if it has changed since planning."""
        with self.opener() as opened:
            if opened.fingerprint != self.fingerprint:
                raise changed_error(self.path)
            yield opened


@dataclass(frozen=True, slots=True)
class TableSection(Section):
    """A section of a table, with the file that it belongs to."""

    file: DataFile
    number: int  # among its file's sections


@dataclass(frozen=True)
class TableSource:
    """A `Source` of Arrow rows. `TableReader.open` makes one."""

    schema: pa.Schema
    sections: Sequence[TableSection]
    selected: Sequence[str]  # the columns that its batches have
    condition: RowFilter | None = None
    tested: Sequence[str] = ()  # the columns that the condition uses
    sample: Sample | None = None
    is_counted: bool = False  # whether its sections count only the rows that are kept

    @property
    def fingerprint(self) -> int:
        total = 0
        for file in (sections[0].file for sections in self._by_file()):
            total = zlib.crc32(ascii((file.path, file.size, file.fingerprint)).encode(), total)
        return total

    def with_sections(self, sections: Sequence[TableSection]) -> "TableSource":
        return replace(self, sections=sections)

    @property
    def drops_rows(self) -> bool:
        return self.condition is not None or self.sample is not None

    def needs_survey(self, exact_rows: bool) -> bool:
        return exact_rows and self.drops_rows and not self.is_counted

    def surveyed(self, exact_rows: bool, raise_if_stopped: Callable[[], None]) -> "TableSource":
        """Returns the source with exact counts of the kept rows, if they are needed.

        Counting reads only the filter's columns.
        """
        if not (self.sections and self.needs_survey(exact_rows)):
            return self
        counted = partial(self._count_rows, raise_if_stopped)
        by_file = storage.map_files(counted, self._by_file(), self.sections[0].path)
        passing = [section for sections in by_file for section in sections if section.rows]
        return replace(self, sections=passing, is_counted=True)

    def _count_rows(
        self, raise_if_stopped: Callable[[], None], sections: list[TableSection]
    ) -> list[TableSection]:
        """Returns one file's sections, each with the number of its rows that are kept."""
        file = sections[0].file
        with file.open() as opened:
            starts = offsets_of(np.array([section.rows for section in opened.sections(())]))
            counts = np.zeros(len(starts), np.int64)
            for origin, batch in self._read_stored(opened, sections, ()):
                raise_if_stopped()
                assert origin.kept is not None
                row = origin.first_row
                passing = row + np.flatnonzero(origin.kept)
                first, last = np.searchsorted(starts, [row, row + len(batch)], side="right")
                counts[first - 1 : last] += np.diff(
                    np.searchsorted(passing, starts[first - 1 : last]), append=len(passing)
                )
        return [replace(section, rows=int(counts[section.number])) for section in sections]

    def estimate_bytes(self, measure: Callable[[Batch], int]) -> int:
        """Estimates the size as records from a sample of real rows.

        A file's metadata is not enough, because it counts a repeated string only once.
        """

        def estimate(sections: Sequence[TableSection]) -> int:
            batch = next(
                replace(self, sections=sections[:1], condition=None, sample=None).read(), None
            )
            row_bytes = 0 if batch is None else measure(batch) // len(batch)
            return sum(max(section.size, section.rows * row_bytes) for section in sections)

        return sum(
            map(estimate, (self.sections[group] for group in sample_slices(len(self.sections))))
        )

    def read(self) -> Iterator[Batch]:
        by_file = list(self._by_file())
        files = [storage.File(sections[0].path, sections[0].file.size) for sections in by_file]
        reads_most = self.condition is None and 2 * len(self.selected) >= len(self.schema)
        return read_in_turn(partial(self._read, self.batch_schema), by_file, files, reads_most)

    def _read(
        self, schema: pa.Schema, sections: list[TableSection]
    ) -> Generator[Batch, None, None]:
        file = sections[0].file
        with file.open() as opened:
            for origin, stored in self._read_stored(opened, sections, self.selected):
                rows = conform(stored, schema, file.constants, opened.schema.metadata)
                if origin.kept is not None:
                    rows = take_rows(rows, np.flatnonzero(origin.kept))
                yield from self._limit_size(Batch(rows, origin, file.absent_columns, schema))

    @property
    def batch_schema(self) -> pa.Schema:
        return self._schema_of(self.selected)

    def _limit_size(self, batch: Batch) -> Iterator[Batch]:
        return bounded_batches(batch)

    def _read_stored(
        self, opened: TableFile, sections: Sequence[TableSection], columns: Sequence[str]
    ) -> Iterator[tuple[Origin, pa.RecordBatch]]:
        """Yields the unfiltered batches of one file's sections. Each origin marks the kept rows."""
        # If the format does not number its rows, counting starts at an offset that depends on the
        # first section. Otherwise every task would sample the same positions.
        file, row = sections[0].file, sections[0].number << 40
        numbers = [section.number for section in sections]
        for first_row, stored in opened.batches(numbers, {*columns, *self.tested}):
            row = row if first_row == UNKNOWN_ROW else first_row
            kept = None if self.condition is None else self._passing_rows(stored, file)
            if self.sample is not None:
                kept = both(kept, self.sample.kept(file.name, row, len(stored)))
            row += len(stored)
            yield Origin(file.path, first_row, kept), stored

    def _by_file(self) -> Iterator[list[TableSection]]:
        return (
            list(sections)
            for _, sections in groupby(self.sections, key=lambda section: section.path)
        )

    def _passing_rows(self, stored: pa.RecordBatch, file: DataFile) -> Mask:
        tested = conform(stored, self._schema_of(self.tested), file.constants)
        return passing_rows(self.condition, tested)

    def _schema_of(self, names: Sequence[str]) -> pa.Schema:
        return pa.schema([self.schema.field(name) for name in names])
