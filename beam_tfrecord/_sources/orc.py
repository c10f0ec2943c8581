"""ORC files, which pyarrow reads a stripe at a time."""

import io
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import pyarrow as pa

from beam_tfrecord._arrow.arrays import numbers, record_batch
from beam_tfrecord._arrow.nested import flat_parts
from beam_tfrecord._codecs.choice import HEAD_BYTES
from beam_tfrecord._errors import DataError, Error, first_line
from beam_tfrecord._files import storage

from .calendars import is_julian
from .file_access import opened_for_arrow
from .file_versions import Version
from .table_file import ScannedFile, ScannedSection, TableFile, add_rows, not_of_format

MAGIC = b"ORC"

_ACID_COLUMNS = ["operation", "originalTransaction", "bucket", "rowId", "currentTransaction", "row"]
_LEAVE_OUT = "Leave the column out (exclude, --exclude), or export the table to Parquet."
_OUT_OF_RANGE = "has a time outside the years 1678 to 2261, which pyarrow cannot read from ORC"


@dataclass(frozen=True)
class OrcFile(ScannedFile):
    """An ORC file. Each stripe is a section, whose `start` is the stripe's number."""

    def read(self, section: ScannedSection, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        path = self.version.path
        wanted = pa.schema([item for item in self.schema if item.name in columns])
        if not wanted:
            yield record_batch([], wanted, section.rows)
            return
        with _open(self.version) as file:
            # pyarrow selects by name, and mistakes a dot in a name for nesting.
            has_dot = any("." in item.name for item in wanted)
            rows = file.read_stripe(section.start, None if has_dot else wanted.names)
            rows = record_batch([rows[name] for name in wanted.names], wanted, len(rows))
            rows.validate(full=True)  # ORC has no checksums.
            is_from_java = file.writer == "ORC_JAVA"
        for name, column in zip(rows.schema.names, rows.columns, strict=True):
            for values in flat_parts(column):
                if reason := _reason_to_distrust(values, is_from_java):
                    raise DataError(f'{path}: column "{name}" {reason}.\n{_LEAVE_OUT}')
        yield rows


def _reason_to_distrust(values: pa.Array, is_from_java: bool) -> str | None:
    """Returns why pyarrow may have misread these dates or times, or None."""
    if pa.types.is_date32(values.type) and is_from_java and is_julian(values):
        return "has a date before 1582, and pyarrow does not tell which calendar it is in"
    is_time = pa.types.is_timestamp(values.type)
    # A time that has wrapped around is no longer whole microseconds.
    if is_time and _wraps_times() and (numbers(values.drop_null()) % 1000).any():
        return f"{_OUT_OF_RANGE}, or else nanoseconds, which need a newer pyarrow"
    return None


@cache
def _wraps_times() -> bool:
    """Returns whether this pyarrow lets a distant time overflow without raising an error."""
    from pyarrow import orc

    file = io.BytesIO()
    try:
        orc.write_table(pa.table({"at": pa.array([2**37], pa.timestamp("s"))}), file)
        return bool(orc.read_table(file)["at"].type.unit == "ns")
    except (pa.ArrowException, OSError):
        return False


@contextmanager
def _open(version: Version) -> Iterator[Any]:
    """Yields pyarrow's `ORCFile`. Inside the block, errors become ours and name the file."""
    from pyarrow import orc

    path = version.path
    with opened_for_arrow(path, version.size) as source:
        try:
            yield orc.ORCFile(source)
        except (Error, MemoryError):
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            raise DataError(f"{path}: {_explain(path, first_line(error))}") from None


def _explain(path: str, cause: str) -> str:
    if not (head := storage.read_start(path, HEAD_BYTES)).startswith(MAGIC):
        return not_of_format("an ORC file", path, head)
    if "timestamp" in cause.lower():
        return f"a column {_OUT_OF_RANGE}.\n{_LEAVE_OUT}"
    return (
        f"cannot read it as ORC: {cause}.\n"
        f"If other tools read it, pyarrow {pa.__version__} is too old. Otherwise restore it."
    )


def open_orc(path: str, size: int) -> AbstractContextManager[TableFile]:
    return _scan(Version(path, size).with_checksum()).open()


def _scan(version: Version) -> OrcFile:
    sections: list[ScannedSection] = []
    with _open(version) as file:
        schema = file.schema
        if schema.names == _ACID_COLUMNS:
            raise DataError(
                f"{version.path}: it is of a transactional Hive table, whose files also hold "
                "changed and deleted rows.\nExport the table to plain ORC or Parquet."
            )
        # pyarrow tells a stripe's number of rows only by reading a column.
        cheapest, left = (
            min(range(len(schema)), key=lambda n: _reading_cost(schema[n]), default=0),
            file.nrows,
        )
        for stripe in range(file.nstripes):
            rows = (
                left if stripe == file.nstripes - 1 else len(file.read_stripe(stripe, [cheapest]))
            )
            add_rows(sections, stripe, stripe + 1, rows, version.size // file.nstripes, 0)
            left -= rows
    return OrcFile(version, schema, sections)


def _reading_cost(column: pa.Field) -> tuple[bool, bool, bool]:
    """Returns a sort key that puts the columns that are cheapest to read first."""
    data_type, types = column.type, pa.types
    return (
        types.is_nested(data_type),
        types.is_timestamp(data_type),
        not types.is_primitive(data_type),
    )
