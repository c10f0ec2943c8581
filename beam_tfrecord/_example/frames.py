"""Converts a pandas DataFrame to Arrow, and knows its missing values, without importing pandas."""

import datetime
import math
import sys
from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tfrecord._arrow.arrays import Mask, numbers, offsets_of, record_batch
from beam_tfrecord._arrow.nested import list_array
from beam_tfrecord._errors import DataError, first_line

from .mapping import ColumnMapping

_NAT = -(2**63)
# fastparquet stores a duration as a time of day.
_NAT_TYPE_IDS = {pa.timestamp("s").id, pa.duration("s").id, pa.time64("us").id}


def from_data_frame(frame: Any, mapping: ColumnMapping) -> pa.RecordBatch | pa.Table:
    """Returns a DataFrame's columns and its named index levels."""
    named = [(str(name), column) for name, column in frame.items()]
    for level, name in enumerate(frame.index.names):
        if name is not None and name not in frame.columns:
            named.append((str(name), frame.index.get_level_values(level)))
    # A column that is not selected becomes nulls, so that it need not be convertible. Its name
    # stays, so that an error about a misspelt name can suggest it.
    columns = [
        _from_pandas(name, column, mapping) if is_selected(name, mapping) else pa.nulls(len(frame))
        for name, column in named
    ]
    if not columns:
        return record_batch([], pa.schema([]), len(frame))
    return pa.Table.from_arrays(columns, [name for name, _ in named])


def frame_rows(frame: Any) -> list[dict[str, object]]:
    """Returns a DataFrame's rows as dicts, with None for each missing value.

    They have the same columns as the result of `from_data_frame`.
    """
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    whole = (frame.reset_index(levels) if levels else frame).rename(columns=str)
    return list(whole.astype(object).where(whole.notna(), None).to_dict("records"))


def not_missing(array: pa.Array) -> Mask | None:
    """Returns a mask of the items that are neither NaN nor NaT, or None if the type has neither."""
    mask: Mask | None = None
    if pa.types.is_floating(array.type):
        mask = ~np.isnan(numbers(array))
    elif array.type.id in _NAT_TYPE_IDS:
        mask = numbers(array) != _NAT
    return mask


def is_selected(name: str, mapping: ColumnMapping) -> bool:
    """Returns whether the column, or a part of it, is kept."""
    parts = (wanted for wanted in mapping.columns or () if wanted.startswith(f"{name}/"))
    return mapping.selects([name]) or (name not in mapping.exclude and any(parts))


def _from_pandas(name: str, column: Any, mapping: ColumnMapping) -> pa.Array | pa.ChunkedArray:
    try:
        try:
            array = pa.array(column, from_pandas=True)
        except pa.ArrowException:  # Arrow takes only arrays of rank 1 as cells.
            if not any(isinstance(cell, np.ndarray) and cell.ndim > 1 for cell in column):
                raise
            return _from_tensors(column, name in mapping.sequence_columns)
        # pandas gives float64 to a column whose values are all missing, whatever its real type.
        is_missing = pa.types.is_float64(array.type) and array.null_count == len(array)
        if is_missing and name not in mapping.fill_nulls:
            return pa.nulls(len(array))
        # Arrow infers the type from the first value. After a date, datetimes would lose their time.
        times = {datetime.datetime, sys.modules["pandas"].Timestamp}
        if pa.types.is_date(array.type) and not times.isdisjoint(map(type, column)):
            raise TypeError("it mixes dates and datetimes")
        return array
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise DataError(
            f'column "{name}": {first_line(error)}.\nGive it one type, or leave it out (columns).'
        ) from None


def _from_tensors(column: Any, is_sequence: bool) -> pa.Array:
    """Returns arrays of rank 2 or more as row-major lists, or as steps along their first axis."""
    present = np.asarray(column.notna())
    cells = list(map(np.asanyarray, compress(column, present)))
    shapes = sorted({cell.shape[1:] for cell in cells})
    if len(shapes) > 1:
        raise ValueError(f"its arrays differ after their first axis: {shapes[0]} and {shapes[1]}")
    has_masks = any(map(np.ma.isMaskedArray, cells))
    join: Callable[..., NDArray[np.generic]] = np.ma.concatenate if has_masks else np.concatenate
    joined = join(cells)
    items, width = pa.array(np.ravel(joined)), math.prod(shapes[0])
    lengths = np.zeros(len(column), np.int64)
    lengths[present] = list(map(len, cells))
    offsets = offsets_of(lengths)
    if not is_sequence:
        return list_array(pa.large_list(items.type), offsets * width, items, present)
    step_offsets = np.arange(len(joined) + 1, dtype=np.int64) * width
    steps = list_array(pa.large_list(items.type), step_offsets, items, None)
    return list_array(pa.large_list(steps.type), offsets, steps, present)
