"""What differs between pyarrow 10 and the newest release."""

import inspect
from collections.abc import Callable
from typing import Any

import pyarrow as pa


def _any_of(*names: str) -> Callable[[pa.DataType], bool]:
    tests = [getattr(pa.types, name) for name in names if hasattr(pa.types, name)]
    return lambda data_type: any(test(data_type) for test in tests)


is_list_view = _any_of("is_list_view", "is_large_list_view")
is_large_list = _any_of("is_large_list", "is_large_list_view")
is_binary_view = _any_of("is_string_view", "is_binary_view")
is_text = _any_of("is_string", "is_large_string", "is_string_view")
is_run_end_encoded = _any_of("is_run_end_encoded")

HAS_TENSORS = hasattr(pa, "fixed_shape_tensor")


def is_tensor(data_type: pa.DataType) -> bool:
    return HAS_TENSORS and isinstance(data_type, pa.FixedShapeTensorType)


def page_checksum_arguments() -> dict[str, Any]:
    """The arguments that make `ParquetFile` verify page checksums, where it can."""
    import pyarrow.parquet as pq

    name = "page_checksum_verification"
    return {name: True} if name in inspect.signature(pq.ParquetFile.__init__).parameters else {}
