"""Keeps a batch together with the place that it was read from, so that errors can name it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from beam_tfrecord._errors import DataError, RowError

from .arrays import Mask, take_rows
from .records import Records

UNKNOWN_ROW = -1


@dataclass(frozen=True)
class Origin:
    """The file and the rows that a batch was read from."""

    path: str  # empty for a batch that a user's step has made
    first_row: int  # UNKNOWN_ROW after damage, which covers an unknown number of records
    kept: Mask | None = None  # which rows, from `first_row` on, passed a filter

    def file_row(self, row: int) -> int:
        """Returns the number that a row of the batch has in the file."""
        if self.first_row == UNKNOWN_ROW:
            return UNKNOWN_ROW
        return self.first_row + (row if self.kept is None else int(np.flatnonzero(self.kept)[row]))

    def keeping(self, rows: Mask) -> "Origin":
        """Returns the origin of the batch's rows at which the mask is true."""
        if self.kept is None:
            return replace(self, kept=rows)
        kept = np.zeros_like(self.kept)
        kept[np.flatnonzero(self.kept)[: len(rows)][rows]] = True
        return replace(self, kept=kept)

    def from_row(self, row: int) -> "Origin":
        """Returns the origin of the batch's rows from `row` on."""
        first_row = self.file_row(row)
        kept = None if self.kept is None else self.kept[first_row - self.first_row :]
        return Origin(self.path, first_row, kept)


@dataclass(frozen=True)
class Batch:
    """Rows or serialized records, as a source yields them."""

    data: pa.RecordBatch | Records
    origin: Origin | None = None
    # The data set's columns, and parts of structs, that this batch's file does not store.
    absent_columns: tuple[str, ...] = ()
    # For this batch's columns, the types that hold their values in all of the data set's files.
    common_schema: pa.Schema | None = None

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice) -> "Batch":
        """Returns a slice, which must not be empty, with its origin adjusted to match."""
        origin = self.origin.from_row(rows.start) if self.origin and rows.start else self.origin
        return replace(self, data=self.data[rows], origin=origin)

    def keeping(self, rows: Mask) -> "Batch":
        """Returns the rows at which the mask is true, with their origin adjusted to match."""
        origin = self.origin and self.origin.keeping(rows)
        return replace(self, data=take_rows(self.data, np.flatnonzero(rows)), origin=origin)

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Adds the file's path and row number to a DataError that the block raises."""
        try:
            yield
        except DataError as error:
            origin = self.origin
            if origin and isinstance(error, RowError):
                # A bare "row 7" would be taken for the row of some file.
                unit = error.unit if origin.path else "the batch's row"
                row = origin.file_row(error.row)
                raise RowError(error.reason, row, error.subject, unit, origin.path) from None
            if origin and origin.path:
                raise DataError(f"{origin.path}: {error}") from None
            raise
