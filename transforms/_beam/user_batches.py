"""Takes the batches that a user's steps make: bounds them, sifts them, and compares their types."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import TaggedOutput
from apache_beam.transforms import trigger

from beam_tfrecord._arrow.arrays import Indices, take_rows
from beam_tfrecord._arrow.origin import Batch, Origin
from beam_tfrecord._arrow.sizes import batches_of, bounded_batches
from beam_tfrecord._counters import tallied
from beam_tfrecord._errors import DataError, RowError
from beam_tfrecord._example.encode import as_arrow
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._example.vectors import within_bounds

from .dead_letters import set_bad_rows_aside
from .metrics import count_tally

_T = TypeVar("_T")


def bounded(element: object, mapping: ColumnMapping) -> Iterator[Batch]:
    """Yields a table of any library, or a reader's batch, in batches that know their first row."""
    if isinstance(element, Batch):  # Its source has bounded its bytes already.
        yield from within_bounds(element, mapping)
        return
    table, start = as_arrow(element, mapping), 0
    # Even a table with no rows tells its types.
    for rows in batches_of(table) or [pa.RecordBatch.from_pylist([], table.schema)]:
        whole = Batch(rows, Origin("", start))
        for batch in bounded_batches(whole) if len(rows) else [whole]:
            yield from within_bounds(batch, mapping)
        start += len(rows)


def work_on_rows(
    batch: Batch, work: Callable[[Batch], _T], sets_aside: bool
) -> Iterator[_T | TaggedOutput]:
    """Yields the result of `work` on a batch.

    With `sets_aside`, `work` gets only the good rows, and each bad row follows as a tagged output.
    """
    if not (sets_aside and len(batch)):
        yield count_tally(*tallied(work, batch))
        return
    rows, origin = batch.data, batch.origin

    def attempt(picks: Indices) -> tuple[_T, Counter[str]]:
        try:
            return tallied(work, replace(batch, data=take_rows(rows, picks), origin=Origin("", 0)))
        except RowError:
            raise
        except DataError:  # It is no single row's fault.
            with batch.locating_errors():
                raise

    def describe(index: int, reason: str) -> tuple[dict[str, object], str]:
        row = {name: _as_python(rows.column(i)[index]) for i, name in enumerate(rows.schema.names)}
        return (
            row,
            f"{origin.path}: row {origin.file_row(index)}: {reason}"
            if origin and origin.path
            else reason,
        )

    for output in set_bad_rows_aside(len(rows), attempt, describe):
        yield output if isinstance(output, TaggedOutput) else count_tally(*output)


def _as_python(value: pa.Scalar) -> object:
    try:
        return value.as_py()
    except (OverflowError, ValueError):  # Such as a year that Python's datetime lacks.
        return value.value if pa.types.is_temporal(value.type) else f"<{value.type}>"


def compare_workers(forms: beam.PCollection, is_bounded: bool, advice: str) -> None:
    """Fails the job if workers report different forms, such as int64 and float, for a feature.

    Each element is a feature's name and a list of its forms.
    """
    on_every_report = {
        "trigger": trigger.Repeatedly(trigger.AfterCount(1)),
        "accumulation_mode": trigger.AccumulationMode.ACCUMULATING,
    }
    windowing: dict[str, object] = {} if is_bounded else on_every_report
    (
        forms
        | "JoinWindows" >> beam.WindowInto(beam.window.GlobalWindows(), **windowing)
        | "CollectKinds" >> beam.CombinePerKey(_distinct).with_input_types(tuple[str, list[str]])
        | "CompareKinds" >> beam.Map(lambda pair: check_agreement(pair[0], pair[1], advice))
    )


def _distinct(lists: Iterable[list[str]]) -> list[str]:
    return sorted({form for forms in lists for form in forms})


def check_agreement(name: str, forms: list[str], advice: str) -> None:
    if len(forms) > 1:
        raise DataError(
            f'feature "{name}" is {" in some rows but ".join(forms)} in others.\n{advice}'
        )
