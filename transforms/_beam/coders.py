"""How batches cross between workers. A pickled slice would carry its whole parent."""

from typing import Any, TypeAlias

import apache_beam as beam
import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import byte_strings, from_byte_strings
from beam_tfrecord._arrow.records import Records, payload_bytes

_COUNT_BYTES = 8


class Block:
    """A batch of records as one element, which Beam can flatten, window and shuffle whole."""

    __slots__ = ("records",)

    def __init__(self, records: Records) -> None:
        self.records = records


Numbered: TypeAlias = tuple[int, Block]  # with the number of the output that it is for
Keyed: TypeAlias = tuple[tuple[int, int], Block]  # and with that of a shard or bucket


class BlockCoder(beam.coders.Coder):
    """The record count, the offsets, and the records' bytes."""

    def encode(self, block: Block) -> bytes:
        offsets, data = byte_strings(block.records)
        count = len(block.records).to_bytes(_COUNT_BYTES, "little")
        return b"".join([count, (offsets - offsets[0]).data, data[offsets[0] : offsets[-1]]])

    def decode(self, encoded: bytes) -> Block:
        count = int.from_bytes(encoded[:_COUNT_BYTES], "little")
        offsets = np.frombuffer(encoded, np.int64, count + 1, _COUNT_BYTES)
        return Block(
            from_byte_strings(offsets, memoryview(encoded)[_COUNT_BYTES + offsets.nbytes :])
        )

    def estimate_size(self, block: Block) -> int:
        return payload_bytes(block.records) + 8 * len(block.records)

    def is_deterministic(self) -> bool:
        return True

    def to_type_hint(self) -> type[Block]:
        return Block


class RecordBatchCoder(beam.coders.Coder):
    """Arrow's own stream format."""

    def encode(self, batch: pa.RecordBatch) -> bytes:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return bytes(sink.getvalue())

    def decode(self, encoded: bytes) -> pa.RecordBatch:
        return pa.ipc.open_stream(encoded).read_next_batch()

    def estimate_size(self, batch: pa.RecordBatch) -> int:
        return int(batch.get_total_buffer_size())

    def to_type_hint(self) -> Any:
        return pa.RecordBatch


beam.coders.registry.register_coder(Block, BlockCoder)
if isinstance(beam.coders.registry.get_coder(pa.RecordBatch), beam.coders.FastPrimitivesCoder):
    beam.coders.registry.register_coder(pa.RecordBatch, RecordBatchCoder)
