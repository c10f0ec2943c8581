"""Converts between a PCollection of records and one of blocks, at both ends of a transform.

Beam's batched DoFns pass whole batches to a fused step that takes them, and single records to
any other. But they work neither beside a second output nor in `finish_bundle`, and Flatten and
WindowInto break batches up. So inside a transform a batch travels as one element, a Block.
"""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, cast

import apache_beam as beam
import pyarrow as pa
from apache_beam.options.pipeline_options import TypeOptions
from apache_beam.typehints.batch import BatchConverter
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import (
    FRAMING_BYTES,
    Records,
    as_list,
    as_records,
    bounded,
    bytes_hint,
    join,
    pack,
    payload_bytes,
    unpack,
)
from beam_tfrecord._arrow.sizes import decoding_bytes
from beam_tfrecord._beam_workarounds import unbatch_on_old_runner
from beam_tfrecord._conversion.routes import Routing
from beam_tfrecord._errors import DataError
from beam_tfrecord._output.destination import ONLY_OUTPUT

from .element_lists import GatherFn, is_in_global_window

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
# With an output key, and the number of a shard or a bucket, or how many buckets the key has.
NumberedBlock: TypeAlias = tuple[tuple[str, int], Block]


class BlockCoder(beam.coders.Coder):
    """Writes a block's record count, and then its records packed as in a shuffle's runs."""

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


class _RecordsConverter(BatchConverter):
    """Tells Beam that a large_binary array is a batch of `bytes` elements."""

    def produce_batch(self, elements: Sequence[bytes]) -> Records:
        return as_records(elements)

    def explode_batch(self, batch: Records) -> Iterator[bytes]:
        return iter(as_list(batch))

    def combine_batches(self, batches: Sequence[Records]) -> Records:
        return join(batches)

    def get_length(self, batch: Records) -> int:
        return len(batch) or 1  # Beam uses it only for metrics, and 2.59 divides by it.

    def estimate_byte_size(self, batch: Records) -> int:
        return payload_bytes(batch)


@BatchConverter.register(name="beam_tfrecord")
def _records_converter(element_type: object, batch_type: object) -> BatchConverter:
    # Beam's own converter claims pa.Array, and cannot give bytes.
    if batch_type is not pa.LargeBinaryArray:
        raise TypeError("the batch type must be pyarrow.LargeBinaryArray")
    return _RecordsConverter(batch_type, bytes)


class _ToBlocksFn(GatherFn):
    """Makes a block of each batch, and gathers single records into blocks.

    Beam could gather them itself, but would hold thousands at a time, whatever their size.
    """

    def __init__(self, records: beam.PCollection, resolution: int, key: str | None) -> None:
        super().__init__(resolution, is_global=is_in_global_window(records))
        self._key = key

    def _block(self, records: Records) -> Block | KeyedBlock:
        return Block(records) if self._key is None else (self._key, Block(records))

    def size_of(self, element: object) -> int:
        if not isinstance(element, bytes | bytearray | memoryview):
            raise DataError(
                f"A record must be bytes, not {type(element).__name__}.\n"
                + bytes_hint(element, "Serialize it first, or give WriteToTFRecord a coder.")
            )
        return len(element) + FRAMING_BYTES

    def convert(self, elements: list[bytes]) -> Iterable[Block | KeyedBlock]:
        return [self._block(as_records(elements))]

    @no_annotations
    @beam.DoFn.yields_elements
    def process_batch(self, batch: pa.LargeBinaryArray) -> Iterable[Any]:
        if len(batch):
            yield self._block(as_records(batch))  # A user's batch may hold a null.


def to_blocks(records: beam.PCollection, resolution: int) -> beam.PCollection:
    """Returns the records as blocks. `resolution` is as for `GatherFn`."""
    return records | "Batch" >> beam.ParDo(
        _ToBlocksFn(records, resolution, None)
    ).with_output_types(Block)


def to_keyed_blocks(records: beam.PCollection, resolution: int) -> beam.PCollection:
    """Returns the records as blocks that all have the key of a job's only output.

    A shuffle and a sink take keyed blocks, because they can serve several outputs.
    """
    batching = beam.ParDo(_ToBlocksFn(records, resolution, ONLY_OUTPUT))
    return records | "Batch" >> batching.with_output_types(KeyedBlock)


class _YieldBatchesFn(beam.DoFn):
    @no_annotations
    @beam.DoFn.yields_batches
    def process(self, block: Block) -> Iterator[pa.LargeBinaryArray]:
        yield from bounded(block.records, decoding_bytes(block.records))

    def infer_output_type(self, input_type: object) -> type[bytes]:
        return bytes


@no_annotations
def _single_records(block: Block) -> list[bytes]:
    return as_list(block.records)


def from_blocks(blocks: beam.PCollection, label: str = "Emit") -> beam.PCollection:
    """Returns the blocks' records, which stay in batches if the next step takes batches."""
    options = blocks.pipeline.options.view_as(TypeOptions)
    # Beam's type checks at run time cannot handle batches.
    if options.runtime_type_check or options.performance_runtime_type_check:
        return blocks | label >> beam.FlatMap(_single_records).with_output_types(bytes)
    unbatch_on_old_runner(pa.LargeBinaryArray, as_list)
    return blocks | label >> beam.ParDo(_YieldBatchesFn())
