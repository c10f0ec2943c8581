"""A shuffle whose buckets lie in the runner's GroupByKey, in place of files.

It scatters and permutes as a shuffle in files does. Blocks carry a key, so that one shuffle can
mix several splits, each by itself.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import apache_beam as beam
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._arrow.records import BATCH_BYTES, Records, framed_bytes, partition
from beam_tfrecord._conversion.job import Job
from beam_tfrecord._conversion.shuffle import Scatterer, fingerprint, permute, permute_in_files

from .blocks import Block, KeyedBlock, NumberedBlock
from .deferred import Deferred
from .element_lists import ANY_TIME, GatherFn
from .metrics import count
from .rounds import JobArgument

# With more buckets, each block would be cut into blocks of a few records, and Beam has a cost for
# each of those.
_MOST_BUCKETS = 4096
# With more buckets than this, blocks are joined before scattering, or each bucket would get only
# tiny blocks.
_FEW_BUCKETS = 32
_JOINED_BYTES = 8 * BATCH_BYTES


def add_bucket_counts(blocks: beam.PCollection, bucket_bytes: int) -> beam.PCollection:
    """Adds to each block's key how many buckets all the records of that key and window need."""
    sizes = (
        blocks
        | "Measure" >> beam.Map(_measure).with_output_types(tuple[str, int])
        | "Total" >> beam.CombinePerKey(sum)
    )
    counting = beam.Map(_with_bucket_count, bucket_bytes, beam.pvalue.AsDict(sizes))
    return blocks | "CountBuckets" >> counting.with_output_types(NumberedBlock)


def scatter_and_permute(blocks: beam.PCollection, seed: int, job: JobArgument) -> beam.PCollection:
    """Mixes blocks that come with their output's key and its number of buckets."""
    return (
        blocks
        | "Scatter" >> beam.ParDo(_ScatterToKeysFn(seed)).with_output_types(NumberedBlock)
        | "Group" >> beam.GroupByKey()
        | "Permute" >> beam.FlatMap(_permute, job).with_output_types(KeyedBlock)
    )


def bucket_count(size: int, bucket_bytes: int) -> int:
    return min(size // bucket_bytes + 1, _MOST_BUCKETS)


@no_annotations
def _measure(keyed: KeyedBlock) -> tuple[str, int]:
    key, block = keyed
    return key, framed_bytes(block.records)


@no_annotations
def _with_bucket_count(
    keyed: KeyedBlock, bucket_bytes: int, sizes: Mapping[str, int]
) -> NumberedBlock:
    key, block = keyed
    return (key, bucket_count(sizes.get(key, 0), bucket_bytes)), block


class _ScatterToKeysFn(GatherFn):
    """Cuts blocks into a block for each random bucket, keyed by the bucket's number."""

    def __init__(self, seed: int) -> None:
        super().__init__(ANY_TIME, _JOINED_BYTES)
        self._seed = seed

    def start_bundle(self) -> None:
        super().start_bundle()
        self._scatterers: dict[tuple[str, int], Scatterer] = {}

    def size_of(self, element: NumberedBlock) -> int:
        (_, buckets), block = element
        return _JOINED_BYTES if buckets <= _FEW_BUCKETS else framed_bytes(block.records)

    def convert(self, elements: list[NumberedBlock]) -> Iterator[NumberedBlock]:
        for (key, buckets), group in groupby(sorted(elements, key=itemgetter(0)), itemgetter(0)):
            batches = [block.records for _, block in group]
            scatter = self._scatterers.setdefault(
                (key, buckets), Scatterer(self._seed, buckets, key)
            )
            for bucket, records in enumerate(partition(batches, scatter(batches), buckets)):
                if len(records):
                    yield (key, bucket), Block(records)


@no_annotations
def _permute(
    group: tuple[tuple[str, int], Iterable[Block]],
    job: Deferred[Job],
    window: Any = beam.DoFn.WindowParam,
) -> Iterator[KeyedBlock]:
    (key, bucket), blocks = group
    count("shuffle_buckets")
    name, batches = f"{key}/{window.end.micros}/{bucket}", (block.records for block in blocks)
    with job.get().supervisor.watching():
        yield from ((key, Block(batch)) for batch in _permute_bucket(name, batches, job.get()))


def _permute_bucket(name: str, batches: Iterator[Records], job: Job) -> Iterator[Records]:
    """Permutes a bucket in memory or, if it proves far larger than was planned, in files."""
    held, size = deque[Records](), 0
    while size <= 2 * job.sizes.largest_bucket:
        if (records := next(batches, None)) is None:
            # The runner delivers the blocks in any order, so they are sorted first.
            yield from permute(sorted(held, key=fingerprint), job.seed, name)
            return
        held.append(records)
        size += framed_bytes(records)
    bucket_job = replace(job, shuffle_folder=job.shuffle_folder or job.spill_folder.folder)
    # This bucket gets a folder of its own, since other buckets may still be in use when it is
    # deleted.
    bucket_job = bucket_job.for_another_run()
    every = chain((held.popleft() for _ in range(len(held))), batches)
    try:
        yield from permute_in_files(name, every, bucket_job, job.sizes.most_buckets)
    finally:
        bucket_job.spill_folder.discard()
