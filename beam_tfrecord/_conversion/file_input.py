"""Joins files of any format to a job: keeps their splits and partitions, and copies what it can."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import pyarrow as pa

from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.finder import FoundTable, InputFinder, unopened
from beam_tfrecord._errors import DataError, OptionError, RowError
from beam_tfrecord._example.descriptions import described_leaves
from beam_tfrecord._example.field_metadata import Encoding, as_rows, schema_of_records
from beam_tfrecord._example.inferred_schema import Description, WrongGuess
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._example.splitter import check_split_names
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import folder_values, is_pair, values_of
from beam_tfrecord._files.patterns import Patterns, paths_of
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._files.splits import ALL, FileSet
from beam_tfrecord._options import part_of
from beam_tfrecord._sources.filters.row_filter import filtered_columns
from beam_tfrecord._sources.formats import PARQUET, TableFormat
from beam_tfrecord._sources.options import ReadOptions
from beam_tfrecord._sources.shares import Unopened
from beam_tfrecord._sources.table_reader import TableReader
from beam_tfrecord._sources.tfrecord import RECORD

from .inputs import Input, TableInput, columns_tested_by
from .job import Job, new_job
from .options import ConvertOptions, JobOptions
from .partition_keys import check_partition_type
from .routes import CopyRoute, Splits, TableRoute

_INPUT_SPLIT = "input_split (--input-split)"


@dataclass(frozen=True)
class Structure:
    """What an output takes over from its input. A job must know it before its first step."""

    splits: tuple[str, ...] = ()
    partition_by: tuple[str, ...] = ()
    in_output_path: tuple[str, ...] = ()  # the partition columns whose folder the output lies in
    knows_rows: bool = True  # whether even shards can be planned from it

    def job(self, names: ShardNames, options: JobOptions) -> Job:
        partitions: JobOptions = {"partition_by": self.partition_by} if self.partition_by else {}
        return new_job(
            names, {**options, **partitions}, folders=self.splits, knows_rows=self.knows_rows
        )

    def check_holds(self, found: "Structure") -> None:
        """Refuses an input that turns out otherwise when a pipeline runs than when it was built."""
        if not set(found.splits) <= set(self.splits) or (self.splits and not found.splits):
            raise OptionError(
                f"The input has the splits {list(found.splits)}, which were not known when the "
                f"pipeline was built.\nBuild it with validate=True, or pass {_INPUT_SPLIT}."
            )
        if self.knows_rows and not found.knows_rows:
            raise OptionError(
                "The input is a BigQuery table, which was not known when the pipeline was built.\n"
                "Give it as plain text, or use ReadBigQueryBatches and WriteDataset."
            )
        if found.partition_by != self.partition_by:
            raise OptionError(
                f"The input is partitioned by {list(found.partition_by)}, which was not known when "
                "the pipeline was built.\nPass those columns as partition_by or, for features, []."
            )


class FileInput:
    """Checks a conversion's options now, and finds and opens its files later.

    With `describes`, it also works out the records' schema where that costs no more reading.
    `splits` divide the rows in place of the options' own, and `parquet` is the variant of that
    format to read.
    """

    def __init__(
        self,
        options: ConvertOptions,
        describes: bool = False,
        splits: Splits | None = None,
        parquet: TableFormat = PARQUET,
    ) -> None:
        self._options, self._describes, self._splits = options, describes, splits
        self._makes_splits = splits is not None or options["splits"] is not None
        table_input = TableInput(before_matching(options))
        self.mapping, self.table_reader = table_input.route.mapping, table_input.reader
        self._find = InputFinder(
            part_of(ReadOptions, options),
            self.table_reader,
            options["input_split"],
            options["allow_incomplete"],
            _INPUT_SPLIT,
            parquet,
        )

    def find(self, patterns: Patterns) -> FoundTable | Dataset:
        """Matches the patterns, and returns the files that the options select."""
        # New splits would deal an input's own among each other, so the user must choose.
        return self._find(patterns, None if self._makes_splits else ALL)

    def must_count_rows(self, job: Job) -> bool:
        """Returns whether a survey must count the rows that are kept, to plan even shards."""
        return job.needs_exact_rows and (
            self.table_reader.condition is not None or bool(self.table_reader.sample)
        )

    def kept_splits(self, found: FileSet) -> tuple[str, ...]:
        """Returns the names of the input's splits that become splits of the output."""
        is_chosen = self._options["input_split"] is not None or self._makes_splits
        if is_chosen or not (found.has_several_splits or found.has_split_folders):
            return ()
        for file in found.in_no_split:
            raise OptionError(
                f"{file.path} is in no split, unlike the input's other files.\nNarrow the pattern, "
                f'or pass {_INPUT_SPLIT}: one of {", ".join(found.split_names)}, or "all".'
            )
        return tuple(found.split_names)

    def structure(self, found: FoundTable | Dataset, output: str) -> Structure:
        """Returns the splits and partitions that an output at this path takes over."""
        splits = self.kept_splits(found.file_set)
        if splits:
            check_split_names(dict.fromkeys(splits))
        if isinstance(found, FoundTable):
            return Structure(splits, knows_rows=found.table.knows_rows)
        keys = [item.name for item in found.folder_fields() if self.mapping.selects([item.name])]
        folders = storage.absolute(output).split("/")[:-1] if output else []
        around = values_of(takewhile(is_pair, reversed(folders)))
        in_path = [
            key
            for key in keys
            if key in around
            and all(folder_values(f).get(key) == around[key] for f in found.matches)
        ]
        is_given = self._options["partition_by"] is not None
        kept = () if is_given else tuple(key for key in keys if key not in in_path)
        return Structure(splits, kept, () if is_given else tuple(in_path))

    def open(
        self,
        found: FoundTable | Dataset,
        structure: Structure,
        patterns: Patterns,
        guesses: bool = False,
    ) -> list[Input]:
        """Returns an input for each split that is kept, or else one.

        With `guesses`, records that nothing describes are taken to be like the first, and any that
        is not raises WrongGuess.
        """
        table_input = self._table_input(found, structure)
        if isinstance(found, FoundTable):
            whole = table_input.open(found.table, paths_of(patterns))
        else:
            whole = self._open_records(found, table_input, structure, guesses)
            whole = replace(whole, patterns=paths_of(patterns))
        split_of, sections = found.file_set.split_of, whole.source.sections
        route = whole.route
        assert isinstance(route, TableRoute)
        return [
            replace(
                whole,
                source=whole.source.with_sections(
                    [p for p in sections if split_of.get(p.path) == name]
                ),
                route=replace(route, splits=Splits(only=name)),
            )
            for name in structure.splits
        ] or [whole]

    def new_table_input(self, found: FoundTable | Dataset, options: ConvertOptions) -> TableInput:
        """Returns what reads and encodes the rows. The ExampleGens have one of their own."""
        return TableInput(options, self._splits, self._describes)

    def _table_input(self, found: FoundTable | Dataset, structure: Structure) -> TableInput:
        options = self._options.copy()
        options["partition_by"] = structure.partition_by or options["partition_by"]
        in_path = [
            key
            for key in structure.in_output_path
            if isinstance(found, Dataset) and not found.has_any_feature([key])
        ]
        options["exclude"] = (*self.mapping.exclude, *in_path)
        table_input = self.new_table_input(found, options)
        # The first reader has drawn the sample's seed.
        table_input.reader = replace(table_input.reader, sample=self.table_reader.sample)
        if isinstance(found, Dataset):
            table_input.reader = for_records(table_input.reader)
        return table_input

    def find_as_planned(
        self, patterns: Patterns, planned: Structure, output: str
    ) -> list[Unopened[list[Input]]]:
        """Finds the files for a job that was put together earlier."""
        found = self.find(patterns)
        structure = self.structure(found, output)
        planned.check_holds(structure)
        return [self.unopened(found, structure, patterns)]

    def unopened(
        self, found: FoundTable | Dataset, structure: Structure, patterns: Patterns
    ) -> Unopened[list[Input]]:
        """Returns the input in a form that workers can open side by side."""
        table_input = self._table_input(found, structure)
        is_copied = isinstance(found, Dataset) and _can_copy(found, table_input.route)
        names = (
            () if is_copied else names_to_describe(table_input.reader, table_input.route.mapping)
        )
        opening = partial(self.open, structure=structure, patterns=paths_of(patterns))
        return unopened(found, table_input.reader, names).then(opening)

    def _open_records(
        self, data: Dataset, table_input: TableInput, structure: Structure, guesses: bool
    ) -> Input:
        if _can_copy(data, table_input.route):
            opened = self._open_for_copying(data, table_input, guesses)
        else:
            description = data.description(
                names_to_describe(table_input.reader, table_input.route.mapping), guesses
            )
            with blaming_guess(description):
                opened = table_input.open(data.table(description, table_input.route.mapping.cast))
        table_reader = table_input.reader
        is_changed = (
            table_reader.condition is not None
            or table_reader.sample
            or self._options["partition_types"]
        )
        is_kept = bool(structure.partition_by) and not (is_changed or self._options["splits"])
        return replace(opened, keeps_partitions=is_kept)

    def _open_for_copying(self, data: Dataset, table_input: TableInput, guesses: bool) -> Input:
        """Opens the records as they are, with only the columns that decide where each goes."""
        route = table_input.route
        has_manifest = bool(self._options["manifest"] or route.partition_by)
        tests = list(route.splits.conditions.values())
        tested = columns_tested_by(tests)
        table_reader = replace(table_input.reader, columns=(), excluded=(), needed=tested)
        whole = self._whole_description(data, has_manifest)
        description = whole or data.description(table_reader.named_columns, guesses)
        table_reader = replace(
            table_reader, columns=[RECORD], needed=[*route.partition_by, *tested]
        )
        with blaming_guess(description):
            for condition in (table_reader.condition, *route.conditions):
                if condition is not None:
                    filtered_columns(condition, as_rows(description.schema))
            source = table_reader.open(
                data.table(description, with_records=True), lambda schemas: None
            )
        for name in route.partition_by:
            check_partition_type(source.schema.field(name))
        schema = None
        if whole or has_manifest:
            schema = _as_copied((whole or data.folders_alone()).schema, route.partition_by)
        copying = CopyRoute(
            ColumnMapping.of({}),
            route.splits,
            route.partition_by,
            owned=route.owned,
            complete=Encoding.of(schema).complete_features,
        )
        return Input(source, copying, schema)

    def _whole_description(self, data: Dataset, has_manifest: bool) -> Description | None:
        """Describes records that are copied, if that costs no reading or the user has asked."""
        if self._options["manifest"]:
            with suppress(RowError):  # They are no Examples, and the manifest only lists them.
                description = data.description()
                description.refuse_mixed(description.mixed)
                return description
        elif has_manifest or self._describes:
            with suppress(DataError):  # Files that no one schema fits can be copied all the same.
                return data.description() if data.is_described else None
        return None


def before_matching(options: ConvertOptions) -> ConvertOptions:
    """Returns what can be checked without the input, whose partitions `replace_where` may name."""
    return options if options["partition_by"] else {**options, "replace_where": None}


def for_records(table_reader: TableReader) -> TableReader:
    """Returns the reader without its options for folders, which a `Dataset` has applied already."""
    return replace(table_reader, partitions=True, partition_types={})


def names_to_describe(table_reader: TableReader, mapping: ColumnMapping) -> list[str] | None:
    """Returns the columns that are read and those that options name, or None for all."""
    names = table_reader.named_columns
    return None if names is None else [*names, *(name for _, name in mapping.named_columns())]


@contextmanager
def blaming_guess(description: Description) -> Iterator[None]:
    """Turns an error in the block into WrongGuess, if the description is only a guess."""
    try:
        yield
    except (DataError, OptionError):
        if description.guess:
            raise WrongGuess from None
        raise


def _can_copy(data: Dataset, route: TableRoute) -> bool:
    """Returns whether the options leave every record's features as they are."""
    mapping, folders = route.mapping, {item.name for item in data.folder_fields()}
    if mapping.stated - {"exclude"} or mapping.sequence_columns:
        return False
    # Each folder's column must name a folder again or be left out, and so be no feature.
    if {*mapping.exclude, *route.partition_by} != folders:
        return False
    if mapping.exclude and data.has_any_feature(mapping.exclude):
        return False
    key = set(route.splits.splitter.key if route.splits.splitter else ())
    if key and data.is_described:
        return key <= {leaf.name for leaf in described_leaves(data.description().schema)}
    return key.isdisjoint(folders)


def _as_copied(described: pa.Schema, partition_by: Sequence[str]) -> pa.Schema:
    """Returns the schema of copied records, whose only folder columns are the output's."""
    held = {*schema_of_records(described).names, *partition_by}
    schema = pa.schema(item for item in described if item.name in held)
    return replace(Encoding.of(described), folder_columns=partition_by).attached_to(schema)
