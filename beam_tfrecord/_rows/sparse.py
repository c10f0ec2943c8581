"""Keeps down the cost of rows that each have few of many keys.

In Arrow every key takes a cell in every row, whether the row has it or not.
"""

from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import Indices, offsets_of
from beam_tfrecord._arrow.types import cells_of_null, item_type

from .shapes import dict_maker, is_list

MAX_BATCH_CELLS = 1 << 23
# Rows are sparse if they fill less than one cell in this many.
_SPARSENESS = 8


def sparse_columns(
    rows: Sequence[Mapping[Any, Any]], keys: Sequence[Any]
) -> list[tuple[Indices, list[Any]]] | None:
    """Returns, for each key, the rows that have it and their values. Dense rows give None.

    `keys` must hold every key of the rows.
    """
    if len(keys) <= _SPARSENESS or sum(map(len, rows)) * _SPARSENESS >= len(rows) * len(keys):
        return None
    numbers = {key: number for number, key in enumerate(keys)}
    if len(numbers) < len(keys):  # Two columns share a name.
        return None
    columns = np.fromiter(map(numbers.__getitem__, chain.from_iterable(rows)), np.int64)
    order = np.argsort(columns, kind="stable")
    owners = np.repeat(np.arange(len(rows)), list(map(len, rows)))[order]
    values = list(chain.from_iterable(map(methodcaller("values"), rows)))
    values = list(map(values.__getitem__, order.tolist()))
    bounds = offsets_of(np.bincount(columns, minlength=len(keys))).tolist()
    return [(owners[start:end], values[start:end]) for start, end in pairwise(bounds)]


def within_cells(
    rows: list[Any], schema: pa.Schema, limit: int = MAX_BATCH_CELLS
) -> list[list[Any]]:
    """Cuts the rows into even runs that take about `limit` cells at most, nulls included."""
    row_type = pa.struct(list(schema))
    cells = len(rows) * cells_of_null(row_type) + _cells_in_lists(rows, row_type)
    if cells <= limit:
        return [rows]
    step = max(1, len(rows) * limit // cells)
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _has_wide_items(data_type: pa.DataType) -> bool:
    """Returns whether a type holds lists whose items may take far more cells than they fill."""
    if not data_type.num_fields:
        return False
    if pa.types.is_struct(data_type):
        return any(_has_wide_items(child.type) for child in data_type)
    items = item_type(data_type)
    return items is not None and (cells_of_null(items) > _SPARSENESS or _has_wide_items(items))


def _cells_in_lists(values: list[Any], data_type: pa.DataType) -> int:
    if not _has_wide_items(data_type):
        return 0
    if pa.types.is_struct(data_type):
        makers = {kind: dict_maker(kind) for kind in set(map(type, values))}
        rows = [to_dict(value) for value in values if (to_dict := makers[type(value)])]
        return sum(
            _cells_in_lists([row.get(child.name) for row in rows], child.type)
            for child in data_type
            if _has_wide_items(child.type)
        )
    inner = item_type(data_type)
    # An array of numbers fills its cells, and so is bounded by its bytes.
    lists = (item for item in values if is_list(item) and getattr(item, "dtype", "O") == "O")
    items = list(chain.from_iterable(lists))
    return len(items) * cells_of_null(inner) + _cells_in_lists(items, inner)
