"""How every reader opens its input: match files, select some, and check that they are whole."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from beam_tfrecord._files.flaws import refuse_flaws
from beam_tfrecord._files.folder_columns import folder_types
from beam_tfrecord._files.patterns import Matched, Patterns, match, no_data_files
from beam_tfrecord._files.splits import ALL, FileSet
from beam_tfrecord._files.stores.downloads import asking_once
from beam_tfrecord._sources.filters.row_filter import RowFilter
from beam_tfrecord._sources.formats import PARQUET, TableFinder, TableFormat
from beam_tfrecord._sources.options import ReadOptions
from beam_tfrecord._sources.shares import Unopened
from beam_tfrecord._sources.table_file import Table
from beam_tfrecord._sources.table_reader import TableReader
from beam_tfrecord._sources.tfrecord import damage_reader
from beam_tfrecord._tfrecord.reader import Reader

from .dataset import DESCRIBING_READER, Dataset
from .evidence import Evidence
from .partitions import FolderChoice, with_possible_partitions


def describe(pattern: Patterns, *, allow_incomplete: bool = False) -> Dataset:
    """Opens TFRecord files of tf.Examples as a `Dataset`, and refuses a set that is not whole.

    With a manifest, or the metadata of TensorFlow Datasets, it reads no shard, and gives the types
    that the rows had. Without one it reads every record.

    Example:
      ```python
      data = describe("out/rides")
      table = data.to_table(["fare"], "fare > 0", split="train")
      ```

    Args:
      pattern: A file, glob, folder, comma list or `name@N.ext`, or a list of them. It may match a
        part of a data set, such as a split or some partitions.
      allow_incomplete: Whether to take what is there of a data set that is not whole.
    """
    data = open_dataset(pattern, split=ALL, allow_incomplete=allow_incomplete)
    data.description()
    return data


def open_dataset(
    patterns: Patterns,
    reader: Reader = DESCRIBING_READER,
    *,
    split: str | None,
    allow_incomplete: bool = False,
    row_filter: RowFilter | None = None,
) -> Dataset:
    """Opens one split, or `ALL`, as a `Dataset`, and refuses a set that is not whole.

    It usually reads no shard. With `split=None`, an input that has several splits is an error.
    """
    if isinstance(patterns, Dataset):
        return patterns.select(split, row_filter).reopened(reader)
    found = unchecked(match(patterns, allow_gaps=allow_incomplete), reader, allow_incomplete)
    return found.select(split, row_filter).whole()


def open_records(
    patterns: Patterns,
    reader: Reader = DESCRIBING_READER,
    *,
    split: str | None = ALL,
    allow_incomplete: bool = False,
    allow_none: bool = False,
) -> Dataset:
    """Opens files as `open_dataset` does, for a reader that does not decode the records.

    A single file that is named directly is not treated as part of a set. Callers may name thousands
    of files in turn, and would otherwise read the manifest for each.
    """
    if isinstance(patterns, Dataset):
        return patterns.select(split).reopened(reader)
    matched = match(patterns, allow_none=allow_none, allow_gaps=allow_incomplete)
    if matched.is_one_named_file and split in (ALL, None):
        refuse_flaws(matched.flaws, allow_incomplete=True)
        return Dataset(FileSet(matched.files), reader=reader)
    return unchecked(matched, reader, allow_incomplete).select(split).whole()


def unchecked(
    matched: Matched,
    reader: Reader,
    allow_incomplete: bool = False,
    folders: FolderChoice | None = None,
) -> Dataset:
    """Returns the matched files as a `Dataset`, without refusing their flaws."""
    evidence = Evidence.of(matched)
    return Dataset(evidence.file_set(matched), evidence, reader, allow_incomplete, folders)


@dataclass(frozen=True)
class FoundTable:
    """The files of a format other than TFRecord, and their splits."""

    table: Table
    file_set: FileSet


def is_slow_to_open(found: FoundTable | Dataset) -> bool:
    """Returns whether opening an input may read its rows."""
    if isinstance(found, Dataset):
        return not found.evidence.catalog.manifests
    return not found.table.has_footers


def unopened_table(table: Table, table_reader: TableReader) -> Unopened[Table]:
    """Returns a table as an `Unopened`, so that workers can share the work of opening it."""
    return Unopened(partial(_with_findings, table), partial(table_reader.shares, table))


def _with_findings(table: Table, findings: Sequence[object] | None) -> Table:
    return replace(table, findings=findings)


def unopened(
    found: FoundTable | Dataset, table_reader: TableReader, names: Collection[str] | None
) -> Unopened[FoundTable | Dataset]:
    """Returns an input as an `Unopened`, so that workers can share the work of opening it.

    For a table, they read what `table_reader` needs. For records, they survey the `names`.
    """
    if isinstance(found, Dataset):
        return Unopened(partial(found.with_surveys, names), partial(found.survey_shares, names))
    return unopened_table(found.table, table_reader).then(
        partial(FoundTable, file_set=found.file_set)
    )


class InputFinder:
    """Finds the files of an input of any format. It checks the options when it is made.

    `split_option` is how errors name the option that `split` came from.
    """

    def __init__(
        self,
        options: ReadOptions,
        table_reader: TableReader,
        split: str | None,
        allow_incomplete: bool,
        split_option: str = "split",
        parquet: TableFormat = PARQUET,
    ) -> None:
        self._tables = TableFinder(options, allow_incomplete, parquet)
        self._reader, self._table_reader = damage_reader(options), table_reader
        self._split, self._split_option = split, split_option
        self._allow_incomplete = allow_incomplete

    def skipping_bad_lines(self) -> "InputFinder":
        finder = copy.copy(self)
        finder._tables = self._tables.skipping_bad_lines()
        return finder

    @asking_once()
    def __call__(self, patterns: Patterns, split: str | None = None) -> FoundTable | Dataset:
        """Returns the files that the options select. `split` applies if the options name none."""
        split = split if self._split is None else self._split
        table_reader = self._table_reader
        folders = FolderChoice(table_reader.partitions, table_reader.partition_types)
        if isinstance(patterns, Dataset) and self._tables.is_tfrecord([]):
            data = patterns.reopened(self._reader, folders)
            return data.select(split, table_reader.condition, self._split_option)
        if table := self._tables.logged_table(patterns):
            FileSet(table.files).chosen(split, self._split_option)
            return FoundTable(table, FileSet(table.files))
        matched = match(patterns, allow_gaps=self._allow_incomplete)
        if self._tables.is_tfrecord(matched.files):
            data = unchecked(matched, self._reader, self._allow_incomplete, folders)
            return data.select(split, table_reader.condition, self._split_option).whole()
        if not matched.files:
            raise no_data_files(matched.patterns[0])
        found = FileSet.of(matched, matched.flaws, {}).chosen(split, self._split_option)
        flaws = found.flaws
        if flaws and table_reader.condition is not None and table_reader.partitions:
            keys = pa.schema(
                folder_types(matched.files, None, table_reader.partition_types).items()
            )
            flaws = with_possible_partitions(found, table_reader.condition, keys, keys).flaws
        refuse_flaws(flaws, self._allow_incomplete)
        table = self._tables.table_of(found.files)
        return FoundTable(table, replace(found, files=table.files))
