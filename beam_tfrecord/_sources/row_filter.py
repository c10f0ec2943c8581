"""Row filters, as pyarrow's expressions or lists of conditions."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.arrays import Mask
from beam_tfrecord._errors import OptionError, first_line

from .parquet import ParquetFile


def as_expression(filters: Any) -> pc.Expression:
    try:
        return pq.filters_to_expression(filters)
    except (pa.ArrowException, TypeError, ValueError, IndexError, KeyError) as error:
        raise OptionError(
            f"filters cannot be understood: {first_line(error)}.\n"
            'Give a pyarrow expression, or a list such as [("fare", ">", 0)].'
        ) from None


def _misfit(expression: pc.Expression, cause: str) -> OptionError:
    cause = cause.split(" in ")[0] if "FieldRef" in cause else cause  # It lists the whole schema.
    return OptionError(f"The filter {expression} does not fit the columns: {cause}.")


def _bind(expression: pc.Expression, fields: list[pa.Field]) -> None:
    ds.Scanner.from_batches(iter(()), schema=pa.schema(fields), filter=expression)


def filtered_columns(expression: pc.Expression, schema: pa.Schema) -> list[str]:
    """The columns that the filter uses. Arrow does not list them, so leave each out in turn."""
    try:
        _bind(expression, list(schema))
    except pa.ArrowException as error:
        raise _misfit(expression, first_line(error)) from None
    needed = list(schema)
    for field in schema:
        others = [other for other in needed if other.name != field.name]
        try:
            _bind(expression, others)
        except pa.ArrowException:
            continue
        needed = others
    # Some mistakes, such as a missing time zone, show only when a row is compared.
    nulls = [pa.nulls(1, field.type) for field in needed]
    if nulls:
        passing_rows(
            expression, pa.RecordBatch.from_arrays(nulls, [field.name for field in needed])
        )
    return [field.name for field in needed]


def passing_rows(expression: pc.Expression, batch: pa.RecordBatch) -> Mask:
    try:
        table = ds.dataset([batch]).to_table(columns={"passes": expression}, use_threads=False)
    except pa.ArrowException as error:
        raise _misfit(expression, first_line(error)) from None
    if not pa.types.is_boolean(table["passes"].type):
        raise _misfit(expression, "it gives neither true nor false")
    return np.asarray(table["passes"].fill_null(False).to_numpy(), np.bool_)


def possible_row_groups(
    expression: pc.Expression, file: ParquetFile, schema: pa.Schema, constants: dict[str, pa.Scalar]
) -> Collection[int]:
    """The row groups that statistics and folder names cannot rule out."""
    for field in schema:
        # Statistics leave out NaN, and have no agreed order for INT96 and decimals.
        exact = (
            pa.types.is_integer(field.type)
            or pa.types.is_date(field.type)
            or compat.is_text(field.type)
        )
        stored = field.name in file.schema.names
        if (
            not exact
            or field.name in file.range_indexes
            or (stored and file.schema.field(field.name).type != field.type)
        ):
            return range(file.metadata.num_row_groups)
    known = pc.scalar(True)
    for name, value in constants.items():
        if name in schema.names:
            known &= pc.field(name) == value if value.is_valid else pc.field(name).is_null()
    fragment = ds.ParquetFileFormat().make_fragment(file.source, partition_expression=known)
    return {group.id for group in fragment.subset(expression, schema).row_groups}
