"""Converts tables to TFRecord files in one transform."""

from collections.abc import Sequence
from functools import partial

import apache_beam as beam
from typing_extensions import Unpack

from beam_tfrecord._conversion.file_input import FileInput, Structure, before_matching
from beam_tfrecord._conversion.inputs import Input
from beam_tfrecord._conversion.options import ConversionOptions, ConvertOptions
from beam_tfrecord._example.mapping import MappingOptions
from beam_tfrecord._files.patterns import Patterns
from beam_tfrecord._options import defaults_of, lists_options, with_defaults
from beam_tfrecord._output.destination import data_set_names
from beam_tfrecord._sources.shares import Unopened

from ._beam.convert import Convert
from ._beam.deferred import Deferred, PathOrProvider
from ._beam.outputs import with_workarounds
from ._beam.readers import FileReader, check_output
from ._beam.rounds import GraphJob


class TableToTFRecord(FileReader):
    """Converts Parquet, TFRecord, Arrow, Avro, ORC, Delta or text, as `ParquetToTFRecord` does.

    Example:
      ```python
      paths = pipeline | TableToTFRecord("rides/*.csv.gz", "out/rides.tfrecord.gz", manifest=True)
      ```

    Args:
      pattern: A file, glob or folder, or a list of them; a Delta table's folder; or a `Dataset`.
      output: As for `ParquetToTFRecord`.
      validate: Whether to match the files while the pipeline is built. Only then can the output
        take over their splits and partitions.
      **options: Those of `ParquetToTFRecord`, and those that say how to read the format.
    """

    @lists_options(defaults_of(ConvertOptions, without=MappingOptions), takes_mapping=True)
    def __init__(
        self,
        pattern: PathOrProvider | Sequence[PathOrProvider],
        output: PathOrProvider,
        *,
        validate: bool = True,
        **options: Unpack[ConvertOptions],
    ) -> None:
        checked = with_defaults(ConvertOptions, options)
        files, structure, folder = FileInput(checked), Structure(), ""
        super().__init__(pattern, checked["format"])
        draft = GraphJob.of(data_set_names, [output], before_matching(checked), structure.job)
        if draft.late is None:
            folder = draft.job.destination.names.prefix
        if self.may_match_now(validate):
            self.remember_match(found := files.find(self._pattern.get()))
            structure = files.structure(found, folder)
        self._job = GraphJob.of(data_set_names, [output], checked, structure.job)
        self._find = partial(_find, files, structure, folder)
        self._files = files

    def display_data(self) -> dict[str, object]:
        return {"input": str(self._pattern), **self._job.display_data()}

    def known_patterns(self) -> list[str]:
        return []  # Later steps get only the paths of its output, and no rows of its input.

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        pipeline = self.pipeline_of(begin)
        job = self._job.applied_to(pipeline)
        check_output(job)
        surveys = self.may_be_tfrecord or self._files.must_count_rows(job.job)
        pattern = self.pattern_in(pipeline)
        find = partial(self._find, pattern)
        paths = pipeline | Convert(find, pattern, job, surveys, self.is_slow_to_open)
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
      validate: Whether to match the files while the pipeline is built. Only then can the output
        take over their splits and partitions.
      **options: What to keep, how to encode, split and shuffle it, and how to write it.
    """

    @lists_options(defaults_of(ConversionOptions, without=MappingOptions), takes_mapping=True)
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


def _find(
    files: FileInput, planned: Structure, output: str, pattern: Deferred[Patterns]
) -> list[Unopened[list[Input]]]:
    return files.find_as_planned(pattern.get(), planned, output)
