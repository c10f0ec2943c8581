"""Collects Python rows into Arrow batches."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import TaggedOutput
from apache_beam.transforms import trigger
from typing_extensions import Self

from beam_tfrecord._arrow.arrays import Indices
from beam_tfrecord._errors import DataError, RowError
from beam_tfrecord._rows.batches import row_bytes, rows_to_batch
from beam_tfrecord._rows.bigquery import as_arrow_schema
from beam_tfrecord._rows.inference import feature_forms, infer_schema

from ._beam.applying import with_workarounds
from ._beam.counters import count
from ._beam.dead_letters import GoodAndBad, set_bad_rows_aside
from ._beam.gather import GatherFn, batching_resolution
from ._beam.tagged import SeveralOutputs, apply_tagged

_GIVE_A_SCHEMA = "Pass a schema to RowsToRecordBatches."


class RowsToRecordBatches(beam.PTransform):
    """Collects dicts, NamedTuples and `beam.Row`s into RecordBatches of bounded size.

    Values may be scalars, lists, nested rows, or NumPy arrays of any rank.

    Example:
      ```python
      batches = pipeline | beam.Create([{"fare": 7.5}]) | RowsToRecordBatches("fare:FLOAT")
      ```

    Args:
      schema: An Arrow schema, or a BigQuery one in any form that Beam takes. An unknown key, a
        wrong shape or a lossy cast is then an error. Without one, each worker keeps the type
        that it first sees for a feature, and the job fails if two workers disagree.
    """

    def __init__(self, schema: Any = None) -> None:
        super().__init__()
        self._schema = None if schema is None else as_arrow_schema(schema)
        self._sets_aside = False

    def with_exception_handling(self) -> Self:
        """Returns a copy that sets each bad row aside, as it came, and gives a `GoodAndBad`."""
        handling = copy.copy(self)
        handling._sets_aside = True
        return handling

    def display_data(self) -> dict[str, str]:
        return {
            "columns": "inferred" if self._schema is None else ", ".join(self._schema.names)[:500]
        }

    def expand(self, rows: beam.PCollection) -> SeveralOutputs:
        convert = _ToBatchesFn(self._schema, self._sets_aside, batching_resolution(rows))
        batches, bad, forms = apply_tagged(
            rows, "Convert", beam.ParDo(convert), good=pa.RecordBatch, bad=Any, forms=Any
        )
        if self._schema is None:
            _compare_workers(forms, rows.is_bounded)
        batches = with_workarounds(self, batches)
        return GoodAndBad(batches, bad) if self._sets_aside else batches


def _compare_workers(forms: beam.PCollection, is_bounded: bool) -> None:
    """Fails the job if workers infer different forms, such as int64 and float, for a feature."""
    on_every_report = {
        "trigger": trigger.Repeatedly(trigger.AfterCount(1)),
        "accumulation_mode": trigger.AccumulationMode.ACCUMULATING,
    }
    windowing = {} if is_bounded else on_every_report
    (
        forms
        | "JoinWindows" >> beam.WindowInto(beam.window.GlobalWindows(), **windowing)
        | "CollectKinds" >> beam.CombinePerKey(_distinct).with_input_types(tuple[str, list[str]])
        | "CompareKinds" >> beam.MapTuple(_check_agreement)
    )


class _ToBatchesFn(GatherFn):
    def __init__(self, schema: pa.Schema | None, sets_aside: bool, resolution: int) -> None:
        super().__init__(resolution)
        self._infers, self._sets_aside = schema is None, sets_aside
        self._schema = pa.schema([]) if schema is None else schema

    def start_bundle(self) -> None:
        super().start_bundle()
        # Each bundle reports anew, because the output of an earlier one may have been lost.
        self._reported: pa.Schema | None = None

    def size_of(self, element: Any) -> int:
        try:
            return row_bytes(element)
        except RecursionError:  # Converting it gives an error that names the feature.
            return 0

    def convert(self, elements: list[Any]) -> Iterator[Any]:
        def attempt(picks: Indices) -> pa.RecordBatch:
            return self._batch(list(map(elements.__getitem__, picks.tolist())))

        outputs: Iterable[Any]
        if self._sets_aside:
            outputs = set_bad_rows_aside(
                len(elements), attempt, lambda i, reason: (elements[i], reason)
            )
        else:
            outputs = [self._batch(elements)]
        for output in outputs:
            if isinstance(output, pa.RecordBatch):
                count("rows_batched", len(output))
                self._schema = output.schema
            yield output
        if self._infers and self._schema != self._reported:
            self._reported = self._schema
            for path, form in feature_forms(pa.struct(list(self._schema))):
                yield TaggedOutput("forms", (path, [form]))

    def _batch(self, rows: list[Any]) -> pa.RecordBatch:
        if not self._infers:
            return rows_to_batch(rows, self._schema)
        try:
            return rows_to_batch(rows, infer_schema(rows, self._schema), is_inferred=True)
        except RowError as error:
            problem = error.reason.split("\n")[0]
            reason = f"{problem}\nTypes were inferred from the rows before it. {_GIVE_A_SCHEMA}"
            raise RowError(reason, error.row, error.subject) from None


def _distinct(lists: Iterable[list[str]]) -> list[str]:
    return sorted({form for forms in lists for form in forms})


def _check_agreement(path: str, forms: list[str]) -> None:
    if len(forms) > 1:
        raise DataError(
            f'feature "{path}" is {" in some rows but ".join(forms)} in others.\n{_GIVE_A_SCHEMA}'
        )
