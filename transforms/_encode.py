"""Encodes Arrow batches as serialized Examples."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.transforms.trigger import DefaultTrigger
from apache_beam.typehints.decorators import no_annotations
from typing_extensions import Unpack

from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import Records
from beam_tfrecord._example.encode import checked_leaves, encode_batch
from beam_tfrecord._example.features import Kind
from beam_tfrecord._example.field_metadata import FeatureWatch, with_carried
from beam_tfrecord._example.mapping import ColumnMapping, MappingOptions
from beam_tfrecord._example.rounding import Rounding

from ._beam.blocks import Block, from_blocks
from ._beam.dead_letters import SettingAside
from ._beam.metrics import count
from ._beam.outputs import SeveralOutputs, apply_tagged, with_workarounds
from ._beam.readers import with_origins
from ._beam.user_batches import bounded, check_agreement, compare_workers, work_on_rows

_ONE_TYPE = (
    "Give the column one type in every batch, or the feature one kind (cast). pandas makes floats "
    "of integers where one is missing, which a cast to int64, or WriteDataset's schema, undoes."
)


class RecordBatchToExamples(SettingAside):
    """Encodes RecordBatches, Tables or DataFrames as a PCollection of serialized tf.Examples.

    Straight after `ReadParquetBatches`, an error names the file and the row in it. After any
    other step, it gives the row's number within its batch. `with_exception_handling()` sets each
    bad row aside, as a dict. The job fails if a feature gets two kinds, such as int64 and float,
    or if a float64 column of whole numbers would lose digits.

    Example:
      ```python
      records = batches | RecordBatchToExamples(rename={"fare": "label"})
      ```

    Args:
      sequence_columns: List columns to write as feature lists, which makes the records
        tf.SequenceExamples. The other columns are their context.
      **mapping: The options that say how columns map to features.
    """

    def __init__(
        self, *, sequence_columns: Sequence[str] | None = None, **mapping: Unpack[MappingOptions]
    ) -> None:
        super().__init__()
        self._mapping = ColumnMapping.of(mapping, sequence_columns)

    def display_data(self) -> dict[str, str]:
        return {"mapping": self._mapping.describe()}

    def expand(self, batches: beam.PCollection) -> SeveralOutputs:
        elements = with_origins(batches)
        is_checked = elements is not batches  # A reader has compared its files' types.
        encoding = _EncodeFn(self._mapping, self._sets_aside, not is_checked, batches.is_bounded)
        blocks, bad, forms, roundings = apply_tagged(
            elements,
            "Encode",
            beam.ParDo(encoding),
            good=Block,
            bad=Any,
            forms=Any,
            roundings=tuple[int, Rounding],
        )
        if not is_checked:
            compare_workers(forms, batches.is_bounded, _ONE_TYPE)
        records = with_workarounds(self, from_blocks(blocks))
        if batches.is_bounded:
            (
                roundings
                | "AllRoundings"
                >> beam.WindowInto(beam.window.GlobalWindows(), trigger=DefaultTrigger())
                | "CollectRoundings" >> beam.GroupByKey()
                | "RefuseRoundedIds" >> beam.FlatMap(_refuse_rounded_ids)
            )
        self._check_threshold(blocks, bad)
        return self._outputs(records, bad)


def _encode(mapping: ColumnMapping, batch: Batch) -> tuple[Records, Rounding]:
    watch = FeatureWatch()
    return encode_batch(batch, mapping, watch), watch.rounding


@no_annotations
def _refuse_rounded_ids(group: tuple[int, Iterable[Rounding]]) -> list[Any]:
    reduce(or_, group[1], Rounding()).refuse()
    return []


class _EncodeFn(beam.DoFn):
    """Encodes batches as blocks, and reports the features' kinds and rounding for later checks."""

    def __init__(
        self, mapping: ColumnMapping, sets_aside: bool, reports_forms: bool, is_bounded: bool
    ) -> None:
        self._mapping, self._sets_aside, self._reports_forms = mapping, sets_aside, reports_forms
        self._is_bounded, self._rounding = is_bounded, Rounding()

    def start_bundle(self) -> None:
        # Each bundle reports anew, because the output of an earlier one may have been lost.
        self._forms: dict[str, str] = {}
        if self._is_bounded:
            self._rounding = Rounding()

    @no_annotations
    def process(self, element: object) -> Iterator[Block | TaggedOutput]:
        for batch in bounded(element, self._mapping):
            mapping = with_carried(self._mapping, batch.data.schema)
            encode = partial(_encode, mapping)
            outputs = list(work_on_rows(batch, encode, self._sets_aside)) if len(batch) else []
            if self._reports_forms and outputs:
                yield from self._report_forms(batch, mapping)
            for output in outputs:
                if isinstance(output, TaggedOutput):
                    yield output
                    continue
                records, rounding = output
                yield from self._report_rounding(rounding)
                count("rows_encoded", len(records))
                yield Block(records)

    def _report_rounding(self, rounding: Rounding) -> Iterator[TaggedOutput]:
        """Reports the bundle's `Rounding` if it has changed, to be judged after the last row.

        A stream has no end, so there each worker judges at once by what it has seen.
        """
        known, self._rounding = self._rounding, self._rounding | rounding
        if not self._is_bounded:
            self._rounding.refuse()
        elif self._rounding != known:
            yield TaggedOutput("roundings", (0, self._rounding))

    def _report_forms(self, batch: Batch, mapping: ColumnMapping) -> Iterator[TaggedOutput]:
        """Reports each feature's kind when its first values come. A second kind is an error."""
        rows = batch.data
        for leaf in checked_leaves(rows.schema, mapping, batch.absent_columns):
            form = leaf.kind.label + (f" ({leaf.time_meaning})" if leaf.time_meaning else "")
            name = leaf.name + " (a feature list)" * leaf.is_sequence
            if leaf.kind is Kind.NONE or self._forms.get(name) == form:
                continue
            if leaf.null_fill is not None or rows.column(leaf.route[0]).null_count < len(rows):
                check_agreement(name, sorted({self._forms.setdefault(name, form), form}), _ONE_TYPE)
                yield TaggedOutput("forms", (name, [form]))
