"""Filters rows by a condition as text, a pyarrow expression, or pyarrow's lists of conditions.

`pyarrow.dataset` is imported only when a filter is used, because it loads pandas, which is slow.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from beam_tfrecord._arrow.arrays import Mask
from beam_tfrecord._errors import OptionError, first_line

from .conditions import Condition

Filters: TypeAlias = str | pc.Expression | Sequence[object] | None
RowFilter: TypeAlias = Condition | pc.Expression


def as_filter(filters: Filters) -> RowFilter | None:
    """Returns a user's `filters` as a single filter, or None if there are none."""
    if isinstance(filters, str):
        return Condition(filters)
    if filters is None or (isinstance(filters, list | tuple) and not filters):
        return None
    try:
        return pq.filters_to_expression(filters)
    except (pa.ArrowException, TypeError, ValueError, IndexError, KeyError) as error:
        raise OptionError(
            f"filters cannot be understood: {first_line(error)}.\n"
            'Give text such as "fare > 0", a pyarrow expression, or a list of pyarrow\'s tuples.'
        ) from None


def as_expression(row_filter: RowFilter, schema: pa.Schema) -> pc.Expression:
    return row_filter.expression(schema) if isinstance(row_filter, Condition) else row_filter


def _misfit(expression: RowFilter, cause: str) -> OptionError:
    return OptionError(f"The filter {expression} does not fit the columns: {cause}.")


def _bind(expression: pc.Expression, fields: list[pa.Field]) -> None:
    """Raises Arrow's error unless the expression can be computed from these columns."""
    from pyarrow import dataset

    dataset.Scanner.from_batches(iter(()), schema=pa.schema(fields), filter=expression)


def _needed_fields(
    expression: pc.Expression, fields: list[pa.Field], others: list[pa.Field]
) -> list[pa.Field]:
    """Returns the `fields` that the expression needs, given that it has the `others`."""
    with suppress(pa.ArrowException):
        _bind(expression, others)
        return []
    if len(fields) == 1:
        return fields
    first, second = fields[: len(fields) // 2], fields[len(fields) // 2 :]
    first = _needed_fields(expression, first, second + others)
    return first + _needed_fields(expression, second, first + others)


def filtered_columns(row_filter: RowFilter, schema: pa.Schema) -> list[str]:
    """Returns the columns that a filter uses, or raises an error if it does not fit them.

    Arrow does not list an expression's columns. They are found by bisection: the expression is
    tried with half of the columns left out, and so on.
    """
    if isinstance(row_filter, Condition):
        needed = list(map(schema.field, row_filter.columns(schema)))
    else:
        try:
            _bind(row_filter, list(schema))
        except pa.ArrowException as error:
            # Arrow ends its message for an unknown name with the schema, a column on each line.
            first_column = schema.to_string().partition("\n")[0]
            cause = first_line(error).removesuffix(f" in {first_column}")
            raise _misfit(row_filter, cause) from None
        needed = _needed_fields(row_filter, list(schema), [])
    names = [field.name for field in needed]
    # Some mistakes, such as a missing time zone, show only when a row is compared.
    if nulls := [pa.nulls(1, field.type) for field in needed]:
        passing_rows(row_filter, pa.RecordBatch.from_arrays(nulls, names))
    return names


def passing_rows(row_filter: RowFilter, batch: pa.RecordBatch) -> Mask:
    """Returns which rows pass the filter. A row for which it gives null does not pass."""
    from pyarrow import dataset

    expression = as_expression(row_filter, batch.schema)
    try:
        table = dataset.dataset([batch]).to_table(columns={"passes": expression}, use_threads=False)
    except pa.ArrowException as error:
        raise _misfit(row_filter, first_line(error)) from None
    if not pa.types.is_boolean(table["passes"].type):
        raise _misfit(row_filter, "it gives neither true nor false")
    return np.asarray(table["passes"].fill_null(False).to_numpy(), np.bool_)


def may_pass(
    row_filter: RowFilter, schema: pa.Schema, constants: Sequence[Mapping[str, pa.Scalar]]
) -> list[bool]:
    """Returns for each set of constants, such as a partition's, whether rows with them may pass.

    True is always a safe answer. `schema` has the columns whose types are known.
    """
    from pyarrow import dataset, fs

    is_text = isinstance(row_filter, Condition)
    expression = row_filter.as_far_as(schema) if is_text else row_filter
    names = [str(number) for number in range(len(constants))]  # No file is opened.
    try:
        files = dataset.FileSystemDataset.from_paths(
            names,
            schema,
            dataset.IpcFileFormat(),
            fs.LocalFileSystem(),
            list(map(known_values, constants)),
        )
        possible = {file.path for file in files.get_fragments(expression)}
    except pa.ArrowException:
        # The filter needs other columns, or it does not fit, which reading will report.
        return [True] * len(constants)
    return [name in possible for name in names]


def known_values(constants: Mapping[str, pa.Scalar]) -> pc.Expression:
    """Returns an expression that is true for all the rows that have these values."""
    known = pc.scalar(True)
    for name, value in constants.items():
        known &= pc.field(name) == value if value.is_valid else pc.field(name).is_null()
    return known
