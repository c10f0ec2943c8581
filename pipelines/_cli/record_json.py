"""One record as JSON, for people."""

import base64
import math
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from beam_tfrecord._example.messages import sequence_example_class

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}  # JSON has no such numbers.


def record_to_json(record: bytes) -> Any:
    """An Example is an object of its features; anything else that has no features is a value."""
    try:
        message = sequence_example_class().FromString(record)
    except (DecodeError, UnicodeDecodeError):
        return _bytes(record)
    if record and not message.HasField("context") and not message.HasField("feature_lists"):
        return _bytes(record)
    features = {name: _feature(item) for name, item in sorted(message.context.feature.items())}
    if not message.HasField("feature_lists"):
        return features
    lists = sorted(message.feature_lists.feature_list.items())
    return {
        "context": features,
        "feature_lists": {name: list(map(_feature, steps.feature)) for name, steps in lists},
    }


def _feature(feature: Any) -> list[Any] | None:
    kind = feature.WhichOneof("kind")
    if kind is None:
        return None
    convert: Any = {"bytes_list": _bytes, "float_list": _float, "int64_list": int}[kind]
    return list(map(convert, getattr(feature, kind).value))


def _bytes(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def _float(value: float) -> float | str:
    """With the fewest digits that still give the same float32."""
    return float(str(np.float32(value))) if math.isfinite(value) else _NOT_FINITE[str(value)]
