"""Collects Python rows into Arrow batches."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import TaggedOutput

from beam_tfrecord._arrow.arrays import Indices
from beam_tfrecord._arrow.schemas import as_arrow_schema, schema_to_try
from beam_tfrecord._counters import tallied
from beam_tfrecord._errors import RowError
from beam_tfrecord._example.notices import warn_once
from beam_tfrecord._rows.batches import rows_to_batch
from beam_tfrecord._rows.inference import feature_forms, hinted_schema, infer_schema
from beam_tfrecord._rows.sparse import rows_within_cells
from beam_tfrecord._rows.value_kinds import row_bytes
from beam_tfrecord._rows.values import Values

from ._beam.dead_letters import SettingAside, set_bad_rows_aside
from ._beam.element_lists import GatherFn, batching_resolution, is_in_global_window
from ._beam.metrics import count, count_tally
from ._beam.outputs import SeveralOutputs, apply_tagged, with_workarounds
from ._beam.user_batches import compare_workers

_Tallied: TypeAlias = tuple[pa.RecordBatch, Counter[str]]


class RowsToRecordBatches(SettingAside):
    """Collects dicts, NamedTuples and `beam.Row`s into RecordBatches of bounded size.

    Values may be scalars, lists, nested rows, or NumPy arrays of any rank.
    `with_exception_handling()` sets each bad row aside, as it came.

    Example:
      ```python
      batches = pipeline | beam.Create([{"fare": 7.5}]) | RowsToRecordBatches("fare:FLOAT")
      ```

    Args:
      schema: An Arrow schema, a dict of names and types, or a BigQuery schema in any form that
        Beam takes. An unknown key, a wrong shape or a lossy cast is then an error. Without one,
        types come from the collection's type hints. For a feature without a hint, each worker keeps
        the type that it first sees, and the job fails if two workers disagree.
    """

    def __init__(self, schema: object = None) -> None:
        super().__init__()
        self._schema = None if schema is None else as_arrow_schema(schema)

    def display_data(self) -> dict[str, str]:
        return {
            "columns": "inferred" if self._schema is None else ", ".join(self._schema.names)[:500]
        }

    def expand(self, rows: beam.PCollection) -> SeveralOutputs:
        resolution, owner = batching_resolution(rows), "RowsToRecordBatches"
        convert = ToBatchesFn(rows, self._schema, self._sets_aside, resolution, owner)
        batches, bad, forms = apply_tagged(
            rows, "Convert", beam.ParDo(convert), good=pa.RecordBatch, bad=Any, forms=Any
        )
        if self._schema is None:
            compare_workers(forms, rows.is_bounded, f"Pass a schema to {owner}.")
        self._check_threshold(batches, bad)
        return self._outputs(with_workarounds(self, batches), bad)


class ToBatchesFn(GatherFn):
    """Collects rows into batches. It also reports the forms that it infers, and any bad rows."""

    def __init__(
        self,
        rows: beam.PCollection,
        schema: pa.Schema | None,
        sets_aside: bool,
        resolution: int,
        owner: str,
    ) -> None:
        super().__init__(resolution, is_global=is_in_global_window(rows))
        self._infers, self._sets_aside, self._owner = schema is None, sets_aside, owner
        self._schema = hinted_schema(rows.element_type) if schema is None else schema
        self._has_untried_hints = self._infers and len(self._schema) > 0

    def start_bundle(self) -> None:
        super().start_bundle()
        # Each bundle reports anew, because the output of an earlier one may have been lost.
        self._reported: pa.Schema | None = None
        self._reported_forms: set[tuple[str, str]] = set()

    def size_of(self, element: object) -> int:
        try:
            return row_bytes(element)
        except RecursionError:  # Converting it gives an error that names the feature.
            return 0

    def convert(self, elements: list[object]) -> Iterator[pa.RecordBatch | TaggedOutput]:
        if self._has_untried_hints:
            self._has_untried_hints = False
            self._drop_false_hints(elements)
        whole = Values.of(elements)
        schema = self._schema_for(whole)
        slices = _slices(elements, whole, schema)
        if len(slices) > 1:  # A later slice may be what widens a type.
            self._schema = schema
        for rows, values in slices:
            for output in self._outputs(rows, values, schema):
                if not isinstance(output, TaggedOutput):
                    output = count_tally(*output)
                    count("rows_batched", len(output))
                    self._schema = output.schema
                yield output
        if self._infers and self._schema != self._reported:
            forms = set(feature_forms(pa.struct(list(self._schema))))
            for path, form in sorted(forms - self._reported_forms):
                yield TaggedOutput("forms", (path, [form]))
            self._reported, self._reported_forms = self._schema, forms

    def _drop_false_hints(self, rows: list[object]) -> None:
        """Drops the type hints if the first rows convert without them, but not with them.

        Hints may be wrong, because Python does not enforce them, and Beam guesses some.
        """
        problem = _problem(rows, self._schema)
        if problem and not _problem(rows, pa.schema([])):
            warn_once(
                f"The rows contradict their type hints, so all types are inferred: {problem} "
                f"Correct the hints, or pass a schema to {self._owner}."
            )
            self._schema = pa.schema([])

    def _schema_for(self, rows: Values) -> pa.Schema:
        return infer_schema(rows, self._schema) if self._infers else self._schema

    def _outputs(
        self, rows: list[object], values: Values, schema: pa.Schema
    ) -> Iterable[_Tallied | TaggedOutput]:
        """Returns the good rows' batch with its tally, and then any bad rows, tagged."""

        def attempt(picks: Indices) -> _Tallied:
            if len(picks) == len(rows):
                return tallied(self._batch, rows, values, schema)
            chosen = list(map(rows.__getitem__, picks.tolist()))
            chosen_values = Values.of(chosen)
            return tallied(self._batch, chosen, chosen_values, self._schema_for(chosen_values))

        if self._sets_aside:
            return set_bad_rows_aside(len(rows), attempt, lambda i, reason: (rows[i], reason))
        return [tallied(self._batch, rows, values, schema)]

    def _batch(self, rows: list[object], values: Values, schema: pa.Schema) -> pa.RecordBatch:
        try:
            return rows_to_batch(values, schema, self._infers)
        except RowError as error:
            # If the row fails even with the types inferred from it alone, no schema would help.
            if not self._infers or _problem([rows[error.row]], pa.schema([])):
                raise
            problem = error.reason.split("\n")[0]
            advice = "Types come from type hints, or the rows before it. "
            advice += f"Pass a schema to {self._owner}."
            if not self._sets_aside:
                row_schema = infer_schema(Values.of([rows[error.row]]), pa.schema([]))
                advice += schema_to_try(schema, row_schema, {*schema.names})
            raise RowError(f"{problem}\n{advice}", error.row, error.subject) from None


def _slices(
    rows: list[object], whole: Values, schema: pa.Schema
) -> list[tuple[list[object], Values]]:
    """Cuts sparse rows into even slices, whose batches have a bounded number of cells."""
    step = rows_within_cells(whole, schema)
    slices = [rows[start : start + step] for start in range(0, len(rows), step)]
    return [(some, Values.of(some) if slices[1:] else whole) for some in slices]


def _problem(rows: list[object], known: pa.Schema) -> str | None:
    """Returns why the rows do not convert, or None. Types that are not `known` are inferred."""
    whole = Values.of(rows)
    schema = infer_schema(whole, known)
    try:
        for _, values in _slices(rows, whole, schema):
            rows_to_batch(values, schema, is_inferred=True)
    except RowError as error:
        return error.without_position().split("\n")[0]
    return None
