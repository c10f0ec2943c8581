"""`convert`: finds out what an input is, and joins its reader to the writer, without Beam."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa
from typing_extensions import Unpack

from beam_tfrecord._codecs.choice import HEAD_BYTES, codec_for_path, codec_of_bytes
from beam_tfrecord._counting import Count, count_nothing
from beam_tfrecord._errors import DataError, FileError, OptionError
from beam_tfrecord._example.described import Encoding, schema_of_records
from beam_tfrecord._example.mapping import MappingOptions
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import values_of
from beam_tfrecord._files.matching import Match, Patterns, match_files
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._files.staging import check_replaceable
from beam_tfrecord._files.unfinished import UnfinishedSet
from beam_tfrecord._loading.describing import (
    Dataset,
    DescribedFile,
    listed_description,
    surveyed_description,
)
from beam_tfrecord._options import (
    defaults_of,
    lists_options,
    name_list,
    part_of,
    refuse_idle,
    with_defaults,
)
from beam_tfrecord._output.destination import data_set_names
from beam_tfrecord._sources.formats import PARQUET, TableFinder, table_format_of
from beam_tfrecord._sources.options import DamageOptions, FolderOptions, FormatOptions
from beam_tfrecord._sources.table_file import Table
from beam_tfrecord._sources.tfrecord import TFRecordSource, damage_reader
from beam_tfrecord._tfrecord.reader import Reader

from .inputs import Input, TableInput
from .job import Job, new_job
from .options import ConvertOptions, JobOptions, TableOptions
from .parquet_routes import ParquetRoute, ParquetRoutes, WrongGuess
from .planning import checked_inputs
from .receipts import Published
from .routes import RecordRoute, Splits
from .running import launched, run_job

_DEFAULTS = {"if_exists": "error"}


@lists_options(
    defaults_of(JobOptions)
    | defaults_of(FolderOptions)
    | defaults_of(FormatOptions)
    | defaults_of(DamageOptions)
    | _DEFAULTS,
    takes_mapping=True,
)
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
      pattern: A file, glob, folder, comma list or `name@N.ext`, or a list of them.
      output: As for `TableToTFRecord`. A name that ends in `.parquet` turns TFRecord into Parquet.
      **options: Those of `TableToTFRecord`, and those for damage. `if_exists` is "error" here.

    Returns:
      A `Dataset` of the files that this run wrote or, for Parquet, their paths.
    """
    conversion = Conversion.of(pattern, output, options, describes=True)
    files, summary = conversion.run()
    if conversion.is_to_parquet:
        return [file.path for file in files]
    described = []
    for path, shard in files:
        folders = shard.key.split("/")
        split = folders.pop(0) if options.get("splits") else None
        described.append(DescribedFile(path, shard.records, shard.size, split, values_of(folders)))
    return Dataset(None if summary.description is None else summary.schema, described)


@dataclass(frozen=True)
class Conversion:
    """A job, and the input that it converts. Making it checks the options, and reads nothing."""

    patterns: list[str]
    options: ConvertOptions
    job: Job
    is_to_parquet: bool
    describes: bool  # whether the records' schema is wanted even without a manifest

    @classmethod
    def of(
        cls,
        pattern: Patterns,
        output: str | os.PathLike[str],
        given: ConvertOptions,
        describes: bool = False,
    ) -> "Conversion":
        options = with_defaults(ConvertOptions, {**_DEFAULTS, **given})
        path = storage.as_path(output)
        if is_to_parquet := path.lower().endswith(PARQUET.suffixes):
            job = _parquet_job(path, options)
        else:
            is_folder = os.path.isdir(path)
            job = new_job(data_set_names(os.path.join(path, "") if is_folder else path), options)
        patterns = list(map(storage.as_path, name_list(pattern)))
        return cls(patterns, options, job, is_to_parquet, describes)

    def run(self, on_count: Count = count_nothing) -> Published:
        """Runs the job on this machine's threads."""
        if self.is_to_parquet:
            return self._to_parquet(on_count)
        return _run(checked_inputs(self.open_inputs, self.job), self.job, on_count)

    def open_inputs(self) -> list[Input]:
        """Matches the files, and opens them as a table or as records."""
        options, found = self.options, self._matched()
        if isinstance(found, Table):
            refuse_idle(DamageOptions, options, f"{found.format_name} input")
            return [TableInput(options, describes=self.describes).open(found, self.patterns)]
        case = "TFRecord input, whose bytes stay as they are"
        for declaration in (MappingOptions, FormatOptions, FolderOptions):
            refuse_idle(declaration, options, case)
        only_for_rows = ("sequence_columns", "partition_by", "filters")
        refuse_idle(JobOptions, {name: options.get(name) for name in only_for_rows}, case)
        splits = Splits.of(options)
        if splits.conditions:
            raise OptionError(f"A split by condition (--split-where) has no effect on {case}.")
        source, route = TFRecordSource.open(found, self._reader), RecordRoute(splits.splitter)
        return [Input(source, route, self._description(found), self.patterns)]

    @property
    def _reader(self) -> Reader:
        return damage_reader(self.options)

    def _matched(self) -> Table | list[Match]:
        """Returns the table that the patterns stand for, or else their TFRecord files."""
        finder = TableFinder(part_of(FormatOptions, self.options))
        if table := finder.logged_table(self.patterns):
            return table
        files = match_files(self.patterns, on_unfinished=_refuse_unfinished)
        is_table = _is_table(files[0].path) or self.options["format"]
        return finder.table_of(files) if is_table else files

    def _description(self, files: Sequence[Match]) -> pa.Schema | None:
        """Returns the schema of records that are copied, if it is needed or costs no reading."""
        found = None
        if self.options["manifest"]:
            found = listed_description(files, self.patterns)
            found = found or surveyed_description(files, self._reader)
        elif self.describes:
            with suppress(DataError):  # The records can be copied whatever their manifest says.
                found = self._listed(files)
        if found is None:
            return None
        encoding = replace(Encoding.of(found.schema), folder_columns=())
        return encoding.attached_to(schema_of_records(found.schema))

    def _listed(self, files: Sequence[Match]) -> Dataset | None:
        # With damage skipped, a manifest is bound to be stale, or may be the damage.
        return None if self.options["skip_damaged"] else listed_description(files, self.patterns)

    def _to_parquet(self, on_count: Count) -> Published:
        files = self._matched()
        if isinstance(files, Table):
            raise OptionError(
                f"{self.job.destination.names.unsharded}: the input is {files.format_name}, and "
                "only TFRecord is converted to Parquet. Name a TFRecord output, such as "
                "x.tfrecord.gz."
            )
        records = Input(
            TFRecordSource.open(files, self._reader), RecordRoute(), None, self.patterns
        )
        checked_inputs(lambda: [records], self.job)

        def run(route: ParquetRoute) -> Published:
            destination = replace(self.job.destination, parquet_schema=route.schema)
            job = replace(self.job, destination=destination)
            return _run([replace(records, route=route)], job, on_count)

        columns = self.options["columns"]
        wanted = None if columns is None else list(name_list(columns))
        routes = ParquetRoutes(files, self._reader, wanted, self.options["partitions"])
        if described := self._listed(files):
            return run(routes.described(described.schema))
        if guess := routes.guessed():
            with suppress(WrongGuess):
                return run(guess)
        return run(routes.surveyed())


def _run(inputs: Sequence[Input], job: Job, on_count: Count) -> Published:
    with launched(job, inputs, on_count) as (supervised, launcher):
        return run_job(inputs, supervised, launcher)


def _parquet_job(path: str, options: ConvertOptions) -> Job:
    """Returns a job that writes one Parquet file or, for `x@4.parquet`, so many even ones."""
    used = ("columns", "partitions", "if_exists")
    idle = {name: value for name, value in options.items() if name not in used}
    refuse_idle(TableOptions, idle, "Parquet output")
    check_replaceable(path)
    whole = os.path.realpath(path) if os.path.islink(path) else path  # It is written through.
    names = ShardNames.from_spec(path) or ShardNames(whole, template="")
    job = new_job(names, {**part_of(JobOptions, options), "compression_type": "none"})
    # Each file gets a task of its own, because one thread writes it.
    return replace(job, sizes=replace(job.sizes, shard=1))


def _refuse_unfinished(shards: UnfinishedSet) -> None:
    """Other readers only warn. A conversion would make a copy that passes for whole."""
    raise FileError(f"{shards}\nTo convert the shards as they are, delete {shards.marker}.")


def _is_table(path: str) -> bool:
    """Returns whether the input is a table or else TFRecord, going by its first file.

    A file of no known format goes to the reader whose error will explain it best.
    """
    if not storage.is_remote(path) and not os.path.isfile(path) and os.path.exists(path):
        raise FileError(
            f"{path}: convert reads its input twice, so it cannot take a pipe. Save it first."
        )
    head, name = storage.read_start(path, HEAD_BYTES), storage.split(path)[1].lower()
    named_as_records = "tfrecord" in name or codec_for_path(path) != "none"
    is_records = not head or codec_of_bytes(head) or named_as_records
    return table_format_of(path, head) is not None or not is_records
