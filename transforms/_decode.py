"""Decodes serialized Examples as Arrow batches."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations
from typing_extensions import Unpack

from beam_tfrecord._arrow.arrays import Indices, from_numbers
from beam_tfrecord._arrow.records import Records
from beam_tfrecord._arrow.schemas import as_arrow_schema
from beam_tfrecord._dataset.partitions import FolderColumns
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.decode import Decoder, in_slices
from beam_tfrecord._example.mapping import ColumnMapping, MappingOptions

from ._beam.blocks import Block, KeyedBlock, to_blocks
from ._beam.dead_letters import SettingAside, set_bad_rows_aside
from ._beam.element_lists import batching_resolution
from ._beam.metrics import count
from ._beam.outputs import SeveralOutputs, apply_tagged, with_workarounds
from ._beam.readers import blocks_with_paths


class ExamplesToRecordBatches(SettingAside):
    """Decodes a PCollection of serialized tf.Examples as RecordBatches.

    `with_exception_handling()` sets each bad record aside, as bytes.

    Example:
      ```python
      batches = records | ExamplesToRecordBatches(pa.schema([("fare", pa.float32())]))
      ```

    Args:
      schema: The schema of every batch, from `describe` or spelt as for `RowsToRecordBatches`;
        other features are skipped. Without one, each feature that occurs in a batch is a
        `large_list` column, as in tfx-bsl. If a described schema has partition columns, whose
        values are in folder names, exclude them or take the records straight from
        `ReadFromTFRecord`.
      sequence_examples: Whether the records are tf.SequenceExamples.
      **mapping: The options that the records were encoded with. A described schema has them.
    """

    def __init__(
        self,
        schema: object = None,
        *,
        sequence_examples: bool = False,
        **mapping: Unpack[MappingOptions],
    ) -> None:
        super().__init__()
        self._schema = None if schema is None else as_arrow_schema(schema)
        self._mapping = ColumnMapping.of(mapping)
        self._folders = FolderColumns(pa.schema([]) if schema is None else self._schema, mapping)
        options = self._folders.options_for_records
        self._new_decoder = partial(Decoder.of, self._schema, options, sequence_examples, True)
        self._new_decoder()  # It checks the schema and the options.

    def display_data(self) -> dict[str, str]:
        columns = "all" if self._schema is None else ", ".join(self._schema.names)[:500]
        return {"columns": columns, "mapping": self._mapping.describe()}

    def expand(self, records: beam.PCollection) -> SeveralOutputs:
        blocks = blocks_with_paths(records) if self._folders.fields else None
        folders = None if blocks is None else self._folders
        if blocks is None and self._folders.fields:
            names = [field.name for field in self._folders.fields]
            raise OptionError(
                f'column "{names[0]}" is in the names of folders, and only records that come '
                "straight from ReadFromTFRecord still know theirs.\nRead the rows with "
                f"ReadTableBatches, or go without it: exclude={names}."
            )
        if blocks is None:
            blocks = to_blocks(records, batching_resolution(records))
        decoding = beam.ParDo(_DecodeFn(self._new_decoder, folders, self._sets_aside))
        batches, bad = apply_tagged(blocks, "Decode", decoding, good=pa.RecordBatch, bad=Any)
        self._check_threshold(batches, bad)
        return self._outputs(with_workarounds(self, self._result(batches, folders)), bad)

    def _result(self, batches: beam.PCollection, folders: FolderColumns | None) -> beam.PCollection:
        """Returns the transform's output for the decoded batches. A subclass may convert them."""
        return batches


class _DecodeFn(beam.DoFn):
    def __init__(
        self, new_decoder: Callable[[], Decoder], folders: FolderColumns | None, sets_aside: bool
    ) -> None:
        self._new_decoder, self._folders, self._sets_aside = new_decoder, folders, sets_aside

    def setup(self) -> None:
        # It is made only once, since for a wide schema that takes longer than decoding a batch.
        self._decoder = self._new_decoder()

    @no_annotations
    def process(self, element: Block | KeyedBlock) -> Iterator[pa.RecordBatch | TaggedOutput]:
        decoder, folders = self._decoder, self._folders
        path, block = ("", element) if isinstance(element, Block) else element

        def decode(records: Records) -> list[pa.RecordBatch | TaggedOutput]:
            if self._sets_aside:
                return list(_decode_good_records(decoder, records))
            return [decoder(records)]

        for outputs in in_slices(block.records, decode, decoder.row_cells):
            rows = sum(len(item) for item in outputs if isinstance(item, pa.RecordBatch))
            count("records_decoded", rows)
            for item in outputs:
                is_rows = isinstance(item, pa.RecordBatch)
                yield folders.added_to(item, path) if folders and is_rows else item


def _decode_good_records(
    decoder: Decoder, records: Records
) -> Iterator[pa.RecordBatch | TaggedOutput]:
    def attempt(picks: Indices) -> pa.RecordBatch:
        return decoder(records if len(picks) == len(records) else records.take(from_numbers(picks)))

    def describe(index: int, reason: str) -> tuple[bytes, str]:
        return records[index].as_py(), reason

    return set_bad_rows_aside(len(records), attempt, describe)
