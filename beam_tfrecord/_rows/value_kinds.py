"""Tells what a Python value is: a row, a list or a missing value, and how large."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from beam_tfrecord._kernels import python_rows

LISTS = (list, tuple, range)
_NUMBER_BYTES = 16


def null_classes() -> tuple[type, ...]:
    """Returns the classes of pandas' NA and NaT, if pandas is in use."""
    pandas: Any = sys.modules.get("pandas")
    return (type(pandas.NA), type(pandas.NaT)) if hasattr(pandas, "NaT") else ()


def is_list(value: object) -> bool:
    return value.ndim > 0 if isinstance(value, np.ndarray) else isinstance(value, LISTS)


@lru_cache(maxsize=256)
def dict_maker(python_class: type) -> Callable[[Any], Mapping[str, object]] | None:
    """Returns a function that makes a mapping of a row of this class, or None for a non-row."""
    if issubclass(python_class, Mapping):
        return lambda row: row
    if dataclasses.is_dataclass(python_class):
        names = [field.name for field in dataclasses.fields(python_class)]
        return lambda row: {name: getattr(row, name) for name in names}
    return getattr(python_class, "_asdict", None)  # NamedTuple and beam.Row


def row_reader(
    python_class: type,
) -> tuple[str, ...] | Callable[[Any], Mapping[str, object]] | None:
    """Returns how the kernel reads rows of this class: by field names, or by the `dict_maker`.

    A NamedTuple is read by its field names, which saves making a dict of each row.
    """
    to_dict = dict_maker(python_class)
    if issubclass(python_class, tuple) and getattr(to_dict, "__module__", "") == "collections":
        return tuple(python_class._fields)  # type: ignore[attr-defined]
    return to_dict


def row_bytes(value: object) -> int:
    """Returns a rough size of a row or value in memory."""
    return python_rows.size_of(value, _other_bytes)


def _other_bytes(value: Any) -> int:
    """Returns the rough size of a value that the kernel cannot measure itself."""
    if isinstance(value, np.ndarray):
        return int(value.nbytes) if value.dtype != object else row_bytes(value.tolist())
    if to_dict := dict_maker(value.__class__):
        return row_bytes(dict(to_dict(value)))
    if isinstance(value, memoryview | bytearray):
        return memoryview(value).nbytes
    return len(value) * _NUMBER_BYTES if isinstance(value, range) else 0
