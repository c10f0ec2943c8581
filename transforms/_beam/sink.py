"""The steps that write a collection of blocks to shards, and publish those."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._errors import OptionError
from beam_tfrecord._kernels import framing
from beam_tfrecord._output.destination import Destination
from beam_tfrecord._output.publishing import publish
from beam_tfrecord._output.shards import Placed, Shard, ShardWriter, write_shards

from .coders import Block, KeyedBlock, NumberedBlock
from .counters import count
from .deferred import Deferred


def write_blocks(
    blocks: beam.PCollection, destination: Deferred[Destination], shards: int
) -> beam.PCollection:
    """Writes keyed blocks to `shards` staged files for each key, or with 0, one per bundle."""
    if not shards:
        return blocks | "Write" >> beam.ParDo(_WriteBundlesFn(destination)).with_output_types(Shard)
    return deal(blocks, shards) | "Write" >> beam.FlatMap(
        _write_group, destination
    ).with_output_types(Shard)


def deal(blocks: beam.PCollection, shards: int, to_every_shard: bool = False) -> beam.PCollection:
    """Shares out keyed blocks evenly, and groups them by key and shard number."""
    return (
        blocks
        | "Deal" >> beam.ParDo(_DealFn(shards, to_every_shard)).with_output_types(NumberedBlock)
        | "GroupByShard" >> beam.GroupByKey()
    )


def finalize(shards: beam.PCollection, destination: Deferred[Destination]) -> beam.PCollection:
    """Publishes the shards once all are whole, even if there is none, and gives their paths."""
    return (
        shards.pipeline
        | "Once" >> beam.Impulse()
        | "Finalize"
        >> beam.ParDo(_FinalizeFn(destination), beam.pvalue.AsIter(shards)).with_output_types(str)
    )


class _FinalizeFn(beam.DoFn):
    def __init__(self, destination: Deferred[Destination]) -> None:
        self._destination = destination

    @no_annotations
    def process(self, _: bytes, shards: Iterable[Shard]) -> list[str]:
        return [file.path for file in publish(self._destination.get(), shards, count)]


@no_annotations
def _write_group(
    group: tuple[tuple[str, int], Iterable[Block]], destination: Deferred[Destination]
) -> list[Shard]:
    (key, number), blocks = group
    placed = (Placed(key, number, block.records) for block in blocks)
    return write_shards(placed, destination.get(), count)


def check_shard_count(destination: Destination, planned: int) -> None:
    """Refuses a path, given at run time, whose `@N` differs from what the graph was built for."""
    names = destination.base.names
    if names.count != planned:
        raise OptionError(
            f"{names.unsharded}: a shard count in a path that is given at run time "
            "comes too late.\n"
            "Pass num_shards when the pipeline is built."
        )


class _WriteBundlesFn(beam.DoFn):
    def __init__(self, destination: Deferred[Destination]) -> None:
        self._destination = destination
        self._writer: ShardWriter | None = None

    def start_bundle(self) -> None:
        self.teardown()  # The last bundle may have failed in another step.

    @no_annotations
    def process(self, keyed: KeyedBlock) -> Iterable[Shard]:
        if self._writer is None:
            check_shard_count(self._destination.get(), 0)
            self._writer = ShardWriter(self._destination.get(), count)
            self._position = time.time_ns()  # Files are numbered in the order they were begun.
        key, block = keyed
        with self._writer:
            self._writer.write(Placed(key, self._position, block.records))
        return ()

    def finish_bundle(self) -> Iterable[Any]:
        if self._writer is None:
            return ()
        with self._writer:
            return list(map(GlobalWindows.windowed_value_at_end_of_window, self._writer.close()))

    def teardown(self) -> None:
        if self._writer is not None:
            self._writer.abandon()
        self._writer = None


class _DealFn(beam.DoFn):
    """Cuts each block into a run for each shard.

    The shards take turns at getting the records that are left over, which keeps them even.
    """

    def __init__(self, shards: int, to_every_shard: bool) -> None:
        self._shards, self._to_every_shard = shards, to_every_shard

    def start_bundle(self) -> None:
        self._next: dict[str, int] = {}

    @no_annotations
    def process(self, keyed: KeyedBlock) -> Iterator[NumberedBlock]:
        key, block = keyed
        size, left_over = divmod(len(block.records), self._shards)
        if key not in self._next:  # A checksum differs between bundles, but not between runs.
            self._next[key] = framing.masked_crc(block.records[0].as_buffer()) % self._shards
        first = self._next[key]
        self._next[key] = (first + left_over) % self._shards
        start = 0
        for turn in range(self._shards if size or self._to_every_shard else left_over):
            end = start + size + (turn < left_over)
            yield (key, (first + turn) % self._shards), Block(block.records[start:end])
            start = end
