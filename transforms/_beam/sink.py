"""The steps that write blocks to shards and publish them, for one output or several."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_tfrecord._arrow.records import Records
from beam_tfrecord._errors import OptionError
from beam_tfrecord._kernels import framing
from beam_tfrecord._output.publishing import Output, Shard, ShardWriter, publish

from .coders import Block, Keyed, Numbered
from .counters import count
from .deferred import Deferred
from .step import UnhintedFn, step

Outputs: TypeAlias = Deferred[list[Output]]


def write_blocks(blocks: beam.PCollection, outputs: Outputs, shards: int) -> beam.PCollection:
    """From `(output number, block)` to staged shards: so many for each output, or one a bundle."""
    if not shards:
        return blocks | "Write" >> step(_WriteBundlesFn(outputs))
    return deal(blocks, shards) | "Write" >> step(_write_group, outputs)


def deal(blocks: beam.PCollection, shards: int, to_every_shard: bool = False) -> beam.PCollection:
    """Groups blocks by `(output number, shard number)`."""
    return (
        blocks
        | "Deal" >> step(_DealFn(shards, to_every_shard), gives=Keyed)
        | "GroupByShard" >> beam.GroupByKey()
    )


def finalize(shards: beam.PCollection, outputs: Outputs) -> beam.PCollection:
    """Runs once, when every shard is whole and even if there is none. Gives the final paths."""
    once = shards.pipeline | "Once" >> beam.Impulse()
    return once | "Finalize" >> step(
        _finalize, outputs, side_input=beam.pvalue.AsIter(shards), gives=str
    )


def _finalize(_: bytes, outputs: Outputs, shards: Iterable[Any]) -> list[str]:
    return publish_and_count(outputs.get(), shards)


def publish_and_count(outputs: list[Output], shards: Iterable[Shard]) -> list[str]:
    paths = publish(outputs, list(shards))
    count("files_written", len(paths))
    return paths


def write_counted(writer: ShardWriter, records: Records) -> None:
    writer.write(records)
    count("batches_written")
    count("records_written", len(records))


def close_counted(writer: ShardWriter) -> list[Shard]:
    shards = writer.close()
    count("bytes_before_compression", sum(shard.framed_bytes for shard in shards))
    count("bytes_after_compression", sum(shard.size for shard in shards))
    return shards


@contextmanager
def abandoning(writers: Iterable[ShardWriter]) -> Iterator[None]:
    """If the block fails, the writers' unfinished files go."""
    try:
        yield
    except BaseException:
        for writer in writers:
            writer.abandon()
        raise


def write_all(writer: ShardWriter, blocks: Iterable[Block]) -> list[Shard]:
    with abandoning([writer]):
        for block in blocks:
            write_counted(writer, block.records)
        return close_counted(writer)


def _write_group(group: tuple[tuple[int, int], Iterable[Block]], outputs: Outputs) -> list[Any]:
    (index, shard), blocks = group
    return write_all(ShardWriter(outputs.get()[index], index, shard), blocks)


def check_shard_count(output: Output, planned: int) -> None:
    if output.names.count != planned:
        raise OptionError(
            f"{output.names.unsharded}: a shard count in a path that is given at run time "
            "comes too late.\n"
            "Pass num_shards when the pipeline is built."
        )


class _WriteBundlesFn(UnhintedFn):
    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self._writers: dict[int, ShardWriter] = {}

    def start_bundle(self) -> None:
        self.teardown()  # The last bundle may have failed in another step.

    def process(self, numbered: Numbered) -> None:
        index, block = numbered
        if index not in self._writers:
            output = self._outputs.get()[index]
            check_shard_count(output, 0)
            self._writers[index] = ShardWriter(output, index)
        with abandoning(self._writers.values()):
            write_counted(self._writers[index], block.records)

    def finish_bundle(self) -> Iterator[Any]:
        with abandoning(self._writers.values()):
            shards = [shard for writer in self._writers.values() for shard in close_counted(writer)]
        self._writers = {}
        return map(GlobalWindows.windowed_value_at_end_of_window, shards)

    def teardown(self) -> None:
        for writer in self._writers.values():
            writer.abandon()
        self._writers = {}


class _DealFn(UnhintedFn):
    """Cuts each block into a run for each shard. The odd records go round, to keep shards even."""

    def __init__(self, shards: int, to_every_shard: bool) -> None:
        self._shards, self._to_every_shard = shards, to_every_shard

    def start_bundle(self) -> None:
        self._next: dict[int, int] = {}

    def process(self, numbered: Numbered) -> Iterator[Keyed]:
        index, block = numbered
        size, odd = divmod(len(block.records), self._shards)
        if index not in self._next:  # It differs between bundles, but not between runs.
            self._next[index] = framing.masked_crc(block.records[0].as_buffer()) % self._shards
        first = self._next[index]
        self._next[index] = (first + odd) % self._shards
        start = 0
        for turn in range(self._shards if size or self._to_every_shard else odd):
            end = start + size + (turn < odd)
            yield (index, (first + turn) % self._shards), Block(block.records[start:end])
            start = end
