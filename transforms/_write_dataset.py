"""Writes a collection of batches, frames or rows as a data set."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations
from typing_extensions import Unpack

from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import is_data_frame
from beam_tfrecord._arrow.schemas import as_arrow_schema
from beam_tfrecord._conversion.inputs import BatchRouter, TableInput
from beam_tfrecord._conversion.job import new_job
from beam_tfrecord._conversion.options import ConversionOptions, JobOptions, SinkOptions
from beam_tfrecord._conversion.receipts import describer
from beam_tfrecord._conversion.routes import Routing, Splits
from beam_tfrecord._conversion.summary import Summary
from beam_tfrecord._errors import DataError, OptionError
from beam_tfrecord._example.encode import as_arrow, is_tabular
from beam_tfrecord._example.frames import frame_rows, is_selected
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._options import defaults_of, lists_options, with_defaults
from beam_tfrecord._output.destination import data_set_names
from beam_tfrecord._rows.schema_casts import cast_to_schema
from beam_tfrecord._rows.value_kinds import dict_maker

from ._beam.dead_letters import SettingAside
from ._beam.deferred import PathOrProvider
from ._beam.element_lists import ANY_TIME, EXACT_TIMES
from ._beam.metrics import count
from ._beam.outputs import SeveralOutputs, apply_tagged, with_workarounds
from ._beam.readers import check_output, with_origins
from ._beam.rounds import GraphJob
from ._beam.sink import in_global_window, write_and_publish
from ._beam.user_batches import bounded, work_on_rows
from ._rows import ToBatchesFn


class WriteDataset(SettingAside):
    """Writes batches, frames or rows as TFRecord files with a manifest, and returns their paths.

    It does after any step what `TableToTFRecord` does after reading: it encodes, splits,
    partitions, shuffles and shards. `with_exception_handling()` sets each bad row aside.

    Example:
      ```python
      paths = (
          pipeline
          | ReadTableBatches("rides/")
          | beam.Map(lambda batch: batch.to_pandas().eval("total = fare + tip"))
          | WriteDataset("out/rides.tfrecord.gz", splits={"train": 4, "eval": 1}, shuffle=True)
      )
      ```

    Args:
      output: As for `ParquetToTFRecord`.
      schema: The rows' types, spelt as for `RowsToRecordBatches`. Every batch is cast to it, where
        no value changes. Without one, types that encode alike are merged, and others are an error.
      split: The one split to write and to replace. The data set's other splits stay.
      **options: Those of `ParquetToTFRecord` that do not concern the input's files.
    """

    @lists_options(defaults_of(JobOptions), takes_mapping=True)
    def __init__(
        self,
        output: PathOrProvider,
        schema: Any = None,
        *,
        split: str | None = None,
        **options: Unpack[SinkOptions],
    ) -> None:
        super().__init__()
        if with_defaults(SinkOptions, options)["manifest"] is False:
            raise OptionError("WriteDataset always writes a manifest. Leave manifest out.")
        checked = with_defaults(ConversionOptions, {**options, "manifest": True})
        make = partial(new_job, reads_input=False, only_split=split)
        self._job = GraphJob.of(data_set_names, [output], checked, make)
        self._table = TableInput(checked, None if split is None else Splits(only=split))
        self._schema = None if schema is None else as_arrow_schema(schema).remove_metadata()
        self._reading = reading = self._table.reading
        if self._schema is not None and reading.columns:  # Its columns are checked, written or not.
            self._reading = replace(reading, columns=(*reading.columns, *self._schema.names))

    def display_data(self) -> dict[str, object]:
        return {**self._job.display_data(), "mapping": self._table.route.mapping.describe()}

    def expand(self, elements: beam.PCollection) -> SeveralOutputs:
        if not isinstance(elements, beam.PCollection):
            raise OptionError("WriteDataset takes a collection. For files, use TableToTFRecord.")
        if not elements.is_bounded:
            raise OptionError(
                "WriteDataset publishes one whole data set, so its input must end.\n"
                "To write a stream, use RecordBatchToExamples and WriteToTFRecord."
            )
        job = self._with_known_types(self._job.applied_to(elements.pipeline))
        check_output(job, elements, describer(job.job.known, job.job))
        batches, bad_rows = self._as_batches(in_global_window(with_origins(elements)))
        encoding = beam.ParDo(_RouteFn(self._table, self._reading, self._schema, self._sets_aside))
        routings, bad = apply_tagged(batches, "Encode", encoding, good=Routing, bad=Any)
        if bad_rows is not None and self._sets_aside:
            bad = (bad_rows, bad) | "MergeBad" >> beam.Flatten()
        paths = write_and_publish(routings, job, self._check_threshold(routings, bad))
        return self._outputs(with_workarounds(self, paths), bad)

    def _with_known_types(self, job: GraphJob) -> GraphJob:
        """Returns the job with the description that a schema gives, even if no rows come."""
        if self._schema is None:
            return job
        try:
            description = BatchRouter(self._table).route_for(self._schema).description
        except OptionError:
            if self._table.route.mapping.exclude or self._table.route.mapping.columns:
                return job  # The options may name columns that are not written, and so not in it.
            raise
        return replace(job, job=replace(job.job, known=Summary(description=description)))

    def _as_batches(
        self, elements: beam.PCollection
    ) -> tuple[beam.PCollection, beam.PCollection | None]:
        """Returns the elements with any rows among them collected, and the rows that are bad."""
        if elements.element_type in (Batch, pa.RecordBatch, pa.Table):
            return elements, None
        resolution = ANY_TIME if self._threshold_windowing is None else EXACT_TIMES
        collect = _CollectFn(elements, self._schema, self._sets_aside, resolution, "WriteDataset")
        collect.reading = self._reading
        batches, bad, _ = apply_tagged(
            elements, "CollectRows", beam.ParDo(collect), good=Any, bad=Any, forms=Any
        )
        return batches, bad


class _CollectFn(ToBatchesFn):
    """Collects rows into batches, and passes on what is a batch already."""

    reading: ColumnMapping  # selects the columns that the job needs

    def add(self, element: Any, windows: Sequence[object], micros: int) -> Iterable[Any]:
        if type(element) is not dict and is_tabular(element):
            if self._infers or not is_data_frame(element):
                return [element]
            with suppress(DataError):
                return [as_arrow(element, self.reading)]
            # A column mixes types. As rows, each value is parsed or set aside by itself.
            add = partial(ToBatchesFn.add, self, windows=windows, micros=micros)
            return [batch for row in frame_rows(element) for batch in add(row)]
        return ToBatchesFn.add(self, element, windows, micros)

    def convert(self, elements: list[Any]) -> Iterator[Any]:
        if self.reading.columns or self.reading.exclude:
            elements = self._without_unneeded(elements)
        return super().convert(elements)

    def _without_unneeded(self, elements: list[Any]) -> list[Any]:
        """Makes nulls of the values that are not needed, so that those need not be convertible."""
        makers = {kind: dict_maker(kind) for kind in set(map(type, elements))}
        if not all(makers.values()):  # The conversion refuses what is no row.
            return elements
        rows = [makers[type(row)](row) for row in elements]  # type: ignore[misc]
        names = {name for name in set[object]().union(*rows) if isinstance(name, str)}
        unneeded = {name for name in names if not is_selected(name, self.reading)}
        if not self._infers:
            unneeded -= {field.name for field in self._schema if not pa.types.is_null(field.type)}
            added = sorted(unneeded.difference(self._schema.names))
            self._schema = pa.schema([*self._schema, *((name, pa.null()) for name in added)])
        if not unneeded:
            return elements
        return [{**row, **dict.fromkeys(unneeded & row.keys())} for row in rows]


class _RouteFn(beam.DoFn):
    def __init__(
        self, table: TableInput, reading: ColumnMapping, schema: pa.Schema | None, sets_aside: bool
    ) -> None:
        self._table, self._reading = table, reading
        self._schema, self._sets_aside = schema, sets_aside

    def setup(self) -> None:
        self._router = BatchRouter(self._table)

    @no_annotations
    def process(self, element: object) -> Iterator[Routing | TaggedOutput]:
        for batch in bounded(element, self._reading):
            if not len(batch) and not batch.data.num_columns:
                continue
            for output in work_on_rows(batch, self._route, self._sets_aside):
                if isinstance(output, Routing):
                    count("rows_encoded", output.rows - output.summary.left_out)
                    if output.summary.left_out:
                        count("rows_in_no_split", output.summary.left_out)
                yield output

    def _route(self, batch: Batch) -> Routing:
        if self._schema is not None:
            is_written = partial(is_selected, mapping=self._table.route.mapping)
            with batch.locating_errors():
                batch = replace(batch, data=cast_to_schema(batch.data, self._schema, is_written))
        return self._router(batch)
