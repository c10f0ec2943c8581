"""Keeps down the cost of rows that each have few of many keys.

In Arrow every key takes a cell in every row, whether the row has it or not.
"""

import pyarrow as pa

from beam_tfrecord._arrow.types import cells_of_null, item_type

from .value_kinds import dict_maker, is_list
from .values import ValueGroup, Values, items_of

MAX_BATCH_CELLS = 1 << 23
# A list's item with more cells than this may leave most of them empty.
_WIDE_CELLS = 8


def rows_within_cells(rows: Values, schema: pa.Schema, limit: int = MAX_BATCH_CELLS) -> int:
    """Returns how many of the rows fit in about `limit` cells, counting nulls. It is at least 1."""
    row_type = pa.struct(list(schema))
    cells = rows.length * cells_of_null(row_type) + _cells_in_lists(rows, row_type)
    return max(1, rows.length * limit // max(cells, limit))


def _has_wide_items(data_type: pa.DataType) -> bool:
    """Returns whether a type holds lists whose items may take far more cells than they fill."""
    if not data_type.num_fields:
        return False
    if pa.types.is_struct(data_type):
        return any(_has_wide_items(child.type) for child in data_type)
    items = item_type(data_type)
    return items is not None and (cells_of_null(items) > _WIDE_CELLS or _has_wide_items(items))


def _cells_in_lists(values: Values, data_type: pa.DataType) -> int:
    """Returns the cells that the items of lists take, in columns that have wide items."""
    if not _has_wide_items(data_type):
        return 0
    if pa.types.is_struct(data_type):
        rows = ValueGroup.join([group for group in values.groups if dict_maker(group.python_class)])
        columns = rows.columns(data_type.num_fields)
        return sum(
            _cells_in_lists(columns[child.name], child.type)
            for child in data_type
            if child.name in columns
        )
    inner = item_type(data_type)
    # A NumPy array of numbers leaves no cell empty, so the limit on a batch's bytes bounds it.
    lists = (item for group in values.groups for item in group.objects if is_list(item))
    _, items = items_of(item for item in lists if getattr(item, "dtype", "O") == "O")
    return items.length * cells_of_null(inner) + _cells_in_lists(items, inner)
