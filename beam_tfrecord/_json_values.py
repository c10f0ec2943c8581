"""Carries options through JSON, which has neither bytes nor NaN."""

import base64
import math
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

Json: TypeAlias = "str | int | float | list[Json] | dict[str, Json] | None"

_BYTES, _FLOAT = "$bytes", "$float"


def to_json(value: Any) -> Json:
    """Returns the value in types that strict JSON has. Raises TypeError if that is impossible."""
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays.
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT: repr(value)}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    if isinstance(value, os.PathLike):
        path: str = os.fspath(value)
        return path
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    return list(map(to_json, value))


def from_json(value: Any) -> Any:
    """Undoes `to_json` on parsed JSON: restores bytes, NaN and infinities."""
    if isinstance(value, list):
        return list(map(from_json, value))
    if not isinstance(value, dict):
        return value
    if list(value) == [_BYTES]:
        return base64.b64decode(value[_BYTES])
    if list(value) == [_FLOAT]:
        return float(value[_FLOAT])
    return {key: from_json(item) for key, item in value.items()}
