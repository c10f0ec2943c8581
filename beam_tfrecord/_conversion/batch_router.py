"""Routes the batches that a user's steps hand to a sink, whose schemas nobody knows beforehand."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import numbers
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.parts import flat_parts
from beam_tfrecord._example.encode import checked_leaves
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._sources.row_filter import filtered_columns, passing_rows

from .inputs import TableInput
from .routes import Routing, TableRoute

_REMEMBERED_SCHEMAS = 8
_SAMPLE = 4096  # values, which only decide what an error suggests


class BatchRouter:
    """Sends each batch along the route that a conversion would make for a table of its schema."""

    def __init__(self, table: TableInput) -> None:
        self._table = table
        self._known: list[tuple[pa.Schema, tuple[str, ...], TableRoute, pa.Schema | None]] = []

    @property
    def reading(self) -> ColumnMapping:
        """The mapping, but selecting also the columns that only decide where a row goes."""
        mapping, reader = self._table.route.mapping, self._table.reader
        if reader.condition is not None:  # An expression does not say which columns it uses.
            return replace(mapping, columns=None, exclude=())
        return replace(
            mapping,
            columns=mapping.columns and (*mapping.columns, *reader.needed),
            exclude=tuple(name for name in mapping.exclude if name not in reader.needed),
        )

    def route_for(
        self, schema: pa.Schema, absent_columns: tuple[str, ...] = ()
    ) -> tuple[TableRoute, pa.Schema | None]:
        """Returns the route and the records' description, after checking the options."""
        for known, known_absent, route, description in self._known:
            if schema.equals(known, check_metadata=True) and absent_columns == known_absent:
                return route, description
        table = self._table
        if table.reader.condition is not None:
            filtered_columns(table.reader.condition, schema)
        leaves = checked_leaves(schema, table.mapping_for(schema), absent_columns)
        found = table.route_for(schema, leaves, schema.names)
        self._known = [(schema, absent_columns, *found), *self._known][:_REMEMBERED_SCHEMAS]
        return found

    def __call__(self, batch: Batch) -> Routing:
        with batch.locating_errors():
            route, description = self.route_for(batch.data.schema, batch.absent_columns)
        if (condition := self._table.reader.condition) is not None and len(batch):
            batch = batch.keeping(passing_rows(condition, batch.data))
        routing = route(batch)
        summary = replace(routing.summary, description=description, real_floats=_floats(batch.data))
        return replace(routing, summary=summary)


def _floats(rows: pa.RecordBatch) -> frozenset[str]:
    """Returns the columns whose floats do not look like pandas' integers with nulls."""

    def is_real(array: pa.Array) -> bool:
        if not pa.types.is_floating(array.type):
            return False
        if array.null_count == 0:
            return len(array) > 0
        values = numbers(array[:_SAMPLE].drop_null())
        return bool((np.floor(values) != values).any())

    return frozenset(
        field.name
        for number, field in enumerate(rows.schema)
        if (field.type.num_fields or pa.types.is_floating(field.type))
        and any(map(is_real, flat_parts(rows.column(number))))
    )
