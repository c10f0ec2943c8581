"""Between Arrow batches and serialized Examples."""

from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam
import pyarrow as pa
from typing_extensions import Unpack

from beam_tfrecord._arrow.arrays import Indices, from_numbers, take_rows
from beam_tfrecord._arrow.origin import Origin, without_origin
from beam_tfrecord._arrow.sizing import bounded_batches
from beam_tfrecord._errors import RowError
from beam_tfrecord._example.decode import decode, schema_leaves
from beam_tfrecord._example.encode import as_arrow, checked_leaves, encode, naming_the_file
from beam_tfrecord._example.mapping import Mapping, MappingOptions

from ._beam.blocks import from_blocks, to_blocks
from ._beam.coders import Block
from ._beam.counters import count
from ._beam.dead_letters import BAD, CanSetAside, good_and_bad
from ._beam.gather import batching_resolution
from ._beam.step import step, with_second_outputs


class RecordBatchToExamples(CanSetAside):
    """Encodes RecordBatches, Tables or DataFrames as a PCollection of serialized tf.Examples.

    Args:
      sequence_columns: List columns to write as feature lists, which makes the records
        tf.SequenceExamples. The other columns are their context.
      **mapping: `columns`, `rename`, `cast`, `nulls`, `empty_lists`, `null_items`, `time_unit`
        and `uint64`, as docs/mapping.md describes them.
    """

    def __init__(
        self, *, sequence_columns: Sequence[str] | None = None, **mapping: Unpack[MappingOptions]
    ) -> None:
        super().__init__()
        self._mapping = Mapping.of(mapping, sequence_columns)

    def display_data(self) -> dict[str, str]:
        return {"mapping": self._mapping.describe()}

    def expand(self, batches: beam.PCollection) -> Any:
        encoding = step(_encode, self._mapping, self._sets_aside, gives=Block, shows=self)
        blocks, bad = with_second_outputs(batches, "Encode", encoding, BAD)
        return self._result(from_blocks(blocks), bad)


def _encode(element: Any, mapping: Mapping, sets_aside: bool) -> Iterator[Any]:
    start = 0
    for batch in bounded_batches(as_arrow(element, mapping)):
        if sets_aside:
            outputs = list(_encode_good_rows(batch, mapping))
        else:
            try:
                outputs = [Block(encode(batch, mapping))]
            except RowError as error:
                raise error if Origin.of(batch) else error.moved(start + error.row) from None
        start += len(batch)
        count("rows_encoded", sum(len(item.records) for item in outputs if isinstance(item, Block)))
        yield from outputs


def _encode_good_rows(batch: pa.RecordBatch, mapping: Mapping) -> Iterator[Any]:
    origin, rows = Origin.of(batch), without_origin(batch)
    with naming_the_file(batch):
        leaves = checked_leaves(batch, mapping)

    def describe(index: int, reason: str) -> tuple[dict[str, Any], str]:
        row = {name: _as_python(rows.column(i)[index]) for i, name in enumerate(rows.schema.names)}
        return row, f"{origin.path}: row {origin.file_row(index)}: {reason}" if origin else reason

    return good_and_bad(
        len(rows), lambda picks: Block(encode(take_rows(rows, picks), mapping, leaves)), describe
    )


def _as_python(value: pa.Scalar) -> Any:
    try:
        return value.as_py()
    except (OverflowError, ValueError):  # Such as a year that Python's datetime lacks.
        return value.value if pa.types.is_temporal(value.type) else f"<{value.type}>"


class ExamplesToRecordBatches(CanSetAside):
    """Decodes a PCollection of serialized tf.Examples as RecordBatches.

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
        self._mapping = Mapping.of(mapping)
        if schema is not None:
            schema_leaves(schema, self._mapping)

    def display_data(self) -> dict[str, str]:
        columns = "all" if self._schema is None else ", ".join(self._schema.names)[:500]
        return {"columns": columns, "mapping": self._mapping.describe()}

    def expand(self, records: beam.PCollection) -> Any:
        blocks = to_blocks(records, batching_resolution(records))
        options = self._schema, self._mapping, self._sequences, self._sets_aside
        decoding = step(_decode, *options, gives=pa.RecordBatch, shows=self)
        return self._result(*with_second_outputs(blocks, "Decode", decoding, BAD))


def _decode(
    block: Block, schema: pa.Schema | None, mapping: Mapping, sequences: bool, sets_aside: bool
) -> Iterator[Any]:
    records = block.records

    def attempt(picks: Indices) -> pa.RecordBatch:
        chosen = records if len(picks) == len(records) else records.take(from_numbers(picks))
        return decode(chosen, schema, mapping, sequences)

    if sets_aside:
        outputs = list(
            good_and_bad(len(records), attempt, lambda i, reason: (records[i].as_py(), reason))
        )
    else:
        outputs = [decode(records, schema, mapping, sequences)]
    count("records_decoded", sum(len(item) for item in outputs if isinstance(item, pa.RecordBatch)))
    yield from outputs
