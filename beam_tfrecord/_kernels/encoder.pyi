from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

_Buffer = TypeVar("_Buffer")

# name, kind, values, byte offsets, picks, offsets, present, steps, keep_nulls: see encoder.pyx
_Feature: TypeAlias = tuple[bytes, int, Any, Any, Any, Any, Any, Any, bool]

class RecordTooLarge(Exception): ...

def encode_records(
    rows: int,
    features: list[_Feature],
    feature_lists: list[_Feature],
    allocate: Callable[[int], _Buffer],
) -> tuple[_Buffer, _Buffer]:
    """Returns the offsets and bytes of one record per row, with features in the order given."""

def join_features(
    rows: int, features: list[_Feature], allocate: Callable[[int], _Buffer]
) -> tuple[_Buffer, _Buffer]:
    """Returns the offsets and bytes of each row's Feature messages, joined, without their keys."""
