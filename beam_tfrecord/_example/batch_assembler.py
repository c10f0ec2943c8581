"""Works out once which features a schema needs, and then fits each batch's features to it."""

from collections.abc import Container
from dataclasses import dataclass, replace

import pyarrow as pa

from beam_tfrecord._arrow.arrays import record_batch
from beam_tfrecord._arrow.types import cells_of_null
from beam_tfrecord._errors import RowError

from .assemble import assemble
from .features import Feature, Key, Wanted
from .leaves import Leaf
from .mapping import ColumnMapping


@dataclass(frozen=True)
class _ColumnPlan:
    """What `BatchAssembler` works out beforehand about one column of its schema."""

    field: pa.Field
    leaves: list[Leaf]
    keys: set[Key]  # the features that the column may be built from
    type_name: str  # the type as text, to look up an all-null array of that type


class BatchAssembler:
    """Builds batches of a schema from decoded features.

    `leaves` are the schema's selected leaves. For the `unplaced` columns it is not known whether
    they are context features or feature lists, so each is read from wherever the records have it.
    """

    def __init__(
        self,
        schema: pa.Schema,
        leaves: list[Leaf],
        mapping: ColumnMapping,
        unplaced: Container[str],
    ) -> None:
        self._mapping = mapping
        self._as_feature_lists = {
            leaf.route: replace(leaf, is_sequence=True)
            for leaf in leaves
            if leaf.paths[0] in unplaced
        }
        by_column: dict[int, list[Leaf]] = {}
        if mapping.columns is None:
            by_column = {
                i: [] for i, name in enumerate(schema.names) if name not in mapping.exclude
            }
        for leaf in leaves:
            by_column.setdefault(leaf.route[0], []).append(leaf)

        self.wanted: list[Wanted] = []
        self.row_cells = 0  # the cells that a row takes, even if its record is empty
        self._plans = []
        for index, column_leaves in by_column.items():
            field = schema.field(index)
            forms = column_leaves + [
                self._as_feature_lists[leaf.route]
                for leaf in column_leaves
                if field.name in unplaced
            ]
            wanted = [
                (name, leaf.is_sequence, kind) for leaf in forms for name, kind in leaf.features
            ]
            keys = {item[:2] for item in wanted}
            self._plans.append(_ColumnPlan(field, column_leaves, keys, str(field.type)))
            self.wanted += wanted
            self.row_cells += max(len(column_leaves), cells_of_null(field.type))
        self._schema = pa.schema([plan.field for plan in self._plans], schema.metadata)

    def batch(self, found: dict[Key, Feature], rows: int) -> pa.RecordBatch:
        """Returns the rows, given the wanted features that occur in their records."""
        # Most columns of a sparse batch are all null. One array for each type serves them all.
        nulls: dict[str, pa.Array] = {}
        arrays = []
        for plan in self._plans:
            is_null = plan.field.nullable and found.keys().isdisjoint(plan.keys)
            array = nulls.get(plan.type_name) if is_null else None
            if array is None or array.type != plan.field.type:
                leaves = [self._as_stored(leaf, found) for leaf in plan.leaves]
                mapping = self._mapping.of_column(plan.field.name)
                array = assemble(plan.field, leaves, found, rows, mapping)
                if is_null:
                    nulls[plan.type_name] = array
            arrays.append(array)
        return record_batch(arrays, self._schema, rows)

    def _as_stored(self, leaf: Leaf, found: dict[Key, Feature]) -> Leaf:
        """Returns the leaf as a feature list, if that is how these records hold it."""
        as_feature_list = self._as_feature_lists.get(leaf.route)
        if as_feature_list is None or (row := _first_row(as_feature_list, found)) is None:
            return leaf
        if not leaf.depth:
            reason = "it is a feature list, but no list in the schema.\nCorrect the schema."
            raise RowError(reason, row, f'feature "{leaf.name}"', "record")
        if (row := _first_row(leaf, found)) is not None:
            reason = "it is both in the context and a feature list.\nDecode without a schema."
            raise RowError(reason, row, f'feature "{leaf.name}"', "record")
        return as_feature_list


def _first_row(leaf: Leaf, found: dict[Key, Feature]) -> int | None:
    feature = found.get((leaf.features[0][0], leaf.is_sequence))
    return None if feature is None else feature.first_row()
