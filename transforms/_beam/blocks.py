"""The way in and out of every transform: between a PCollection of bytes and one of blocks.

Beam hands whole batches from a DoFn that yields them to a fused one that takes them, and single
records to anyone else. It cannot do so beside a second output or in `finish_bundle`, and Flatten
and WindowInto break batches up. So inside a transform, records travel as Block elements.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.options.pipeline_options import TypeOptions
from apache_beam.typehints.batch import BatchConverter

from beam_tfrecord._arrow.records import (
    FRAMING_BYTES,
    Records,
    as_list,
    as_records,
    bounded,
    join,
    payload_bytes,
    way_to_bytes,
)
from beam_tfrecord._errors import DataError

from .coders import Block, Numbered
from .gather import GatherFn
from .step import UnhintedFn, step


class _RecordsConverter(BatchConverter):
    def produce_batch(self, elements: Sequence[bytes]) -> Records:
        return as_records(elements)

    def explode_batch(self, batch: Records) -> Iterator[bytes]:
        return iter(as_list(batch))

    def combine_batches(self, batches: Sequence[Records]) -> Records:
        return join(batches)

    def get_length(self, batch: Records) -> int:
        return len(batch)

    def estimate_byte_size(self, batch: Records) -> int:
        return payload_bytes(batch)


@BatchConverter.register(name="beam_tfrecord")
def _records_converter(element_type: Any, batch_type: Any) -> BatchConverter:
    # Beam's own converter claims pa.Array, and cannot give bytes.
    if batch_type is not pa.LargeBinaryArray:
        raise TypeError("the batch type must be pyarrow.LargeBinaryArray")
    return _RecordsConverter(batch_type, bytes)


class _ToBlocksFn(GatherFn):
    """It takes single records too: otherwise Beam would hold thousands, whatever their size."""

    def size_of(self, element: Any) -> int:
        if not isinstance(element, bytes | bytearray | memoryview):
            raise DataError(
                f"A record must be bytes, not {type(element).__name__}.\n"
                + way_to_bytes(element, "Serialize it first, or give WriteToTFRecord a coder.")
            )
        return len(element) + FRAMING_BYTES

    def convert(self, elements: list[Any]) -> Iterable[Block]:
        return [Block(as_records(elements))]

    @beam.DoFn.yields_elements
    def process_batch(self, batch: pa.LargeBinaryArray) -> Iterable[Any]:
        yield Block(batch)


def to_blocks(records: beam.PCollection, resolution: int) -> beam.PCollection:
    return records | "Batch" >> step(_ToBlocksFn(resolution), gives=Block)


class _YieldBatchesFn(UnhintedFn):
    @beam.DoFn.yields_batches
    def process(self, block: Block) -> Iterator[pa.LargeBinaryArray]:
        yield from bounded(block.records)


def _single_records(block: Block) -> list[bytes]:
    return as_list(block.records)


def from_blocks(blocks: beam.PCollection, label: str = "Emit") -> beam.PCollection:
    options = blocks.pipeline.options.view_as(TypeOptions)
    # These checks know no batches.
    if options.runtime_type_check or options.performance_runtime_type_check:
        return blocks | label >> step(_single_records, gives=bytes)
    return blocks | label >> step(_YieldBatchesFn(), gives=bytes)


def numbered(blocks: beam.PCollection, shows: beam.PTransform) -> beam.PCollection:
    """Shuffles and sinks can serve several outputs. These blocks are for the first."""
    return blocks | "Number" >> step(_for_first_output, gives=Numbered, shows=shows)


def _for_first_output(block: Block) -> list[Numbered]:
    return [(0, block)]


def without_keys(keyed: beam.PCollection) -> beam.PCollection:
    return keyed | "DropKeys" >> step(_drop_key, gives=Block)


def _drop_key(keyed: tuple[Any, Block]) -> list[Block]:
    return [keyed[1]]
