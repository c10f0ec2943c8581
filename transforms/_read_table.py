"""Reads tables as batches."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.typehints.decorators import no_annotations
from typing_extensions import Unpack

from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._conversion.spans import spans_by_size
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._files.matching import Patterns
from beam_tfrecord._options import defaults_of, lists_options, with_defaults
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._sources.formats import PARQUET_WITH_DICTIONARIES, TableFinder
from beam_tfrecord._sources.options import FormatOptions
from beam_tfrecord._sources.row_filter import Filters, as_filter
from beam_tfrecord._sources.schemas import check_alike
from beam_tfrecord._sources.table import TableSource
from beam_tfrecord._sources.table_reader import TableReader, given_types

from ._beam.deferred import Deferred, PathOrProvider
from ._beam.metrics import count, report_read
from ._beam.outputs import with_workarounds
from ._beam.readers import FileReader, drop_origins
from ._beam.runners import distribute, turn_for

_TASK_BYTES = 64 << 20
# Even a small input is shared out, because the user's next steps may be slow.
_TASKS_FOR_SMALL_INPUTS = 32


class ReadTableBatches(FileReader):
    """Does as `ReadParquetBatches`, for Parquet, Arrow IPC, Delta Lake, CSV, TSV and JSON Lines.

    Example:
      ```python
      batches = pipeline | ReadTableBatches("rides/*.csv", filters="fare > 0", delimiter=";")
      ```

    Args:
      pattern: A file, glob or folder, or a list of them; or a Delta table's folder.
      columns: The columns to read. By default all are read.
      filters: Which rows to keep, as for `ReadParquetBatches`.
      exclude: The columns to leave out.
      partitions: Whether `key=value` folder names become columns.
      partition_types: The type of each such column that should not be inferred.
      validate: Whether to check that files match while the pipeline is built.
      **options: Which format the table has, and how to read one that is text.
    """

    @lists_options(defaults_of(FormatOptions))
    def __init__(
        self,
        pattern: PathOrProvider | Sequence[PathOrProvider],
        columns: Sequence[str] | None = None,
        filters: Filters = None,
        *,
        exclude: Sequence[str] | None = None,
        partitions: bool = True,
        partition_types: Mapping[str, Any] | None = None,
        validate: bool = True,
        **options: Unpack[FormatOptions],
    ) -> None:
        super().__init__(pattern)
        self._find = TableFinder(with_defaults(FormatOptions, options), PARQUET_WITH_DICTIONARIES)
        self._mapping = mapping = ColumnMapping.of({"columns": columns, "exclude": exclude})
        types = given_types({"partitions": partitions, "partition_types": partition_types})
        self._reader = TableReader(
            mapping.columns, as_filter(filters), partitions, types, mapping.exclude
        )
        if validate and self._pattern.is_known:
            table = self._find(self._pattern.get())
            self.matched = [file.path for file in table.files]
            self.reads_by_a_log = table.schema is not None

    def display_data(self) -> dict[str, str]:
        return {"pattern": str(self._pattern)}

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        planning = beam.FlatMap(_plan, self._pattern, self._find, self._reader, self._mapping)
        sources = (
            self.pipeline_of(begin)
            | "Start" >> beam.Impulse()
            | "Plan" >> planning.with_output_types(TableSource)
        )
        reading = beam.FlatMap(_read).with_output_types(Batch)
        batches = distribute(sources, "Distribute") | "Read" >> reading
        return with_workarounds(self, drop_origins(batches))


class ReadParquetBatches(ReadTableBatches):
    """Reads Parquet files as RecordBatches of bounded size, with row groups in parallel.

    A column that only some files have is null in the others, and one whose type differs gets
    a type that holds all its values. All footers are checked before any rows are read.

    Example:
      ```python
      batches = pipeline | ReadParquetBatches("rides/", ["fare"], "fare > 0")
      ```

    Args:
      pattern: A file, glob or folder, or a list of them. Hidden and marker files are skipped.
      columns: The columns to read. By default all are read.
      filters: Which rows to keep: a condition such as `"fare > 0"`, a pyarrow expression, or a
        list such as `[("fare", ">", 0)]`.
      exclude: The columns to leave out.
      partitions: Whether `key=value` folder names become columns.
      partition_types: The type of each such column that should not be inferred.
      validate: Whether to check that files match while the pipeline is built.
    """

    def __init__(
        self,
        pattern: PathOrProvider | Sequence[PathOrProvider],
        columns: Sequence[str] | None = None,
        filters: Filters = None,
        *,
        exclude: Sequence[str] | None = None,
        partitions: bool = True,
        partition_types: Mapping[str, Any] | None = None,
        validate: bool = True,
    ) -> None:
        super().__init__(
            pattern,
            columns,
            filters,
            exclude=exclude,
            partitions=partitions,
            partition_types=partition_types,
            validate=validate,
            format="parquet",
        )


@no_annotations
def _plan(
    _: bytes,
    pattern: Deferred[Patterns],
    find: TableFinder,
    reader: TableReader,
    mapping: ColumnMapping,
) -> Iterator[TableSource]:
    source = reader.open(find(pattern.get()), partial(check_alike, mapping=mapping))
    for name in set(mapping.exclude).difference(source.schema.names):
        raise OptionError(
            f'exclude names "{name}", a part of a column. Leave it out when encoding.'
        )
    report_read(pattern.get())
    size = min(_TASK_BYTES, sum(part.size for part in source.parts) // _TASKS_FOR_SMALL_INPUTS)
    for span in spans_by_size(source.parts, size):
        yield source.with_parts(source.parts[span.start : span.end])


@no_annotations
def _read(source: TableSource) -> Iterator[Batch]:
    with turn_for(sum(part.size for part in source.parts)):
        for batch in read_ahead(source.read()):
            count("rows_read", len(batch))
            yield batch
