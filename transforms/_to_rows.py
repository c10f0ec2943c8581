"""Decodes serialized Examples as Beam rows."""

from operator import attrgetter
from typing import Any

import apache_beam as beam
from apache_beam.typehints.schemas import (
    named_fields_from_element_type,
)
from typing_extensions import Unpack

from beam_tfrecord._arrow.records import as_records
from beam_tfrecord._dataset.partitions import FolderColumns
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.mapping import MappingOptions

from ._beam.outputs import SeveralOutputs
from ._beam.schema_rows import as_rows, row_converter
from ._decode import ExamplesToRecordBatches


class ExamplesToRows(ExamplesToRecordBatches):
    """Decodes serialized tf.Examples as rows that have a Beam schema.

    They feed `to_dataframe`, `WriteToParquet` and Beam YAML. Dates, times and decimals become
    text. The input may also be rows of one bytes field, as YAML's `ReadFromTFRecord` gives.

    Example:
      ```python
      rows = records | ExamplesToRows("fare:FLOAT,payment:STRING")
      ```

    Args:
      schema: The rows' schema, from `describe` or spelt as for `RowsToRecordBatches`.
      sequence_examples: Whether the records are tf.SequenceExamples.
      **mapping: The options that the records were encoded with. A described schema has them.
    """

    def __init__(
        self, schema: Any, *, sequence_examples: bool = False, **mapping: Unpack[MappingOptions]
    ) -> None:
        if schema is None:
            raise OptionError("ExamplesToRows needs a schema. describe(pattern).schema gives one.")
        super().__init__(schema, sequence_examples=sequence_examples, **mapping)
        self._no_rows = self._new_decoder()(as_records([]))
        if not self._no_rows.num_columns and not self._folders.fields:
            raise OptionError("A Beam row needs a field. Keep at least one column.")
        row_converter(self._no_rows.schema)  # It checks the names.

    def expand(self, records: beam.PCollection) -> SeveralOutputs:
        try:
            [(name, _)] = named_fields_from_element_type(records.element_type)
        except (TypeError, ValueError):  # They are plain bytes.
            return super().expand(records)
        return super().expand(
            records | "Unwrap" >> beam.Map(attrgetter(name)).with_output_types(bytes)
        )

    def _result(self, batches: beam.PCollection, folders: FolderColumns | None) -> beam.PCollection:
        schema = folders.schema_with(self._no_rows.schema) if folders else self._no_rows.schema
        return as_rows(batches, schema)
