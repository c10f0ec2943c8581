"""Names the folders that rows go to under `partition_by`, a batch at a time."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import Indices, convert_or_locate, from_numbers, numbers
from beam_tfrecord._arrow.types import is_bytes, wrapped_type
from beam_tfrecord._errors import BadValue, DataError, OptionError, RowError
from beam_tfrecord._example.leaves import natural_kind
from beam_tfrecord._files import folder_columns

# One key for a whole batch or, for partitions, which may be thousands, a key for each record.
Keys: TypeAlias = str | pa.DictionaryArray

MAX_PARTITIONS = 50_000  # in all splits together; a partition counts once in each split
_MAX_NAME_BYTES = 255


def too_many_partitions(columns: Sequence[str]) -> DataError:
    return DataError(
        f"partition_by ({', '.join(columns)}) would make over {MAX_PARTITIONS:,} folders.\n"
        "Choose a column with fewer values, such as a day in place of a time."
    )


def check_partition_type(field: pa.Field) -> None:
    data_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if natural_kind(data_type) is None or pa.types.is_duration(data_type):
        raise OptionError(
            f'partition_by names "{field.name}", which is {field.type}, and cannot name a folder.\n'
            "Choose a column of numbers, text, dates or times."
        )


def partition_keys(
    rows: pa.RecordBatch, columns: Sequence[str], splits: Sequence[str], split_numbers: Indices
) -> pa.DictionaryArray:
    """Returns each row's folder, such as `train/day=2026-03-05`."""
    keys = pa.array([f"{name}/".removeprefix("/") for name in splits], pa.string())
    codes = split_numbers
    for position, name in enumerate(columns):
        folders, folder_numbers = _folders(name, rows[name], "/" * bool(position))
        pairs = pc.dictionary_encode(from_numbers(codes * len(folders) + folder_numbers))
        if len(pairs.dictionary) > MAX_PARTITIONS:
            raise too_many_partitions(columns)
        outer, inner = map(from_numbers, np.divmod(numbers(pairs.dictionary), len(folders)))
        keys = pc.binary_join_element_wise(keys.take(outer), folders.take(inner), "")
        codes = numbers(pairs.indices).astype(np.int64)
    return pa.DictionaryArray.from_arrays(from_numbers(codes), keys)


def _folders(name: str, column: pa.Array, separator: str) -> tuple[pa.Array, Indices]:
    """Returns a folder name for each distinct value, and each row's index into those names."""
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    if wrapped_type(column.type) is not None:
        column = column.dictionary_decode()
    if compat.is_binary_view(column.type) or pa.types.is_float16(column.type):
        column = column.cast(pa.large_binary() if is_bytes(column.type) else pa.float32())
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    if len(encoded.dictionary) > MAX_PARTITIONS:
        raise too_many_partitions([name])
    codes = numbers(encoded.indices).astype(np.int64)
    try:
        text = convert_or_locate(encoded.dictionary, _as_text, lambda *_: "it is not UTF-8")
        start = f"{separator}{folder_columns.escape_key(name)}="
        folders = pc.binary_join_element_wise(start, _escaped(text), "")
        lengths = numbers(pc.binary_length(folders)) - len(separator)
        if lengths.max(initial=0) > _MAX_NAME_BYTES:
            raise BadValue(
                int(lengths.argmax()), f"with its key it is over {_MAX_NAME_BYTES} bytes"
            )
    except BadValue as bad:
        reason = f"{bad.reason}, so it cannot name a folder.\nPartition by another column."
        raise RowError(reason, int((codes == bad.index).argmax()), f'column "{name}"') from None
    return folders, codes


def _as_text(values: pa.Array) -> pa.Array:
    """Spells values as Spark does. The text does not depend on the column's unit or scale."""
    types, data_type = pa.types, values.type
    if types.is_decimal(data_type):  # Arrow would give a small decimal an exponent.
        text = pa.array(
            [item if item is None else f"{item:f}" for item in values.to_pylist()], pa.string()
        )
    elif types.is_fixed_size_binary(data_type):
        text = pa.array(values.to_pylist(), pa.binary()).cast(pa.string())
    elif types.is_timestamp(data_type) and data_type.tz:
        text = values.view(pa.timestamp(data_type.unit)).cast(pa.string())  # In UTC.
    else:
        text = values.cast(pa.string())
    if types.is_floating(data_type):
        return pc.replace_substring_regex(text, r"^(-?[0-9]+)$", r"\1.0")
    if types.is_timestamp(data_type) or types.is_time(data_type) or types.is_decimal(data_type):
        return pc.replace_substring_regex(text, r"\.0+$|(\.[0-9]*[1-9])0+$", r"\1")
    return text


def _escaped(text: pa.Array) -> pa.Array:
    needs_escaping = pc.match_substring_regex(
        text, f"{folder_columns.SPECIAL}|^{folder_columns.NULL}$"
    )
    needs_escaping = needs_escaping.fill_null(False)
    escaped = pa.array(
        list(map(folder_columns.escape, text.filter(needs_escaping).to_pylist())), pa.string()
    )
    return pc.replace_with_mask(text, needs_escaping, escaped).fill_null(folder_columns.NULL)
