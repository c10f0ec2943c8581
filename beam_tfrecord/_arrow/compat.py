"""Hides the differences between pyarrow 10 and the newest release."""

import inspect
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from functools import cache

import pyarrow as pa


def _any_of(*names: str) -> Callable[[pa.DataType], bool]:
    """Returns a test that passes if any of these `pa.types` tests exists and passes."""
    tests = [getattr(pa.types, name) for name in names if hasattr(pa.types, name)]
    # The answers are cached, because the tests run for every column and depend only on the id.
    known: dict[int, bool] = {}

    def passes(data_type: pa.DataType) -> bool:
        if data_type.id not in known:
            known[data_type.id] = any(test(data_type) for test in tests)
        return known[data_type.id]

    return passes


is_list_view = _any_of("is_list_view", "is_large_list_view")
is_large_list = _any_of("is_large_list", "is_large_list_view")
is_binary_view = _any_of("is_string_view", "is_binary_view")
is_text = _any_of("is_string", "is_large_string", "is_string_view")
is_run_end_encoded = _any_of("is_run_end_encoded")

HAS_TENSORS = hasattr(pa, "fixed_shape_tensor")
# Whether `pa.table` and `pa.schema` take other libraries' objects, as pyarrow 14 and later do.
HAS_CAPSULES = hasattr(pa.Schema, "__arrow_c_schema__")


def is_tensor(data_type: pa.DataType) -> bool:
    return HAS_TENSORS and isinstance(data_type, pa.FixedShapeTensorType)


def unit_of(data_type: pa.DataType) -> str:
    """Returns the unit of a timestamp, time or duration type, such as "us".

    In pyarrow 10 the type of an array of times has no `unit`, but its name ends in the unit.
    """
    return str(getattr(data_type, "unit", None) or str(data_type).split("[")[1].rstrip("]"))


def text_to_decimal(text: pa.Array, target: pa.DataType) -> pa.Array:
    """Casts text to a decimal type, through Python's Decimal if pyarrow lacks that cast."""
    try:
        return text.cast(target)
    except pa.ArrowNotImplementedError:
        try:
            return pa.array(
                [item if item is None else Decimal(item) for item in text.to_pylist()], target
            )
        except InvalidOperation:
            raise ValueError("not a decimal") from None


@cache
def page_checksum_arguments() -> dict[str, bool]:
    """Returns the arguments that make `ParquetFile` verify page checksums, if it can."""
    import pyarrow.parquet as pq

    name = "page_checksum_verification"
    return {name: True} if name in inspect.signature(pq.ParquetFile.__init__).parameters else {}
