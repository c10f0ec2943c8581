"""Decodes serialized Examples as Arrow batches."""

import copy
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations
from typing_extensions import Self, Unpack

from beam_tfrecord._arrow.arrays import Indices, from_numbers
from beam_tfrecord._example.decode import decode, schema_leaves
from beam_tfrecord._example.mapping import ColumnMapping, MappingOptions

from ._beam.applying import with_workarounds
from ._beam.blocks import to_blocks
from ._beam.coders import Block
from ._beam.counters import count
from ._beam.dead_letters import GoodAndBad, set_bad_rows_aside
from ._beam.gather import batching_resolution
from ._beam.tagged import SeveralOutputs, apply_tagged


class ExamplesToRecordBatches(beam.PTransform):
    """Decodes a PCollection of serialized tf.Examples as RecordBatches.

    Example:
      ```python
      batches = records | ExamplesToRecordBatches(pa.schema([("fare", pa.float32())]))
      ```

    Args:
      schema: The Arrow schema of every batch; other features are skipped. Without one, each
        feature that occurs in a batch is a `large_list` column, as in tfx-bsl.
      sequence_examples: Whether the records are tf.SequenceExamples.
      **mapping: The options that the records were encoded with.
    """

    def __init__(
        self,
        schema: pa.Schema | None = None,
        *,
        sequence_examples: bool = False,
        **mapping: Unpack[MappingOptions],
    ) -> None:
        super().__init__()
        self._schema, self._sequences = schema, sequence_examples
        self._mapping = ColumnMapping.of(mapping)
        self._sets_aside = False
        if schema is not None:
            schema_leaves(schema, self._mapping)

    def with_exception_handling(self) -> Self:
        """Returns a copy that sets each bad record aside, as bytes, and gives a `GoodAndBad`."""
        handling = copy.copy(self)
        handling._sets_aside = True
        return handling

    def display_data(self) -> dict[str, str]:
        columns = "all" if self._schema is None else ", ".join(self._schema.names)[:500]
        return {"columns": columns, "mapping": self._mapping.describe()}

    def expand(self, records: beam.PCollection) -> SeveralOutputs:
        blocks = to_blocks(records, batching_resolution(records))
        decoding = beam.FlatMap(
            _decode, self._schema, self._mapping, self._sequences, self._sets_aside
        )
        batches, bad = apply_tagged(blocks, "Decode", decoding, good=pa.RecordBatch, bad=Any)
        batches = with_workarounds(self, batches)
        return GoodAndBad(batches, bad) if self._sets_aside else batches


@no_annotations
def _decode(
    block: Block,
    schema: pa.Schema | None,
    mapping: ColumnMapping,
    sequences: bool,
    sets_aside: bool,
) -> Iterator[pa.RecordBatch | TaggedOutput]:
    records = block.records

    def attempt(picks: Indices) -> pa.RecordBatch:
        chosen = records if len(picks) == len(records) else records.take(from_numbers(picks))
        return decode(chosen, schema, mapping, sequences)

    def describe(index: int, reason: str) -> tuple[bytes, str]:
        return records[index].as_py(), reason

    if sets_aside:
        outputs = list(set_bad_rows_aside(len(records), attempt, describe))
    else:
        outputs = [decode(records, schema, mapping, sequences)]
    count("records_decoded", sum(len(item) for item in outputs if isinstance(item, pa.RecordBatch)))
    yield from outputs
