"""Python rows to Arrow batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import TaggedOutput
from apache_beam.transforms import trigger

from beam_tfrecord._arrow.arrays import Indices
from beam_tfrecord._errors import DataError, RowError
from beam_tfrecord._rows.batches import row_bytes, rows_to_batch
from beam_tfrecord._rows.bigquery import as_arrow_schema
from beam_tfrecord._rows.inference import feature_forms, infer_schema

from ._beam.counters import count
from ._beam.dead_letters import BAD, CanSetAside, good_and_bad
from ._beam.gather import GatherFn, batching_resolution
from ._beam.step import step, with_second_outputs

_FORMS = "forms"
_GIVE_A_SCHEMA = "Pass a schema to RowsToRecordBatches."


class RowsToRecordBatches(CanSetAside):
    """Collects dicts, NamedTuples and `beam.Row`s into RecordBatches of bounded size.

    Values may be scalars, lists, nested rows, or NumPy arrays of any rank.

    Args:
      schema: An Arrow schema, or a BigQuery one in any form that Beam takes. An unknown key, a
        wrong shape or a lossy cast is then an error. Without one, each worker keeps the type
        that it first sees for a feature, and the job fails if two workers disagree.
    """

    def __init__(self, schema: Any = None) -> None:
        super().__init__()
        self._schema = None if schema is None else as_arrow_schema(schema)

    def display_data(self) -> dict[str, str]:
        return {
            "columns": "inferred" if self._schema is None else ", ".join(self._schema.names)[:500]
        }

    def expand(self, rows: beam.PCollection) -> Any:
        convert = _ToBatchesFn(self._schema, self._sets_aside, batching_resolution(rows))
        converting = step(convert, gives=pa.RecordBatch, shows=self)
        batches, bad, forms = with_second_outputs(rows, "Convert", converting, BAD, _FORMS)
        if self._schema is None:
            every_time = {
                "trigger": trigger.Repeatedly(trigger.AfterCount(1)),
                "accumulation_mode": trigger.AccumulationMode.ACCUMULATING,
            }
            (
                forms
                | "JoinWindows"
                >> beam.WindowInto(
                    beam.window.GlobalWindows(), **({} if rows.is_bounded else every_time)
                )
                | "CollectKinds"
                >> beam.CombinePerKey(_distinct).with_input_types(tuple[str, list[str]])
                | "CompareKinds" >> beam.MapTuple(_check_agreement)
            )
        return self._result(batches, bad)


class _ToBatchesFn(GatherFn):
    def __init__(self, schema: pa.Schema | None, sets_aside: bool, resolution: int) -> None:
        super().__init__(resolution)
        self._infers, self._sets_aside = schema is None, sets_aside
        self._schema = pa.schema([]) if schema is None else schema

    def start_bundle(self) -> None:
        super().start_bundle()
        # For each bundle, since an earlier one may be lost.
        self._reported: pa.Schema | None = None

    def size_of(self, element: Any) -> int:
        try:
            return row_bytes(element)
        except RecursionError:  # The conversion refuses it, by name.
            return 0

    def convert(self, elements: list[Any]) -> Iterator[Any]:
        def attempt(picks: Indices) -> pa.RecordBatch:
            return self._batch(list(map(elements.__getitem__, picks.tolist())))

        outputs: Iterable[Any]
        if self._sets_aside:
            outputs = good_and_bad(len(elements), attempt, lambda i, reason: (elements[i], reason))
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
                yield TaggedOutput(_FORMS, (path, [form]))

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
