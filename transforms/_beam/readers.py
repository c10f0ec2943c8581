"""What the readers share, and how later steps find the files that their input came from."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress

import apache_beam as beam
import pyarrow as pa
from apache_beam.options.pipeline_options import GoogleCloudOptions
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.finder import FoundTable, is_slow_to_open
from beam_tfrecord._errors import Error, OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._files.patterns import Patterns, match, paths_of
from beam_tfrecord._output.earlier_runs import Describe, EarlierRuns
from beam_tfrecord._sources.bigquery.service import SCHEME, paid_by
from beam_tfrecord._sources.formats import TFRECORD
from beam_tfrecord._sources.schemas import with_common_types

from .deferred import Deferred, PathOrProvider, unchanged
from .rounds import GraphJob
from .worker_files import bring_packages

_LOG = logging.getLogger("beam_tfrecord")
_LINK = "_beam_tfrecord_with_origins"
_PATHS_LINK = "_beam_tfrecord_with_paths"


class FileReader(beam.PTransform):
    """A base for the transforms that read the files of a pattern."""

    _yaml_requires_inputs = False  # Otherwise Beam YAML goes by whether a name starts with "Read".

    def __init__(
        self, pattern: PathOrProvider | Sequence[PathOrProvider], format_name: str | None = TFRECORD
    ) -> None:
        super().__init__()
        self._pattern: Deferred[Patterns] = Deferred(unchanged, pattern)
        self.matched: list[str] | None = None  # its files, if it has looked for them already
        self.reads_by_a_log = False  # A table with a log ignores other files in its folder.
        self.may_be_tfrecord = format_name in (None, TFRECORD)
        self.is_slow_to_open = format_name != "parquet"
        self.extra = format_name  # the extra of this package that workers need, if it exists

    def pipeline_of(self, begin: beam.pvalue.PBegin) -> beam.Pipeline:
        """Returns the pipeline that the reader is applied to, and asks for the workers' packages.

        It refuses a collection as input, which the reader would ignore.
        """
        if not isinstance(begin, beam.pvalue.PBegin):
            raise OptionError(
                f"{type(self).__name__} reads files, and takes no collection. Apply it to the "
                "pipeline itself.\nTo write a collection of batches, frames or rows, use "
                "WriteDataset. To read a collection of paths, use ReadAllFromTFRecord."
            )
        if self._pattern.is_known:
            bring_packages(begin.pipeline, paths_of(self._pattern.get()), self.extra)
        return begin.pipeline

    @property
    def reads_bigquery(self) -> bool:
        paths = paths_of(self._pattern.get()) if self._pattern.is_known else ()
        return any(path.startswith(SCHEME) for path in paths)

    def pattern_in(self, pipeline: beam.Pipeline) -> Deferred[Patterns]:
        """Returns the pattern, with the pipeline's project to pay for any BigQuery table."""
        if not self.reads_bigquery:
            return self._pattern
        project = pipeline.options.view_as(GoogleCloudOptions).project
        return Deferred(
            unchanged, [paid_by(path, project) for path in paths_of(self._pattern.get())]
        )

    def may_match_now(self, validate: bool) -> bool:
        """Returns whether to match the pattern while the pipeline is built.

        Matching a BigQuery table makes no request, so that is done even without `validate`.
        """
        return self._pattern.is_known and (validate or self.reads_bigquery)

    def remember_match(self, found: FoundTable | Dataset) -> None:
        """Keeps the facts of what the pattern matched while the pipeline was built."""
        self.matched = [file.path for file in found.file_set.files]
        self.may_be_tfrecord = isinstance(found, Dataset)
        self.is_slow_to_open = is_slow_to_open(found)
        if isinstance(found, FoundTable):
            self.reads_by_a_log, self.extra = found.table.has_log, found.table.extra

    def known_patterns(self) -> list[str]:
        """Returns the patterns that a later step's output must not match, if they are known."""
        is_usable = self._pattern.is_known and not self.reads_by_a_log
        return paths_of(self._pattern.get()) if is_usable else []


def check_output(
    graph_job: GraphJob, elements: beam.PCollection | None = None, describe: Describe | None = None
) -> None:
    """Checks a job's output while the pipeline is built.

    It refuses shards that the job may not replace, and an output that the readers of `elements`
    would take for input in a rerun, which would double the records.
    """
    destination = graph_job.job.destination
    readers = list(_readers_before(elements))
    patterns = [pattern for reader in readers for pattern in reader.known_patterns()]
    may_overlap = _store(destination.root) in map(_store, patterns)
    # This program may be unable to reach an object store, so it asks one only if it must.
    is_wanted = elements is not None and (may_overlap or not storage.is_remote(destination.root))
    if graph_job.late or (destination.may_replace and not is_wanted):
        return
    earlier = EarlierRuns(destination)
    rerun = earlier.rerun(destination.expected_keys, describe)
    earlier.refuse_replacing(rerun.replaced)
    if may_overlap:
        files = [path for reader in readers for path in _files_of(reader)]
        earlier.refuse_own_input(patterns, files, rerun)
    if is_wanted:
        earlier.warn_of_namesakes()


def _store(path: str) -> list[str]:
    """Returns a URL's scheme and bucket, or an empty list for a local path."""
    return path.split("/")[:3] if storage.is_remote(path) else []


def _files_of(reader: FileReader) -> list[str]:
    if reader.matched is None:
        with suppress(Error):  # The reader reports it when the job runs.
            return [file.path for file in match(reader.known_patterns(), allow_gaps=True).files]
    return reader.matched or []


def _readers_before(elements: beam.PCollection | None) -> Iterator[FileReader]:
    """Yields the file readers that are upstream of a collection."""
    seen, waiting = set(), [elements and elements.producer]
    while waiting:
        step = waiting.pop()
        if step is None or step in seen:
            continue
        seen.add(step)
        if isinstance(step.transform, FileReader):
            yield step.transform
        waiting += [step.parent, *(getattr(value, "producer", None) for value in step.inputs)]


def drop_origins(batches: beam.PCollection) -> beam.PCollection:
    """Turns a collection of `Batch` into one of RecordBatches, with one schema if one fits.

    The result remembers its source, so that the next transform can name files and rows in errors.
    After any other step the link is gone, as it must be: that step may move rows.
    """
    plain = batches | "DropOrigins" >> beam.ParDo(_PlainRows()).with_output_types(pa.RecordBatch)
    setattr(plain, _LINK, batches)
    return plain


def with_origins(elements: beam.PCollection) -> beam.PCollection:
    """Returns the collection of `Batch` that these elements are made from, or else themselves."""
    return getattr(elements, _LINK, elements)


def link_paths(records: beam.PCollection, blocks: beam.PCollection) -> None:
    """Links records to the blocks that they come straight from, which are keyed by path."""
    setattr(records, _PATHS_LINK, blocks)


def blocks_with_paths(records: beam.PCollection) -> beam.PCollection | None:
    """Returns the blocks that `link_paths` has linked these records to, if any."""
    return getattr(records, _PATHS_LINK, None)


class _PlainRows(beam.DoFn):
    """Yields each batch's rows, in the types that all files have in common where they fit."""

    def __init__(self) -> None:
        super().__init__()
        self._warned_of: set[str] = set()

    @no_annotations
    def process(self, batch: Batch) -> Iterator[pa.RecordBatch]:
        rows, common = batch.data, batch.common_schema
        if common is not None:
            rows = with_common_types(rows, common)
            if batch.origin and not rows.schema.equals(common):
                self._warn(batch.origin.path, rows.schema, common)
        yield rows

    def _warn(self, path: str, schema: pa.Schema, common: pa.Schema) -> None:
        for column, shared in zip(schema, common, strict=True):
            if column.type != shared.type and column.name not in self._warned_of:
                self._warned_of.add(column.name)
                _LOG.warning(
                    '%s: column "%s" is %s, and does not fit the %s of other files, so the batches '
                    "differ in type. Read such files apart, or leave the column out (columns).",
                    path,
                    column.name,
                    column.type,
                    shared.type,
                )
