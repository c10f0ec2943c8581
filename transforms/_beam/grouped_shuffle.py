"""A shuffle whose buckets lie in the runner's GroupByKey, in place of files.

Blocks carry an output key, so that one shuffle can mix several splits, each by itself.
"""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter

import apache_beam as beam
import numpy as np
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._arrow.arrays import byte_strings
from beam_tfrecord._arrow.records import BATCH_BYTES, Records, framed_bytes, join
from beam_tfrecord._conversion.shuffle import (
    Step,
    permute,
    random_for,
    scatter,
)
from beam_tfrecord._kernels import framing

from .blocks import from_blocks, to_keyed_blocks
from .coders import Block, KeyedBlock, NumberedBlock
from .counters import count
from .gather import ANY_TIME, GatherFn

# With more buckets than this, blocks are joined before scattering, or their pieces would be tiny.
_FEW_BUCKETS = 32
_JOINED_BYTES = 8 * BATCH_BYTES


def shuffle_records(
    records: beam.PCollection, seed: int | None, bucket_bytes: int
) -> beam.PCollection:
    """Mixes each window's records, after measuring them to choose the number of buckets."""
    blocks = to_keyed_blocks(records, ANY_TIME)
    sizes = (
        blocks
        | "Measure" >> beam.Map(_measure).with_output_types(tuple[str, int])
        | "Total" >> beam.CombinePerKey(sum)
    )
    counted = blocks | "CountBuckets" >> beam.Map(
        _with_bucket_count, bucket_bytes, beam.pvalue.AsDict(sizes)
    ).with_output_types(NumberedBlock)
    return from_blocks(scatter_and_permute(counted, seed) | "DropKeys" >> beam.Values())


def scatter_and_permute(blocks: beam.PCollection, seed: int | None) -> beam.PCollection:
    """Mixes blocks that come with their output's key and its number of buckets."""
    return (
        blocks
        | "Scatter" >> beam.ParDo(_ScatterFn(seed)).with_output_types(NumberedBlock)
        | "Group" >> beam.GroupByKey()
        | "Permute" >> beam.FlatMap(_permute, seed).with_output_types(KeyedBlock)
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


def _fingerprint(records: Records) -> int:
    offsets, data = byte_strings(records)
    contents, lengths = data[offsets[0] : offsets[-1]], np.diff(offsets)
    return framing.masked_crc(contents) << 32 | framing.masked_crc(lengths)


def _or_random(seed: int | None) -> int:
    return secrets.randbits(64) if seed is None else seed


class _ScatterFn(GatherFn):
    def __init__(self, seed: int | None) -> None:
        super().__init__(ANY_TIME, _JOINED_BYTES)
        self._seed = seed

    def start_bundle(self) -> None:
        super().start_bundle()
        self._scattered = 0

    def size_of(self, element: NumberedBlock) -> int:
        (_, buckets), block = element
        return _JOINED_BYTES if buckets <= _FEW_BUCKETS else framed_bytes(block.records)

    def convert(self, elements: list[NumberedBlock]) -> Iterator[NumberedBlock]:
        for (key, buckets), group in groupby(sorted(elements, key=itemgetter(0)), itemgetter(0)):
            records = join([block.records for _, block in group])
            self._scattered += 1
            # Every bundle has the same seed, so their records must set them apart.
            fingerprint = _fingerprint(records) if self._seed is not None and buckets > 1 else 0
            random = random_for(
                _or_random(self._seed), Step.SCATTER, key, self._scattered, fingerprint
            )
            for bucket, piece in scatter([records], buckets, random):
                yield (key, bucket), Block(piece)


@no_annotations
def _permute(
    group: tuple[tuple[str, int], Iterable[Block]], seed: int | None
) -> Iterator[KeyedBlock]:
    (key, bucket), blocks = group
    pieces = [block.records for block in blocks]
    if seed is not None:  # The runner delivers them in any order.
        pieces.sort(key=_fingerprint)
    records = join(pieces)
    del pieces
    count("shuffle_buckets")
    for batch in permute(records, random_for(_or_random(seed), Step.PERMUTE, key, bucket)):
        yield key, Block(batch)
