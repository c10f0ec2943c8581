"""Reads tables as batches, or as rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations
from typing_extensions import Unpack

from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._conversion.file_input import for_records, names_to_describe
from beam_tfrecord._conversion.spans import spans_by_size
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.finder import FoundTable, InputFinder, unopened
from beam_tfrecord._errors import DataError, OptionError
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._files.patterns import Patterns
from beam_tfrecord._options import defaults_of, lists_options, suggest, with_defaults
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._sources.filters.row_filter import Filters, as_filter
from beam_tfrecord._sources.filters.sample import Sample
from beam_tfrecord._sources.formats import PARQUET_WITH_DICTIONARIES
from beam_tfrecord._sources.options import ReadOptions
from beam_tfrecord._sources.schemas import check_alike
from beam_tfrecord._sources.shares import Unopened
from beam_tfrecord._sources.table_file import BadLine, OnBadLines, log_bad_lines
from beam_tfrecord._sources.table_reader import TableReader, given_types
from beam_tfrecord._sources.table_source import TableSource
from beam_tfrecord._supervisor import Supervisor

from ._beam.dead_letters import BAD, GoodAndBad, SettingAside
from ._beam.deferred import Deferred, PathOrProvider
from ._beam.input_scans import Find, opened, require_one_session, scanned
from ._beam.metrics import count, report_read
from ._beam.outputs import SeveralOutputs, apply_tagged, with_workarounds
from ._beam.readers import FileReader, drop_origins
from ._beam.runners import distribute, has_one_worker, is_local, turn_for
from ._beam.schema_rows import as_rows
from ._beam.worker_files import beside_the_graph

_TASK_BYTES = 64 << 20
# Even a small input is shared out, because the user's next steps may be slow.
_TASKS_FOR_SMALL_INPUTS = 32


class ReadTableBatches(FileReader, SettingAside):
    """Does as `ReadParquetBatches`, also for TFRecord, Arrow, Avro, ORC, Delta and text.

    After `with_exception_handling()`, its output `bad` gets each bad line of CSV or JSON Lines, as
    bytes, with its file and number in the reason.

    Example:
      ```python
      batches = pipeline | ReadTableBatches("rides/*.csv", filters="fare > 0", delimiter=";")
      ```

    Args:
      pattern: A file, glob or folder, or a list of them; a Delta table's folder; or a `Dataset`.
      columns: The columns to read. By default all are read.
      filters: Which rows to keep, as for `ReadParquetBatches`.
      exclude: The columns to leave out.
      partitions: Whether `key=value` folder names become columns.
      partition_types: The type of each such column that should not be inferred.
      validate: Whether to check that files match while the pipeline is built.
      split: The split to read, or "all". It is needed if the input has several.
      sample: The chance that each row is kept, such as 0.1.
      seed: Makes the sample repeatable.
      allow_incomplete: Whether to read what is there of a data set that is not whole.
      **options: Which format the table has, and how to read text or damaged records.
    """

    @lists_options(defaults_of(ReadOptions))
    def __init__(
        self,
        pattern: PathOrProvider | Sequence[PathOrProvider],
        columns: Sequence[str] | None = None,
        filters: Filters = None,
        *,
        exclude: Sequence[str] | None = None,
        partitions: bool = True,
        partition_types: Mapping[str, str | pa.DataType] | None = None,
        validate: bool = True,
        split: str | None = None,
        sample: float | None = None,
        seed: int | None = None,
        allow_incomplete: bool = False,
        **options: Unpack[ReadOptions],
    ) -> None:
        checked = with_defaults(ReadOptions, options)
        super().__init__(pattern, checked["format"])
        self._mapping = mapping = ColumnMapping.of({"columns": columns, "exclude": exclude})
        types = given_types({"partitions": partitions, "partition_types": partition_types})
        if seed is not None and sample is None:
            raise OptionError("A seed has no effect without sample. Pass that, or leave seed out.")
        self._reader = TableReader(
            mapping.columns,
            as_filter(filters),
            partitions,
            types,
            mapping.exclude,
            sample=Sample.of(sample, seed),
        )
        self._find = InputFinder(
            checked, self._reader, split, allow_incomplete, parquet=PARQUET_WITH_DICTIONARIES
        )
        if validate and self._pattern.is_known:
            self.remember_match(self._find(self._pattern.get()))

    def display_data(self) -> dict[str, str]:
        return {"pattern": str(self._pattern)}

    @property
    def _finder(self) -> InputFinder:
        return self._find.skipping_bad_lines() if self._sets_aside else self._find

    def expand(self, begin: beam.pvalue.PBegin) -> SeveralOutputs:
        pipeline = self.pipeline_of(begin)
        pattern = beside_the_graph(pipeline, self.pattern_in(pipeline))
        find = partial(_find, pattern, self._finder, self._reader, self._mapping)
        start, findings = pipeline | "Start" >> beam.Impulse(), None
        is_remote = not is_local(pipeline.runner, pipeline.options)
        if not has_one_worker(pipeline) and (self.is_slow_to_open or is_remote):
            findings = scanned(start, find, Supervisor())
        planning = beam.FlatMap(
            _plan, find, findings, self._reader, self._mapping, self._sets_aside
        )
        sources, bad = apply_tagged(start, "Plan", planning, sources=TableSource, bad=Any)
        if self.may_be_tfrecord:  # Finding a file's ranges may read it, so the workers do that.
            cutting = beam.FlatMap(_cut).with_output_types(TableSource)
            sources = distribute(sources, "DistributeFiles", _size) | "Cut" >> cutting
        sources = distribute(sources, "Distribute", _size)
        if self.reads_bigquery:
            reading = beam.FlatMap(_read_streams)
            batches, done = apply_tagged(
                sources, "Read", reading, batches=Batch, done=tuple[int, int]
            )
            sessions = done | "AwaitStreams" >> beam.GroupByKey() | "Sessions" >> beam.Values()
            sessions | "Finish" >> beam.Map(require_one_session)
        else:
            batches = sources | "Read" >> beam.FlatMap(_read).with_output_types(Batch)
        self._check_threshold(batches, bad)
        return self._outputs(with_workarounds(self, drop_origins(batches)), bad)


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
      split: The split to read, or "all". It is needed if the input has several.
      sample: The chance that each row is kept, such as 0.1.
      seed: Makes the sample repeatable.
      allow_incomplete: Whether to read what is there of a data set that is not whole.
    """

    def __init__(
        self,
        pattern: PathOrProvider | Sequence[PathOrProvider],
        columns: Sequence[str] | None = None,
        filters: Filters = None,
        *,
        exclude: Sequence[str] | None = None,
        partitions: bool = True,
        partition_types: Mapping[str, str | pa.DataType] | None = None,
        validate: bool = True,
        split: str | None = None,
        sample: float | None = None,
        seed: int | None = None,
        allow_incomplete: bool = False,
    ) -> None:
        super().__init__(
            pattern,
            columns,
            filters,
            exclude=exclude,
            partitions=partitions,
            partition_types=partition_types,
            validate=validate,
            split=split,
            sample=sample,
            seed=seed,
            allow_incomplete=allow_incomplete,
            format="parquet",
        )


class ReadTableRows(ReadTableBatches):
    """Does as `ReadTableBatches`, but gives rows that have a Beam schema, as Beam YAML needs.

    Dates, times and decimals become text. The input is opened while the pipeline is built, to
    find that schema. For text, and for TFRecord without a manifest, that reads all of it.

    Example:
      ```python
      rows = pipeline | ReadTableRows("rides/", ["fare"], "fare > 0")
      ```

    Args:
      pattern: As for `ReadTableBatches`.
      columns: The columns to read. By default all are read.
      filters: Which rows to keep, as for `ReadTableBatches`.
      rename: The field's name, for each column whose own is no Python identifier.
      **options: The others of `ReadTableBatches`.
    """

    def __init__(
        self,
        pattern: PathOrProvider | Sequence[PathOrProvider],
        columns: Sequence[str] | None = None,
        filters: Filters = None,
        *,
        rename: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(pattern, columns, filters, **options)
        self._rename = ColumnMapping.of({"rename": rename}).rename

    def expand(self, begin: beam.pvalue.PBegin) -> SeveralOutputs:
        if not self._pattern.is_known:
            raise OptionError("ReadTableRows needs its input's schema now, so no ValueProvider.")
        outputs = super().expand(begin)
        found = self._finder(self.pattern_in(begin.pipeline).get())
        schema = _opened(found, self._reader, self._mapping, lambda bad_lines: None).batch_schema
        for name in self._rename.keys() - set(schema.names):
            raise OptionError(
                f'rename names "{name}", which is not read. {suggest(name, schema.names)}'
            )
        if isinstance(outputs, GoodAndBad):
            return outputs._replace(good=as_rows(outputs.good, schema, self._rename))
        return as_rows(outputs, schema, self._rename)


def _find(
    pattern: Deferred[Patterns], finder: InputFinder, reader: TableReader, mapping: ColumnMapping
) -> list[Unopened[FoundTable | Dataset]]:
    found = finder(pattern.get())
    report_read(pattern.get())
    return [unopened(found, reader, names_to_describe(reader, mapping))]


def _opened(
    found: FoundTable | Dataset, reader: TableReader, mapping: ColumnMapping, on_bad: OnBadLines
) -> TableSource:
    if isinstance(found, Dataset):
        description = found.description(names_to_describe(reader, mapping))
        table, reader = found.table(description), for_records(reader)
    else:
        table = found.table
    return reader.open(table, partial(check_alike, mapping=mapping), on_bad)


def _size(source: TableSource) -> int:
    return sum(section.size for section in source.sections)


@no_annotations
def _plan(
    _: bytes,
    find: Find,
    findings: Iterable[Any] | None,
    reader: TableReader,
    mapping: ColumnMapping,
    sets_aside: bool,
) -> Iterator[TableSource | TaggedOutput]:
    [found] = [own.open(None) for own in find()] if findings is None else opened(findings)
    bad: list[BadLine] = []
    source = _opened(found, reader, mapping, bad.extend)
    if bad:
        count("bad_rows" if sets_aside else "damage_skipped", len(bad))
    if sets_aside:
        yield from (TaggedOutput(BAD, (line.text, (DataError, str(line), []))) for line in bad)
    else:
        log_bad_lines(bad)
    size = min(_TASK_BYTES, _size(source) // _TASKS_FOR_SMALL_INPUTS)
    for span in spans_by_size(source.sections, size):
        yield source.with_sections(source.sections[span.start : span.end])


@no_annotations
def _cut(source: TableSource) -> list[TableSource]:
    cut = source.surveyed(exact_rows=False, raise_if_stopped=lambda: None)
    if len(cut.sections) == len(source.sections):
        return [cut]
    return [cut.with_sections([section]) for section in cut.sections]


@no_annotations
def _read(source: TableSource) -> Iterator[Batch]:
    with turn_for(_size(source)):
        for batch in read_ahead(source.read()):
            count("rows_read", len(batch))
            yield batch


@no_annotations
def _read_streams(source: TableSource) -> Iterator[Batch | TaggedOutput]:
    yield from _read(source)
    yield TaggedOutput("done", (0, source.fingerprint))
