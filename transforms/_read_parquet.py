"""Reads Parquet."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import apache_beam as beam
import pyarrow as pa

from beam_tfrecord._conversion.tasks import Task, tasks_by_size
from beam_tfrecord._example.mapping import Mapping
from beam_tfrecord._files.matching import Patterns
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._sources.table import ParquetSource

from ._beam.counters import count
from ._beam.deferred import Deferred, PathOrProvider
from ._beam.step import step

_TASK_BYTES = 64 << 20
_TASKS_FOR_SMALL_INPUTS = 32


class ReadParquetBatches(beam.PTransform):
    """Reads Parquet files as RecordBatches of bounded size, row groups in parallel.

    A column that only some files have is null in the others. All footers are checked against
    each other before any rows are read.

    Args:
      pattern: A file, glob or folder, or a list of them. Hidden and marker files are skipped.
      columns: The columns to read. Default: all.
      filters: Which rows to keep: a pyarrow expression, or a list such as `[("fare", ">", 0)]`.
      partitions: Whether `key=value` folder names become columns.
      validate: Whether to check that files match while the pipeline is built.
    """

    def __init__(
        self,
        pattern: PathOrProvider | Sequence[PathOrProvider],
        columns: Sequence[str] | None = None,
        filters: Any = None,
        *,
        partitions: bool = True,
        validate: bool = True,
    ) -> None:
        super().__init__()
        source = ParquetSource((), Mapping.of({"columns": columns}), as_filter(filters), partitions)
        self._source = parquet_source(pattern, source, validate)

    def display_data(self) -> dict[str, str]:
        return {"pattern": str(self._source)}

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return (
            begin.pipeline
            | "Start" >> beam.Impulse()
            | "Plan" >> step(_plan, self._source, gives=tuple[int, Any])
            | "Distribute" >> beam.GroupByKey()
            | "Read" >> step(_read, self._source, gives=pa.RecordBatch, shows=self)
        )


def as_filter(filters: Any) -> Any:
    if filters is None or (isinstance(filters, list | tuple) and not filters):
        return None
    from beam_tfrecord._sources.row_filter import as_expression

    return as_expression(filters)


def parquet_source(pattern: Any, source: ParquetSource, validate: bool) -> Deferred[ParquetSource]:
    deferred = Deferred(partial(_with_patterns, source), pattern)
    if validate and deferred.is_known:
        deferred.get().files()
    return deferred


def _with_patterns(source: ParquetSource, patterns: Patterns) -> ParquetSource:
    return replace(source, patterns=patterns)


def _plan(_: bytes, source: Deferred[ParquetSource]) -> Iterator[tuple[int, Task]]:
    parts = source.get().parts(count_rows=False)
    size = min(_TASK_BYTES, sum(part.size for part in parts) // _TASKS_FOR_SMALL_INPUTS)
    return ((task.position, task) for task in tasks_by_size(parts, size))


def _read(group: tuple[int, Iterable[Task]], source: Deferred[ParquetSource]) -> Iterator[Any]:
    for task in group[1]:
        for batch in read_ahead(source.get().read(task.parts)):
            count("rows_read", len(batch))
            # GroupByKey moved the time to the window's end. Beam's sources give its start.
            yield beam.window.TimestampedValue(batch, beam.window.MIN_TIMESTAMP)
