"""Coders that send batches between workers. A pickled slice would carry its whole parent."""

import pickle
from dataclasses import replace
from typing import TypeAlias, cast

import apache_beam as beam
import pyarrow as pa

from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import Records, pack, payload_bytes, unpack
from beam_tfrecord._conversion.routes import Routing

BYTES_CODER = beam.coders.BytesCoder()

_COUNT_BYTES = 8


def is_plain_bytes(coder: beam.coders.Coder) -> bool:
    """Returns whether a user's coder leaves records as they are. A subclass may not."""
    return type(coder) is beam.coders.BytesCoder


class Block:
    """A batch of records as one element, which Beam can flatten, window and shuffle whole."""

    __slots__ = ("records",)

    def __init__(self, records: Records) -> None:
        self.records = records


KeyedBlock: TypeAlias = tuple[str, Block]  # with an output key, or a file's path
NumberedBlock: TypeAlias = tuple[tuple[str, int], Block]  # and with a shard's or bucket's number


class BlockCoder(beam.coders.Coder):
    """Writes a block as its record count, and then packed as a shuffle's runs are."""

    def encode(self, block: Block) -> bytes:
        return b"".join([len(block.records).to_bytes(_COUNT_BYTES, "little"), *pack(block.records)])

    def decode(self, encoded: bytes) -> Block:
        count = int.from_bytes(encoded[:_COUNT_BYTES], "little")
        return Block(unpack(memoryview(encoded)[_COUNT_BYTES:], count))

    def estimate_size(self, block: Block) -> int:
        return payload_bytes(block.records) + 4 * len(block.records)

    def is_deterministic(self) -> bool:
        return True

    def to_type_hint(self) -> type[Block]:
        return Block


class RecordBatchCoder(beam.coders.Coder):
    """Writes a RecordBatch in Arrow's own stream format."""

    def encode(self, batch: pa.RecordBatch) -> bytes:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return bytes(sink.getvalue())

    def decode(self, encoded: bytes) -> pa.RecordBatch:
        return pa.ipc.open_stream(encoded).read_next_batch()

    def estimate_size(self, batch: pa.RecordBatch) -> int:
        return int(batch.get_total_buffer_size())

    def to_type_hint(self) -> type[pa.RecordBatch]:
        return cast(type, pa.RecordBatch)


class BatchCoder(beam.coders.Coder):
    """Writes a source's rows as a RecordBatch, with their origin beside them."""

    def encode(self, batch: Batch) -> bytes:
        return pickle.dumps(replace(batch, data=RecordBatchCoder().encode(batch.data)))

    def decode(self, encoded: bytes) -> Batch:
        batch: Batch = pickle.loads(encoded)
        return replace(batch, data=RecordBatchCoder().decode(batch.data))

    def estimate_size(self, batch: Batch) -> int:
        return RecordBatchCoder().estimate_size(batch.data)

    def to_type_hint(self) -> type[Batch]:
        return Batch


class RoutingCoder(beam.coders.Coder):
    """Pickles a routing. Between fused steps Beam only asks for its size, which is quick here."""

    def encode(self, routing: Routing) -> bytes:
        return pickle.dumps(routing)

    def decode(self, encoded: bytes) -> Routing:
        return cast(Routing, pickle.loads(encoded))

    def estimate_size(self, routing: Routing) -> int:
        return sum(payload_bytes(records) for _, records in routing.by_key)

    def to_type_hint(self) -> type[Routing]:
        return Routing


beam.coders.registry.register_coder(Routing, RoutingCoder)
beam.coders.registry.register_coder(Block, BlockCoder)
beam.coders.registry.register_coder(Batch, BatchCoder)
