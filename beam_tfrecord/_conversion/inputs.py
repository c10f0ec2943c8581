"""An input of a job is a source, and the route that its batches take to the shards."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import numbers
from beam_tfrecord._arrow.nested import flat_parts
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._errors import DataError, OptionError
from beam_tfrecord._example.descriptions import described_schema, merged_description
from beam_tfrecord._example.encode import checked_leaves
from beam_tfrecord._example.field_metadata import check_carried_agree, with_carried
from beam_tfrecord._example.leaves import Leaf, column_paths, leaves_of
from beam_tfrecord._example.mapping import ColumnMapping, MappingOptions
from beam_tfrecord._example.notices import idle_options, warn_once
from beam_tfrecord._options import part_of, suggest
from beam_tfrecord._output.destination import partition_columns
from beam_tfrecord._sources.filters.conditions import Condition
from beam_tfrecord._sources.filters.row_filter import as_filter, filtered_columns, passing_rows
from beam_tfrecord._sources.filters.sample import Sample
from beam_tfrecord._sources.schemas import FileSchemas, check_encodable
from beam_tfrecord._sources.shares import Unopened
from beam_tfrecord._sources.source import Source
from beam_tfrecord._sources.table_file import Table
from beam_tfrecord._sources.table_reader import TableReader, given_types

from .options import ConversionOptions
from .partition_keys import check_partition_type
from .routes import Route, Routing, Splits, TableRoute, owned_partitions
from .summary import Summary

_REMEMBERED_SCHEMAS = 8
_SAMPLED_FLOATS = 4096  # A sample is enough, as it only decides what an error suggests.


@dataclass(frozen=True)
class Input:
    """A source and its route.

    A job may have several inputs, as long as no two of them write to the same split.
    """

    source: Source
    route: Route
    description: pa.Schema | None = None  # of its records, with their `Encoding`
    patterns: Sequence[str] = ()  # what a rerun of the job would match its files by
    # Whether every row goes to a partition of the same name as the one that it came from.
    keeps_partitions: bool = False

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(section.path for section in self.source.sections))


OpenInputs: TypeAlias = Callable[[], Sequence[Input]]
# Matches a job's files. Each match opens as an input, or as one for each of its splits.
FindInputs: TypeAlias = Callable[[], Sequence[Unopened[list[Input]]]]


def summary_of(inputs: Sequence[Input]) -> Summary:
    """Returns what is known of the inputs' records before any is read."""
    descriptions = [item.description for item in inputs if item.description is not None]
    try:
        return Summary(
            description=reduce(merged_description, descriptions) if descriptions else None
        )
    except DataError as error:
        raise DataError(
            f"The input splits differ in their features: {error}.\n"
            "Give them one type (cast or, for text, schema)."
        ) from None


def columns_tested_by(conditions: Iterable[Condition]) -> list[str]:
    """Returns the names of the columns that the conditions may test.

    A condition cannot tell the field `b` of a struct `a` from a column named `a.b`, so both
    spellings are returned.
    """
    names = [name for condition in conditions for name in condition.names]
    return [*names, *(name.replace("/", ".") for name in names)]


class TableInput:
    """Checks the options for a table now, and makes its route once its schema is known.

    With `describes`, or for a manifest, it also works out the schema of the records.
    """

    def __init__(
        self, options: ConversionOptions, splits: Splits | None = None, describes: bool = False
    ) -> None:
        mapping = ColumnMapping.of(part_of(MappingOptions, options), options["sequence_columns"])
        splits, partition_by = splits or Splits.of(options), partition_columns(options)
        describes = bool(describes or options["manifest"] or partition_by)
        self.route = TableRoute(mapping, splits, partition_by, describes, owned_partitions(options))
        key = splits.splitter.key if splits.splitter else ()
        self.reader = TableReader(
            mapping.columns,
            as_filter(options["filters"]),
            options["partitions"],
            given_types(options),
            mapping.exclude,
            [*partition_by, *key, *columns_tested_by(splits.conditions.values())],
            Sample.of(options["sample"], options["seed"]),
            mapping.cast,
            encodes=True,
        )

    def open(self, table: Table, patterns: Sequence[str] = ()) -> Input:
        """Opens the table, checks that its columns can be encoded, and makes its route."""
        leaves: list[Leaf] = []

        def check(stored: FileSchemas) -> None:
            schemas = {path: self.as_encoded(schema) for path, schema in stored.items()}
            mapping = self.mapping_for(*schemas.values())
            check_carried_agree(schemas, replace(self.route.mapping, exclude=mapping.exclude))
            leaves.extend(check_encodable(schemas, mapping))
            for condition in self.route.conditions:
                condition.check_one_zone(schemas)

        source = self.reader.open(table, check)
        route, description = self.route_for(self.as_encoded(source.schema), leaves, source.selected)
        for message in idle_options(route.mapping, leaves, ()) if route.unread else ():
            # No batch will have the unread columns, so the encoder cannot warn of their options.
            warn_once(message, route.mapping.warning_scope)
        return Input(source, route, description, () if table.has_log else patterns)

    @property
    def reading(self) -> ColumnMapping:
        """The mapping, but selecting also the columns that only decide where a row goes."""
        mapping, reader = self.route.mapping, self.reader
        needed = [*reader.needed]
        if isinstance(reader.condition, Condition):
            needed += [name.split(mark)[0] for name in reader.condition.names for mark in "./"]
        elif reader.condition is not None:  # An expression does not say which columns it uses.
            return replace(mapping, columns=None, exclude=())
        return replace(
            mapping,
            columns=mapping.columns and (*mapping.columns, *needed),
            exclude=tuple(name for name in mapping.exclude if name not in needed),
        )

    def mapping_for(self, *schemas: pa.Schema) -> ColumnMapping:
        """Returns the mapping for rows of these schemas, which must have the partition columns."""
        mapping, partition_by = self.route.mapping, self.route.partition_by
        known = dict.fromkeys(name for schema in schemas for name in schema.names)
        for name in partition_by:
            if name not in known:
                raise OptionError(
                    f'partition_by names "{name}", which is not a column. {suggest(name, known)}'
                )
        mapping = replace(mapping, exclude=(*mapping.exclude, *partition_by))
        return with_carried(mapping, *schemas)

    def route_for(
        self, schema: pa.Schema, leaves: list[Leaf], selected: Sequence[str]
    ) -> tuple[TableRoute, pa.Schema | None]:
        """Returns the route for batches of the `selected` columns, and the records' schema."""
        route, mapping = self.route, self.mapping_for(schema)
        for name in route.partition_by:
            check_partition_type(schema.field(name))
        if mapping.exclude and not leaves:
            raise OptionError("No column is left for the records. Keep at least one.")
        for condition in route.conditions:
            filtered_columns(condition, schema)
        read = set(selected)
        unread = {name for _, name in mapping.named_columns()} - read
        owners = [column for column in schema if column.name not in read]
        paths = [
            path for path in column_paths(owners) if path in unread or path.split("/")[0] in unread
        ]
        route = replace(route, mapping=mapping, unread=tuple(paths))
        description = None
        if route.tracks_features:
            description = described_schema(schema, mapping, leaves, route.partition_by)
        return self.with_split_key(route, schema, leaves), description

    def as_encoded(self, schema: pa.Schema) -> pa.Schema:
        """Returns the schema as it is. A subclass changes it here as its route would."""
        return schema

    def with_split_key(
        self, route: TableRoute, schema: pa.Schema, leaves: list[Leaf]
    ) -> TableRoute:
        """Checks the split key, and returns a route that can hash it.

        The key names features, or columns that are not written. For such columns the route gets a
        `key_mapping`.
        """
        splitter = route.splits.splitter
        if splitter is None:
            return route
        written = {name: leaf.paths[-1] for leaf in leaves for name, _ in leaf.features}
        unwritten = set(splitter.key).difference(written, written.values())
        if unwritten and unwritten <= set(column_paths(schema)):
            names = {written.get(name, name): name for name in splitter.key}
            mapping = replace(route.mapping, columns=tuple(names), exclude=(), rename=names)
            route, leaves = replace(route, key_mapping=mapping), leaves_of(schema, mapping)
        splitter.check_key(leaves)
        return route


class SchemaRoute(NamedTuple):
    """What is worked out once for all the batches of one schema."""

    route: TableRoute
    description: pa.Schema | None
    untyped_lists: list[Leaf]  # lists of items without a type, which are written with no kind


class BatchRouter:
    """Sends each batch along the route that a conversion would make for a table of its schema."""

    def __init__(self, table: TableInput) -> None:
        self._table = table
        self._known: list[tuple[pa.Schema, tuple[str, ...], SchemaRoute]] = []

    def route_for(self, schema: pa.Schema, absent_columns: tuple[str, ...] = ()) -> SchemaRoute:
        """Returns the route and the records' description, after checking the options."""
        for known, known_absent, found in self._known:
            if schema.equals(known, check_metadata=True) and absent_columns == known_absent:
                return found
        table = self._table
        if table.reader.condition is not None:
            filtered_columns(table.reader.condition, schema)
        if self._known:
            schemas = {"one batch": self._known[0][0], "another": schema}
            for condition in (table.reader.condition, *table.route.conditions):
                if isinstance(condition, Condition):
                    condition.check_one_zone(schemas)
        leaves = checked_leaves(schema, table.mapping_for(schema), absent_columns)
        route, description = table.route_for(schema, leaves, schema.names)
        untyped = [
            leaf
            for leaf in leaves
            if leaf.depth
            and not leaf.kind
            and route.mapping.of_column(leaf.paths[0]).empty_lists != "null"
        ]
        found = SchemaRoute(route, description, untyped)
        self._known = [(schema, absent_columns, found), *self._known][:_REMEMBERED_SCHEMAS]
        return found

    def __call__(self, batch: Batch) -> Routing:
        with batch.locating_errors():
            route, description, untyped = self.route_for(batch.data.schema, batch.absent_columns)
        if (condition := self._table.reader.condition) is not None and len(batch):
            batch = batch.keeping(passing_rows(condition, batch.data))
        routing, rows = route(batch), batch.data
        kindless = frozenset(
            leaf.name for leaf in untyped if rows[leaf.route[0]].null_count < len(rows)
        )
        summary = replace(
            routing.summary,
            description=description,
            real_floats=_real_float_columns(rows),
            kindless=kindless,
        )
        return replace(routing, summary=summary)


def _real_float_columns(rows: pa.RecordBatch) -> frozenset[str]:
    """Returns the columns that hold real floats.

    pandas turns integers with nulls into floats, so whole numbers with nulls do not count.
    """

    def is_real(array: pa.Array) -> bool:
        if not pa.types.is_floating(array.type):
            return False
        if array.null_count == 0:
            return len(array) > 0
        values = numbers(array[:_SAMPLED_FLOATS].drop_null())
        return bool((np.floor(values) != values).any())

    return frozenset(
        field.name
        for number, field in enumerate(rows.schema)
        if (field.type.num_fields or pa.types.is_floating(field.type))
        and any(map(is_real, flat_parts(rows.column(number))))
    )
