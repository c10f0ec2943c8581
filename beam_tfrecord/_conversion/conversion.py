"""`convert`: finds out what an input is, and joins its reader to the writer, without Beam."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from typing_extensions import Unpack

from beam_tfrecord._counters import Count, count_nothing
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.evidence import Evidence
from beam_tfrecord._dataset.finder import FoundTable
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.field_metadata import schema_of_records
from beam_tfrecord._example.inferred_schema import WrongGuess
from beam_tfrecord._example.mapping import MappingOptions
from beam_tfrecord._files import storage
from beam_tfrecord._files.patterns import Match, Patterns, paths_of
from beam_tfrecord._files.splits import FileSet
from beam_tfrecord._options import defaults_of, lists_options, with_defaults
from beam_tfrecord._output.destination import data_set_names
from beam_tfrecord._sources.formats import PARQUET

from .file_input import FileInput, Structure, before_matching
from .inputs import FindInputs, Input
from .job import Job
from .local_jobs import launched, run_job
from .options import ConvertOptions
from .parquet_output import open_for_parquet, parquet_job
from .plans import checked_inputs
from .receipts import Published

_DEFAULTS = {"if_exists": "error"}


@lists_options(defaults_of(ConvertOptions, without=MappingOptions) | _DEFAULTS, takes_mapping=True)
def convert(
    pattern: Patterns, output: str | os.PathLike[str], **options: Unpack[ConvertOptions]
) -> Dataset | list[str]:
    """Converts a table or TFRecord files on this machine's cores, as the command `convert` does.

    It loads Beam only to reach a URL.

    Example:
      ```python
      data = convert("rides.parquet", "out/rides.tfrecord.gz", splits={"train": 4, "eval": 1})
      print(data.num_records)
      ```

    Args:
      pattern: A file, glob, folder, comma list or `name@N.ext`, a list of them, or a `Dataset`.
      output: As for `TableToTFRecord`. A name that ends in `.parquet` turns TFRecord into Parquet.
      **options: Those of `TableToTFRecord`. `if_exists` is "error" here.

    Returns:
      A `Dataset` of the files that this run wrote or, for Parquet, their paths.
    """
    conversion = Conversion.of(pattern, output, options, describes=True)
    files, summary = conversion.run()
    if conversion.is_to_parquet:
        return [file.path for file in files]
    destination = conversion.job.destination
    names = sorted(filter(None, destination.splits))
    file_set = FileSet(
        [Match(path, shard.size, destination.root) for path, shard in files],
        split_of={path: shard.key.split("/")[0] for path, shard in files if names},
        split_names=names,
    )
    counts = {path: shard.records for path, shard in files}
    has_columns = len(schema_of_records(summary.schema)) > 0
    return Dataset(
        file_set, Evidence(written=summary.schema if has_columns else None), counts=counts
    )


@dataclass(frozen=True)
class Conversion:
    """A job, and the files that it converts. Making it matches them, and reads no rows."""

    patterns: list[str] | Dataset
    files: FileInput
    found: FoundTable | Dataset
    structure: Structure
    job: Job
    is_to_parquet: bool

    @classmethod
    def of(
        cls,
        pattern: Patterns,
        output: str | os.PathLike[str],
        given: ConvertOptions,
        describes: bool = False,
    ) -> "Conversion":
        """Checks the options, matches the files, and puts the job together.

        With `describes`, the job works out the records' schema even if it writes no manifest.
        """
        options = with_defaults(ConvertOptions, {**_DEFAULTS, **given})
        path = storage.as_path(output)
        patterns = pattern if isinstance(pattern, Dataset) else paths_of(pattern)
        if is_to_parquet(path):
            job, files = parquet_job(path, options), FileInput(options)
            return cls(patterns, files, files.find(patterns), Structure(), job, True)
        names = data_set_names(os.path.join(path, "") if os.path.isdir(path) else path)
        # A throwaway job, so that a bad option fails before any file is listed.
        Structure().job(names, before_matching(options))
        files = FileInput(options, describes)
        found = files.find(patterns)
        structure = files.structure(found, names.prefix)
        return cls(patterns, files, found, structure, structure.job(names, options), False)

    def run(self, on_count: Count = count_nothing) -> Published:
        """Runs the job on this machine's threads.

        If nothing describes a TFRecord input, its schema is guessed from the first records, which
        is nearly always right. If the guess proves wrong, the job starts again, and this time reads
        all the records first to find the schema.
        """
        with suppress(WrongGuess):
            return self._run(on_count, guesses=True)
        return self._run(on_count, guesses=False)

    def open_inputs(self, guesses: bool = False) -> list[Input]:
        return self.files.open(self.found, self.structure, self.patterns, guesses)

    @property
    def find_anew(self) -> FindInputs:
        """A function that matches the patterns again. It holds no list of the present matches."""
        output = self.job.destination.root
        return partial(self.files.find_as_planned, self.patterns, self.structure, output)

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self.found.file_set.files]

    def _run(self, on_count: Count, guesses: bool) -> Published:
        job = self.job
        if not self.is_to_parquet:
            inputs = checked_inputs(lambda: self.open_inputs(guesses), job)
        elif isinstance(self.found, Dataset):
            rows, schema = open_for_parquet(self.files, self.found, guesses)
            job = replace(job, destination=replace(job.destination, parquet_schema=schema))
            inputs = checked_inputs(lambda: [replace(rows, patterns=paths_of(self.patterns))], job)
        else:
            raise OptionError(
                f"{job.destination.names.unsharded}: the input is {self.found.table.format_name}, "
                "and only TFRecord is converted to Parquet. Name a TFRecord output, such as "
                "x.tfrecord.gz."
            )
        with launched(job, self.paths, on_count) as (supervised, launcher):
            return run_job(inputs, supervised, launcher)


def is_to_parquet(output: str) -> bool:
    return output.lower().endswith(PARQUET.suffixes)
