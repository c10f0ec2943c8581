"""A shuffle whose buckets lie in the runner's GroupByKey, in place of files.

It scatters and permutes as a shuffle in files does. Blocks carry a key, so that one shuffle can
mix several splits, each by itself.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

import apache_beam as beam
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._arrow.records import BATCH_BYTES, framed_bytes, partition
from beam_tfrecord._conversion.job import Job
from beam_tfrecord._conversion.shuffle import Scatterer, fingerprint, permute

from .blocks import Block, KeyedBlock, NumberedBlock
from .gather import ANY_TIME, GatherFn
from .metrics import count

_LOG = logging.getLogger("beam_tfrecord")
# With more buckets than this, blocks are joined before scattering, or their pieces would be tiny.
_FEW_BUCKETS = 32
_JOINED_BYTES = 8 * BATCH_BYTES


def measured(blocks: beam.PCollection, bucket_bytes: int) -> beam.PCollection:
    """Gives keyed blocks the number of buckets that their key's size in their window needs."""
    sizes = (
        blocks
        | "Measure" >> beam.Map(_measure).with_output_types(tuple[str, int])
        | "Total" >> beam.CombinePerKey(sum)
    )
    counting = beam.Map(_with_bucket_count, bucket_bytes, beam.pvalue.AsDict(sizes))
    return blocks | "CountBuckets" >> counting.with_output_types(NumberedBlock)


def scatter_and_permute(blocks: beam.PCollection, seed: int) -> beam.PCollection:
    """Mixes blocks that come with their output's key and its number of buckets."""
    return (
        blocks
        | "Scatter" >> beam.ParDo(_ScatterFn(seed)).with_output_types(NumberedBlock)
        | "Group" >> beam.GroupByKey()
        | "Permute" >> beam.FlatMap(_permute, seed).with_output_types(KeyedBlock)
    )


def warn_of_unused_folder(job: Job) -> None:
    if job.shuffle_folder:
        _LOG.warning(
            "On Dataflow, in streaming and under a trigger the runner shuffles, so %s is not used.",
            job.shuffle_folder,
        )


def bucket_count(size: int, bucket_bytes: int) -> int:
    return size // bucket_bytes + 1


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


class _ScatterFn(GatherFn):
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
    group: tuple[tuple[str, int], Iterable[Block]], seed: int, window: Any = beam.DoFn.WindowParam
) -> Iterator[KeyedBlock]:
    (key, bucket), blocks = group
    # The runner delivers them in any order.
    batches = sorted((block.records for block in blocks), key=fingerprint)
    count("shuffle_buckets")
    for batch in permute(batches, seed, f"{key}/{window.end.micros}/{bucket}"):
        yield key, Block(batch)
