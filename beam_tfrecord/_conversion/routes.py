"""A route turns a batch into records, and says which split and partition each goes to."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import Indices
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import Records, partition
from beam_tfrecord._arrow.sizes import cluster_small_batches, joined
from beam_tfrecord._arrow.types import wrapped_type
from beam_tfrecord._counters import tallied
from beam_tfrecord._errors import DataError, OptionError
from beam_tfrecord._example.encode import encode, encode_batch
from beam_tfrecord._example.field_metadata import FeatureWatch, Lengths
from beam_tfrecord._example.leaves import leaves_of
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._example.rounding import Rounding
from beam_tfrecord._example.splitter import Splitter, check_split_names, key_bytes
from beam_tfrecord._example.vectors import within_bounds
from beam_tfrecord._files.folder_columns import folder_value
from beam_tfrecord._files.splits import ALL
from beam_tfrecord._output.destination import ONLY_OUTPUT, partition_columns
from beam_tfrecord._read_ahead import map_ahead
from beam_tfrecord._sources.filters.conditions import Condition
from beam_tfrecord._sources.filters.row_filter import passing_rows
from beam_tfrecord._sources.tfrecord import RECORD

from .options import JobOptions, SplitOptions
from .partition_keys import Keys, partition_keys
from .summary import Summary


@dataclass(frozen=True)
class Routing:
    """The records that a route has made of a batch, by key.

    Each of the batch's `rows` has one record, unless it met no split's condition.
    """

    by_key: Iterable[tuple[Keys, Records]]
    rows: int
    summary: Summary = field(default_factory=Summary)


class Route(Protocol):
    """Turns a batch into records, each with a key.

    A route must pickle. It must keep no state, because several threads may call it at once.
    """

    @property
    def mapping(self) -> ColumnMapping | None:
        """How it encodes rows, or None if it does not."""

    def __call__(self, batch: Batch) -> Routing: ...


@dataclass(frozen=True)
class Splits:
    """Divides rows by weight, by condition, or not at all."""

    splitter: Splitter | None = None
    conditions: Mapping[str, Condition] = field(default_factory=dict)
    only: str = ONLY_OUTPUT  # the key of every row, if rows are not divided

    @classmethod
    def of(cls, options: SplitOptions) -> "Splits":
        splits, key = options["splits"], options["split_key"]
        if splits is None:
            if key is not None:
                raise OptionError("split_key (--split-key) has no effect without splits (--split).")
            return cls()
        check_split_names(splits)
        weights = {name: rule for name, rule in splits.items() if not _is_condition(rule)}
        if len(weights) == len(splits):
            splitter = Splitter.of(weights, key)  # type: ignore[arg-type]
            return cls(replace(splitter, divides_a_split=divides_a_split(options)))
        if weights or key is not None:
            raise OptionError(
                "Splits by condition (--split-where) take no weights (--split) and no split_key. "
                'For all remaining rows, end with the condition "True".'
            )
        return cls(conditions={name: Condition(str(rule)) for name, rule in splits.items()})

    @property
    def names(self) -> tuple[str, ...]:
        return self.splitter.names if self.splitter else tuple(self.conditions) or (self.only,)


def divides_a_split(options: Mapping[str, object]) -> bool:
    """Returns whether a conversion reads only one split of its input."""
    return options.get("input_split") not in (None, ALL)


def _is_condition(rule: object) -> bool:
    return isinstance(rule, str) and not rule.strip().isdigit()


def _by_split(
    names: Sequence[str], records: Records, numbers: Indices
) -> list[tuple[Keys, Records]]:
    groups = [records] if len(names) == 1 else partition([records], numbers, len(names))
    return list(zip(names, groups, strict=True))


@dataclass(frozen=True)
class OwnedPartitions:
    """The partitions that `replace_where` names, which are those that the job may write."""

    condition: Condition
    columns: Sequence[str]

    def __call__(
        self, schema: pa.Schema, partitions: Sequence[Mapping[str, str | None]]
    ) -> list[bool]:
        """Returns whether each stored partition, given by its folders' values, is owned."""
        arrays = []
        for name in self.columns:
            data_type = wrapped_type(schema.field(name).type) or schema.field(name).type
            data_type = pa.string() if pa.types.is_null(data_type) else data_type
            values = (
                folder_value(name, stored[name], data_type, f"{name}={stored[name]}")
                for stored in partitions
            )
            arrays.append(pa.concat_arrays([pa.repeat(value, 1) for value in values]))
        folders = pa.RecordBatch.from_arrays(arrays, list(self.columns))
        return list(passing_rows(self.condition, folders))

    def refuse_others(self, rows: pa.RecordBatch) -> None:
        """Raises DataError if a row belongs to a partition that is not owned."""
        # This is no RowError, which could be set aside. A job for the wrong day would then set
        # every row aside, and replace the owned partition with nothing.
        if not (is_owned := passing_rows(self.condition, rows)).all():
            row = int(is_owned.argmin())
            values = ", ".join(f"{name} = {rows[name][row]}" for name in self.columns)
            raise DataError(
                f"A row with {values} lies outside replace_where, {self.condition}.\n"
                "Widen that condition, or leave such rows out (filters, --filter)."
            )


def owned_partitions(options: JobOptions) -> OwnedPartitions | None:
    """Checks `replace_where`, and returns the partitions that it names, if it is given."""
    text, columns = options["replace_where"], partition_columns(options)
    if text is None:
        return None
    if not isinstance(text, str) or not columns:
        raise OptionError(
            "replace_where (--replace-where) takes a condition such as \"day == '2026-03-05'\", on "
            "columns of partition_by (--partition-by)."
        )
    condition = Condition(text)
    for name in condition.names:
        if name not in columns:
            raise OptionError(
                f'replace_where names "{name}", but only whole partitions can be replaced.\n'
                f"Name only the columns of partition_by: {', '.join(columns)}."
            )
    return OwnedPartitions(condition, columns)


@dataclass(frozen=True)
class TableRoute:
    """Encodes rows, and sends each to its split and partition."""

    mapping: ColumnMapping
    splits: Splits = field(default_factory=Splits)
    partition_by: Sequence[str] = ()
    tracks_features: bool = False
    owned: OwnedPartitions | None = None
    key_mapping: ColumnMapping | None = None  # encodes the split key, if the records lack it
    unread: tuple[str, ...] = ()  # paths of the columns that options name, but that are not read
    refuses_rounded_ids: bool = True  # False to match TFX's own executors, which round them

    @property
    def conditions(self) -> list[Condition]:
        return [*self.splits.conditions.values(), *([self.owned.condition] if self.owned else [])]

    def __call__(self, batch: Batch) -> Routing:
        rows, names = len(batch), self.splits.names
        batch = replace(batch, absent_columns=batch.absent_columns + self.unread)
        numbers = np.zeros(rows, np.int64)
        if self.splits.conditions:
            batch, numbers = self._assign_by_condition(batch)
        if not len(batch):
            return Routing([], rows, Summary(rows))
        records, summary = self.records_of(batch)
        with batch.locating_errors():
            if self.owned:
                self.owned.refuse_others(batch.data)
            if splitter := self.splits.splitter:
                numbers = splitter.assign(records, self.hashed_bytes(batch, records, splitter.key))
            by_key = (
                [(partition_keys(batch.data, self.partition_by, names, numbers), records)]
                if self.partition_by
                else _by_split(names, records, numbers)
            )
        return Routing(by_key, rows, replace(summary, left_out=rows - len(batch)))

    def records_of(self, batch: Batch) -> tuple[Records, Summary]:
        """Returns the records, and what encoding has shown of them."""
        watch = FeatureWatch(self.tracks_features)
        records = encode_batch(batch, self.mapping, watch)
        rounding = watch.rounding if self.refuses_rounded_ids else Rounding()
        return records, Summary(complete=watch.lengths, rounding=rounding)

    def hashed_bytes(self, batch: Batch, records: Records, key: tuple[str, ...]) -> Records:
        """Returns what decides each record's split: its key's bytes, or else the whole record."""
        if self.key_mapping is not None:
            records = encode(
                batch.data, self.key_mapping, leaves_of(batch.data.schema, self.key_mapping)
            )
        return key_bytes(records, key) if key else records

    def _assign_by_condition(self, batch: Batch) -> tuple[Batch, Indices]:
        """Returns the rows that meet a condition, and the number of the first that each meets."""
        numbers = np.full(len(batch), -1)
        for number, condition in reversed(list(enumerate(self.splits.conditions.values()))):
            numbers[passing_rows(condition, batch.data)] = number
        return batch.keeping(numbers >= 0), numbers[numbers >= 0]


@dataclass(frozen=True)
class CopyRoute(TableRoute):
    """Sends records on as they were read. Any other columns only decide where each goes."""

    complete: Lengths | None = None  # as the input's description has it

    def records_of(self, batch: Batch) -> tuple[Records, Summary]:
        return batch.data[RECORD], Summary(complete=self.complete)


class Routed(NamedTuple):
    """A batch's routing, with where it goes and what was counted on the way."""

    position: int  # of the shard
    routing: Routing
    tally: Mapping[str, int]  # what the encoder has counted


def route_batches(
    batches: Iterable[tuple[int, Batch]], route: Route, threads: int
) -> Generator[Routed, None, None]:
    """Routes `(shard position, batch)` pairs on threads, and yields the results in order."""
    calls = (
        call
        for (position, *_), alike in groupby(batches, _joining_key)
        for neighbours in cluster_small_batches(
            (batch for _, batch in alike), lambda batch: batch.data
        )
        for call in _routing_calls(position, neighbours, route)
    )
    with closing(map_ahead(lambda call: call(), calls, threads)) as results:
        for some in results:
            yield from some


def _joining_key(item: tuple[int, Batch]) -> tuple[int, tuple[str, ...], bool]:
    """Returns what neighbouring batches must have in common to be routed as one."""
    position, batch = item
    metadata = batch.data.schema.metadata if isinstance(batch.data, pa.RecordBatch) else None
    # pandas' metadata decides whether a saved index becomes a feature.
    return position, batch.absent_columns, b"pandas" in (metadata or {})


def _routing_calls(
    position: int, batches: Sequence[Batch], route: Route
) -> Iterator[Callable[[], list[Routed]]]:
    """Yields calls that each route a bounded number of rows. Small batches go together."""

    def send(*some: Batch) -> list[Routed]:
        return [Routed(position, *tallied(route, batch)) for batch in some]

    def send_together(whole: Batch) -> list[Routed]:
        with suppress(DataError):
            return send(whole)
        return send(*batches)  # One by one, so that the error names its file and row.

    if (rows := joined([batch.data for batch in batches])) is not None:
        whole = Batch(rows, None, batches[0].absent_columns)
        with suppress(DataError):
            if len(next(within_bounds(whole, route.mapping))) == len(whole):
                return iter([partial(send_together, whole)])
    return (
        partial(send, bounded)
        for batch in batches
        for bounded in within_bounds(batch, route.mapping)
    )
