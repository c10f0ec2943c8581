"""Converts tables to TFRecord files in one transform."""

from collections.abc import Sequence
from functools import partial

import apache_beam as beam
from typing_extensions import Unpack

from beam_tfrecord._conversion.inputs import Input, TableInput
from beam_tfrecord._conversion.job import new_job
from beam_tfrecord._conversion.options import ConversionOptions, JobOptions, TableOptions
from beam_tfrecord._files.matching import Patterns
from beam_tfrecord._options import defaults_of, lists_options, part_of, with_defaults
from beam_tfrecord._output.destination import data_set_names
from beam_tfrecord._sources.formats import TableFinder
from beam_tfrecord._sources.options import FolderOptions, FormatOptions

from ._beam.convert import Convert
from ._beam.deferred import Deferred, PathOrProvider
from ._beam.outputs import with_workarounds
from ._beam.readers import FileReader, check_output
from ._beam.rounds import GraphJob

_DEFAULTS = defaults_of(JobOptions) | defaults_of(FolderOptions)


class TableToTFRecord(FileReader):
    """Does as `ParquetToTFRecord`, for Parquet, Arrow IPC, Delta Lake, CSV, TSV and JSON Lines.

    Example:
      ```python
      paths = pipeline | TableToTFRecord("rides/*.csv.gz", "out/rides.tfrecord.gz", manifest=True)
      ```

    Args:
      pattern: A file, glob or folder, or a list of them; or a Delta table's folder.
      output: As for `ParquetToTFRecord`.
      validate: Whether to check that files match while the pipeline is built.
      **options: Those of `ParquetToTFRecord`, and those that say how to read the format.
    """

    @lists_options(_DEFAULTS | defaults_of(FormatOptions), takes_mapping=True)
    def __init__(
        self,
        pattern: PathOrProvider | Sequence[PathOrProvider],
        output: PathOrProvider,
        *,
        validate: bool = True,
        **options: Unpack[TableOptions],
    ) -> None:
        checked = with_defaults(TableOptions, options)
        find = TableFinder(part_of(FormatOptions, checked))
        super().__init__(pattern)
        self._open_inputs = partial(_open, TableInput(checked), find, self._pattern)
        self._job = GraphJob.of(data_set_names, [output], checked, new_job)
        self._has_filters = checked["filters"] is not None
        if validate and self._pattern.is_known:
            find(self._pattern.get())

    def display_data(self) -> dict[str, object]:
        return {"input": str(self._pattern), **self._job.display_data()}

    def known_patterns(self) -> list[str]:
        return []  # What follows it gets the paths of its output, and no rows of its input.

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        pipeline = self.pipeline_of(begin)
        job = self._job.applied_to(pipeline)
        check_output(job)
        # Even shards are planned by the rows that pass the filter, which must be counted first.
        surveys = self._has_filters and job.job.needs_exact_rows
        paths = pipeline | Convert(self._open_inputs, self._pattern, job, surveys)
        return with_workarounds(self, paths)


class ParquetToTFRecord(TableToTFRecord):
    """Converts Parquet files to TFRecord files of tf.Examples, and returns their paths.

    Example:
      ```python
      paths = pipeline | ParquetToTFRecord(
          "rides/", "out/rides.tfrecord.gz", splits={"train": 4, "eval": 1}, shuffle=True
      )
      ```

    Args:
      pattern: A file, glob or folder, or a list of them.
      output: `o/x.tfrecord.gz` gives `o/x.tfrecord-00000-of-0000N.gz`, in shards of a few
        hundred MB before compression. `o/x.tfrecord@8.gz` gives eight even ones.
      validate: Whether to check that files match while the pipeline is built.
      **options: What to keep, how to encode, split and shuffle it, and how to write it.
    """

    @lists_options(_DEFAULTS, takes_mapping=True)
    def __init__(
        self,
        pattern: PathOrProvider | Sequence[PathOrProvider],
        output: PathOrProvider,
        *,
        validate: bool = True,
        **options: Unpack[ConversionOptions],
    ) -> None:
        checked = with_defaults(ConversionOptions, options)
        super().__init__(pattern, output, validate=validate, format="parquet", **checked)


def _open(table: TableInput, find: TableFinder, pattern: Deferred[Patterns]) -> list[Input]:
    return [table.open(find(pattern.get()), pattern.get())]
