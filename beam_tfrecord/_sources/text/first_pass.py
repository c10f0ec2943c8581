"""The first pass over a text table, which counts its rows and finds its bad lines.

A skipped line is read as blank from then on. That leaves every position unchanged, and the second
pass meets only good rows.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import Indices
from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._errors import BadValue, DataError
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._read_ahead import map_ahead
from beam_tfrecord._sources.file_versions import Version
from beam_tfrecord._sources.shares import read_each
from beam_tfrecord._sources.table_file import BadLine, ScannedSection, add_rows

from .chunks import Chunk, Text, TextFile

_SKIP_ADVICE = "To go on without such lines, pass skip_damaged=True (--skip-damaged)."
_VALUES_AFTER_A_BAD_ONE = 64

_T = TypeVar("_T")


class RowFault(NamedTuple):
    """A bad row: its byte range, and what is wrong with it."""

    start: int
    end: int
    reason: str
    can_be_skipped: bool = True  # False if it shows that the whole file is misread


class BadRows(DataError):
    """Some rows of a chunk are bad. `faults` may be lazy, and find each only when it is read."""

    def __init__(self, faults: Iterable[RowFault]) -> None:
        super().__init__("a row is bad")
        self.faults = faults


def row_table(described: bytes) -> Indices:
    """Returns a kernel's output as a table with each row's start, end, fault and a detail."""
    return np.frombuffer(described, np.int64).reshape(-1, 4)


def check_values(
    values: pa.Array, convert: Callable[[pa.Array], _T], rows: Callable[[], Indices], name: str
) -> _T:
    """Returns a column's values after `convert`, or raises BadRows if some do not convert.

    `rows` returns the `row_table` of the values, and is called only if one is bad.
    """

    def faults() -> Iterator[RowFault]:
        table, start, size = rows(), 0, len(values)
        while start < len(values):
            try:
                convert(values[start : start + size])
                start, size = start + size, 2 * size
            except BadValue as bad:
                row_start, row_end, _, _ = table[start + bad.index].tolist()
                yield RowFault(row_start, row_end, f'column "{name}": {bad.reason}')
                start, size = start + bad.index + 1, _VALUES_AFTER_A_BAD_ONE

    try:
        return convert(values)
    except BadValue:
        raise BadRows(faults()) from None


class FirstPass:
    """Reads one file, and records its sections and bad lines.

    With `skips`, bad lines are collected. Without it, the first bad line raises an error.
    """

    def __init__(self, match: Match, encoding: str, skips: bool) -> None:
        self.version = Version(match.path, match.size).with_checksum()
        self.file = TextFile.of(match.path, encoding)
        self.sections: list[ScannedSection] = []
        self.bad_lines: list[BadLine] = []
        self._skips = skips

    def examine_chunks(
        self,
        text: Text,
        rows_end: Callable[[Chunk], int],
        examine: Callable[[Chunk], tuple[int, _T]],
        threads: int,
    ) -> Iterator[_T]:
        """Yields what `examine` finds in each chunk, and records the file's sections.

        `examine` returns a chunk's number of rows and what it found, or raises BadRows.
        """
        skipped: list[tuple[RowFault, bytes]] = []
        chunks = text.chunks(rows_end, takes_open_rows=self._skips)
        for start, size, bad, (rows, found) in map_ahead(
            partial(self._examine_skipping, examine), chunks, threads
        ):
            add_rows(self.sections, start, start + size, rows, size, self.file.section_bytes)
            skipped += sorted(bad)
            yield found
        if skipped:
            places = np.array([fault[:2] for fault, _ in skipped], np.int64)
            self.bad_lines = [
                BadLine(self.file.path, line, row.rstrip(b"\r\n"), fault.reason.split("\n")[0])
                for line, (fault, row) in zip(self.file.lines(places[:, 0]), skipped, strict=True)
            ]
            self.file = replace(self.file, skipped=places)

    def _examine_skipping(
        self, examine: Callable[[Chunk], _T], chunk: Chunk
    ) -> tuple[int, int, list[tuple[RowFault, bytes]], _T]:
        """Examines a chunk, blanking its bad rows and trying again if they may be skipped.

        Returns the chunk's start and size, the skipped rows with their text, and the result.
        """
        skipped: list[tuple[RowFault, bytes]] = []
        while True:
            try:
                return chunk.start, len(chunk.text), skipped, examine(chunk)
            except BadRows as bad:
                faults = []
                for start, end, reason, can_be_skipped in bad.faults:
                    if not (can_be_skipped and self._skips):
                        advice = f" {_SKIP_ADVICE}" * can_be_skipped
                        raise self.file.error(chunk.start + start, reason + advice) from None
                    faults.append((start, end))
                    fault = RowFault(chunk.start + start, chunk.start + end, reason)
                    skipped.append((fault, bytes(chunk.text[start:end])))
                assert faults
                chunk = chunk.without(faults)


def scan_all(scan: Callable[[Match, int], _T], files: Sequence[Match]) -> Iterator[_T]:
    """Yields `scan(file, threads)` for each file in order, scanning several at once."""
    threads = max(1, min(usable_cores(), 8) // len(files))
    return read_each(lambda number: scan(files[number], threads), files)


def type_of_long_numbers(has_fraction: bool, cast: str | None) -> pa.DataType:
    """Returns the type of a column that has both floats and integers too long for a float."""
    if cast == "bytes":
        return pa.string()
    return pa.float64() if cast == "float" or (has_fraction and cast != "int64") else pa.int64()
