"""`Dataset`: some TFRecord files, with their splits, their partitions and what they hold."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress

import pyarrow as pa

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.records import Records
from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._errors import DataError
from beam_tfrecord._example.class_names import with_features_in_schema
from beam_tfrecord._example.field_metadata import Encoding, schema_of_records
from beam_tfrecord._example.inferred_schema import Description, inferred
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._files import storage
from beam_tfrecord._files.flaws import Incomplete, refuse_flaws
from beam_tfrecord._files.folder_columns import folder_values
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._files.splits import ALL, FileSet
from beam_tfrecord._read_ahead import map_ahead
from beam_tfrecord._sources.filters.row_filter import Filters, RowFilter, as_filter
from beam_tfrecord._sources.schemas import check_whole_columns
from beam_tfrecord._sources.shares import Share, shared_out
from beam_tfrecord._sources.table_file import Table
from beam_tfrecord._sources.table_reader import TableReader
from beam_tfrecord._sources.table_source import TableSource
from beam_tfrecord._sources.tfrecord import tfrecord_table
from beam_tfrecord._tfrecord.reader import Reader

from .evidence import Evidence
from .partitions import FolderChoice, with_possible_partitions
from .surveys import (
    Surveyed,
    counted_files,
    first_batch,
    first_features,
    guessed_description,
    survey_files,
    surveyed_description,
)

DESCRIBING_READER = Reader(widens_batches=True)
SPLIT_COLUMN = "split"


@dataclass(frozen=True)
class DescribedFile:
    """One file of a `Dataset`. It can be passed wherever a path is taken.

    Attributes:
      path: The file's path.
      records: The number of its records.
      size: Its size in bytes, as stored.
      split: The name of its split, if it has one.
      partition: The keys and values of its `key=value` folders, as text.
    """

    path: str
    records: int
    size: int
    split: str | None = None
    partition: dict[str, str | None] = field(default_factory=dict, hash=False)

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        place = "".join(f", {key}={text}" for key, text in self.partition.items())
        split = f", split {self.split}" if self.split else ""
        return f"<{self.path}: {self.records:,} records, {self.size:,} bytes{split}{place}>"


class Dataset:
    """Some TFRecord files and what they hold, as `describe` and `convert` return them.

    Every reader takes one in place of a pattern. DuckDB, Polars and pandas read it as a table.

    Example:
      ```python
      rides = describe("out/rides")
      duckdb.sql("select payment, avg(tip) from rides group by payment")
      loader = ExampleLoader(rides.splits["train"], 1024)
      ```
    """

    def __init__(
        self,
        file_set: FileSet,
        evidence: Evidence | None = None,
        reader: Reader = DESCRIBING_READER,
        allow_incomplete: bool = False,
        folders: FolderChoice | None = None,
        counts: Mapping[str, int] | None = None,
    ) -> None:
        self.file_set, self.evidence, self._reader = file_set, evidence or Evidence(), reader
        self._allow_incomplete = allow_incomplete
        self._before_selection = file_set.files
        # Each file's number of records, as stated or as read since. Selections share this dict.
        self._counts = {**self.evidence.counts(file_set.files), **(counts or {})}
        self._known: Description | None = None  # the description of all columns, once it is known
        # The feature names that workers have surveyed, and what they found.
        self._surveyed: tuple[list[str] | None, Sequence[Surveyed]] = None, ()
        self._folders = folders or FolderChoice()
        self._folder_fields: list[pa.Field] | None = None

    def __repr__(self) -> str:
        files, names = self.matches, self.file_set.split_names
        size = f"{len(files):,} file{'s' * (len(files) != 1)}, {sum(f.size for f in files):,} bytes"
        is_counted = all(file.path in self._counts for file in files)
        parts = [f"{self.num_records:,} records in {size}" if is_counted else size]
        parts += [f"splits: {', '.join(names)}"[:200]] * bool(names)
        if (known := self._known.schema if self._known else self.evidence.written) is not None:
            parts.append(f"columns: {', '.join(known.names)}"[:300])
        return f"<Dataset: {'; '.join(parts)}>"

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the rows, with the partitions' columns.

        Each field carries the options that it was encoded with, so whatever takes a schema needs
        none beside it. If `convert` only copied records that had no manifest, getting the schema
        reads them.
        """
        description = self.description()
        description.refuse_mixed(description.mixed)
        return with_features_in_schema(description.schema)

    @property
    def num_records(self) -> int:
        """The number of records in all the files."""
        return sum(self.counts())

    @property
    def files(self) -> list[DescribedFile]:
        """The files, in the order in which they are read."""
        split_of = self.file_set.split_of.get
        return [
            DescribedFile(file.path, records, file.size, split_of(file.path), folder_values(file))
            for file, records in zip(self.matches, self.counts(), strict=True)
        ]

    @property
    def splits(self) -> dict[str, "Dataset"]:
        """Each split's name, and its `Dataset`. It is empty if there are no splits."""
        return {name: self.select(name) for name in self.file_set.split_names}

    def to_batches(
        self,
        columns: Sequence[str] | None = None,
        filters: Filters = None,
        split: str | None = None,
    ) -> Iterator[pa.RecordBatch]:
        """Returns an iterator of the rows in order, as batches of bounded size and of one schema.

        Args:
          columns: The columns to decode. By default all are.
          filters: Which rows to keep, as for `ReadTableBatches`. A partition that it rules out is
            not opened.
          split: The split to read. By default all are read.
        """
        return _batches(self._source(columns, filters, split))

    def to_table(
        self,
        columns: Sequence[str] | None = None,
        filters: Filters = None,
        split: str | None = None,
    ) -> pa.Table:
        """Returns all that `to_batches` gives, as one table. It reads files side by side.

        Args:
          columns: As for `to_batches`.
          filters: As for `to_batches`.
          split: As for `to_batches`.
        """
        source = self._source(columns, filters, split)
        files = (source.with_sections([section]) for section in source.sections)
        read = map_ahead(lambda file: list(_batches(file)), files, usable_cores())
        return pa.Table.from_batches(
            [rows for batches in read for rows in batches], _schema_of(source)
        )

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Gives the batches of `to_batches` by Arrow's PyCapsule interface, anew for each call."""
        if not compat.HAS_CAPSULES:
            raise DataError(
                f"pyarrow {pa.__version__} cannot stream to another library.\n"
                "Pass to_table(), or install pyarrow 14 or later."
            )
        source = self._source(None, None, None)
        reader = pa.RecordBatchReader.from_batches(_schema_of(source), _batches(source))
        return reader.__arrow_c_stream__(requested_schema)

    def _source(
        self, columns: Sequence[str] | None, filters: Filters, split: str | None
    ) -> TableSource:
        mapping = ColumnMapping.of({"columns": columns})
        rows = TableReader(mapping.columns, as_filter(filters))
        data = self.select(ALL if split is None else split, rows.condition)
        table = data.table(data.description(rows.named_columns))
        return rows.open(table, partial(check_whole_columns, mapping=mapping))

    # The rest is for the library's own readers.

    @property
    def matches(self) -> Sequence[Match]:
        return self.file_set.files

    def counts(self) -> list[int]:
        """Returns each file's number of records. It reads the files whose count is not stated."""
        unknown = [file for file in self.matches if file.path not in self._counts]
        for file, facts in zip(unknown, counted_files(unknown, self._reader), strict=True):
            self._counts[file.path] = facts.records
        return [self._counts[file.path] for file in self.matches]

    def reopened(self, reader: Reader, folders: FolderChoice | None = None) -> "Dataset":
        """Returns the data set with another reader, unless a file is gone or has changed size."""
        sizes = {
            file.path: file.size
            for folder in {storage.split(file.path)[0] for file in self.matches}
            for file in storage.list_files(folder, recursive=False)
        }
        for file in self.matches:
            if file.size and sizes.get(file.path) != file.size:
                raise Incomplete(
                    f"{file.path} has {'changed' if file.path in sizes else 'gone'} since this "
                    "Dataset was made.\nCall describe again."
                )
        data = copy.copy(self)
        data._reader = reader
        if folders is not None and folders != self._folders:
            data._folders, data._folder_fields, data._known = folders, None, None
        return data

    def select(
        self, split: str | None, row_filter: RowFilter | None = None, option: str = "split"
    ) -> "Dataset":
        """Returns a split or `ALL`, without the partitions that a filter rules out."""
        data = copy.copy(self)
        data.file_set = self.file_set.chosen(split, option)
        if row_filter is None or not data.folder_fields():
            return data
        pruned, folders = copy.copy(data), pa.schema(data.folder_fields())
        pruned.file_set = with_possible_partitions(data.file_set, row_filter, folders, folders)
        try:
            known = pruned._known_description()
        except DataError:  # A flaw would explain the error better, and flaws are checked next.
            return pruned
        if known is None:
            is_same = pruned.file_set == data.file_set
            return data if is_same or pruned.has_any_feature(folders.names) else pruned
        # An expression can be tested only once the types of all its columns are known.
        columns = pa.schema(map(known.schema.field, Encoding.of(known.schema).folder_columns))
        files = pruned.file_set if set(columns.names) == set(folders.names) else data.file_set
        pruned.file_set = with_possible_partitions(files, row_filter, columns, known.schema)
        return pruned

    def keeping(self, is_kept: Iterable[bool]) -> "Dataset":
        """Returns the data set with only the files for which `is_kept` is true."""
        data = copy.copy(self)
        data.file_set = replace(self.file_set, files=list(compress(self.matches, is_kept)))
        return data

    def whole(self) -> "Dataset":
        """Returns the data set. Raises an error for any flaw that the user has not accepted."""
        refuse_flaws(self.file_set.flaws, self._allow_incomplete, self._reader.skip_damaged)
        return self

    def folder_fields(self) -> list[pa.Field]:
        """Returns the columns that `key=value` folders give. A feature of the same name wins."""
        if self._folder_fields is None:
            self._folder_fields = self._folders.fields(self._before_selection, self.evidence)
        return self._folder_fields

    def description(
        self, names: Collection[str] | None = None, guesses: bool = False
    ) -> Description:
        """Returns the columns that the files hold. If nothing states them, it reads every record.

        When it must read, it may describe only the columns in `names`. With `guesses`, it may go by
        the first records alone.
        """
        if unsurveyed := self._without_survey(names):
            return unsurveyed
        files, reader, folders = self._sample_files, self._reader, self.folder_fields()
        wanted = self._names_to_survey(names)
        found = guessed_description(files, reader, folders, wanted) if guesses else None
        if found is None:
            surveyed_for, shares = self._surveyed
            if not shares or surveyed_for != wanted:
                shares = [survey_files(files, reader, [item.name for item in folders], wanted)]
            found, counts = surveyed_description(shares, folders, wanted)
            self._counts.update(counts)
        known = set(found.schema.names)
        known.update(
            [name.replace(".", "/") for name in known] + [name.replace("/", ".") for name in known]
        )
        if not known.issuperset(names or ()):
            return self.description()  # So that the error can suggest any column.
        if wanted is None and found.guess is None:
            self._known = found
        return found

    def _without_survey(self, names: Collection[str] | None) -> Description | None:
        """Returns a description of these columns if that needs no survey, and otherwise None."""
        if names is not None and not names:
            return self.folders_alone()
        if stated := self._known_description():
            return stated
        is_of_folders = names is not None and {*names} <= {
            item.name for item in self.folder_fields()
        }
        return (
            self.folders_alone()
            if is_of_folders and not self.has_any_feature(names or ())
            else None
        )

    def _names_to_survey(self, names: Collection[str] | None) -> list[str] | None:
        """Returns the feature names to survey for these columns. None stands for all."""
        if names is None:
            return None
        # A filter's condition cannot tell `a/b` from `a.b`.
        dotted = (name.replace("/", ".") for name in names)
        return list(dict.fromkeys([*names, *dotted, *(item.name for item in self.folder_fields())]))

    def survey_shares(self, names: Collection[str] | None) -> Iterator[Share]:
        """Divides the reading that `description` would do for these names into workers' shares."""
        if self._without_survey(names):
            return
        files, keys = self._sample_files, [item.name for item in self.folder_fields()]
        for part, size in shared_out(files, reads_footers=False):
            yield Share(
                partial(
                    survey_files, files[part], self._reader, keys, self._names_to_survey(names)
                ),
                size,
            )

    def with_surveys(
        self, names: Collection[str] | None, shares: Sequence[Surveyed] | None
    ) -> "Dataset":
        """Returns the data set with what its `survey_shares` have found."""
        data = copy.copy(self)
        data._surveyed = self._names_to_survey(names), shares or ()
        return data

    def folders_alone(self) -> Description:
        """Returns a description of only the folder columns, which fits records of any kind."""
        return inferred({}, 0, self.folder_fields())

    @property
    def is_described(self) -> bool:
        """Whether `description` would read nothing."""
        return self._known_description() is not None

    def _known_description(self) -> Description | None:
        """Returns the description of all columns if it is known without reading, or else None."""
        if self._known is None:
            is_lenient = self._allow_incomplete or self._reader.skip_damaged
            if (schema := self.evidence.schema(self.matches, is_lenient)) is not None:
                self._known = Description(self._folders.applied_to(schema, self.folder_fields()))
        return self._known

    @property
    def _sample_files(self) -> Sequence[Match]:
        """The files to survey. If a filter has left none, an unselected file shows the columns."""
        return self.matches or self._before_selection[:1]

    def first_records(self) -> Records:
        """Returns the first batch of records, which is empty if the files are."""
        return first_batch(self.matches, self._reader)[1]

    def has_any_feature(self, names: Iterable[str]) -> bool:
        """Returns whether the records have a feature of any of these names.

        It goes by the description or, if there is none yet, by the first records.
        """
        if known := self._known_description():
            return not set(schema_of_records(known.schema).names).isdisjoint(names)
        files = [*self.matches, *self._before_selection]
        return bool(first_features(files, self._reader, list(names)).features)

    def table(
        self,
        description: Description,
        casts: Mapping[str, str] | None = None,
        with_records: bool = False,
        with_split: bool = False,
    ) -> Table:
        """Returns the files as a table. A record's bytes and its split can be columns too."""
        texts = list(map(folder_values, self.matches))
        if with_split:
            column = Encoding(folder_columns=[SPLIT_COLUMN]).attached_to(
                pa.schema({SPLIT_COLUMN: pa.string()})
            )
            description = replace(description, schema=description.schema.append(column.field(0)))
            for file, values in zip(self.matches, texts, strict=True):
                values[SPLIT_COLUMN] = self.file_set.split_of.get(file.path)
        return tfrecord_table(
            self.matches, self._counts, texts, description, casts or {}, self._reader, with_records
        )


def _batches(source: TableSource) -> Iterator[pa.RecordBatch]:
    return (batch.data for batch in source.read())


def _schema_of(source: TableSource) -> pa.Schema:
    return with_features_in_schema(source.batch_schema)
