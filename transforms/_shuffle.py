"""A uniform shuffle that moves blocks: scatter records to random buckets, then permute each.

Blocks carry the number of an output, so that one shuffle can serve several splits.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import apache_beam as beam
import numpy as np

from beam_tfrecord._arrow.arrays import byte_strings, from_numbers
from beam_tfrecord._arrow.records import BATCH_BYTES, Records, framed_bytes, join, partition
from beam_tfrecord._checks import check_count
from beam_tfrecord._errors import OptionError
from beam_tfrecord._kernels import framing

from ._beam.blocks import from_blocks, numbered, to_blocks, without_keys
from ._beam.coders import Block, Keyed, Numbered
from ._beam.counters import count
from ._beam.gather import ANY_TIME, GatherFn
from ._beam.step import step

BUCKET_BYTES = 128 << 20
# With more buckets than this, blocks are joined first, or their pieces would be tiny.
_FEW_BUCKETS = 32


class ShuffleRecords(beam.PTransform):
    """Mixes records uniformly within each window.

    The order shows in what the next fused step, such as `WriteToTFRecord`, receives. A worker
    holds one bucket of about 128 MB at a time, however large the input is. Records get the
    timestamp of their window's end, so assign windows first.

    Args:
      seed: Makes the order repeatable, for as long as the runner forms the same bundles.
    """

    def __init__(self, seed: int | None = None) -> None:
        super().__init__()
        check_count("seed", seed, least=0)
        self._seed = seed

    def display_data(self) -> dict[str, str]:
        return {"seed": str(self._seed)}

    def expand(self, records: beam.PCollection) -> beam.PCollection:
        windowing = records.windowing
        is_endless = not records.is_bounded and isinstance(
            windowing.windowfn, beam.window.GlobalWindows
        )
        if is_endless or windowing.windowfn.is_merging():
            raise OptionError(
                "ShuffleRecords must know each window's size. Use fixed windows, or bounded input."
            )
        blocks = numbered(to_blocks(records, ANY_TIME), self)
        return from_blocks(without_keys(shuffle_blocks(blocks, self._seed)))


def shuffle_blocks(blocks: beam.PCollection, seed: int | None) -> beam.PCollection:
    sizes = (
        blocks
        | "Measure" >> step(_measure, gives=tuple[int, int])
        | "Total" >> beam.CombinePerKey(sum)
    )
    counting = step(_with_bucket_count, side_input=beam.pvalue.AsDict(sizes), gives=Keyed)
    return scatter_and_permute(blocks | "CountBuckets" >> counting, seed)


def scatter_and_permute(blocks: beam.PCollection, seed: int | None) -> beam.PCollection:
    """Each block is keyed by its output, and by how many buckets that output has."""
    return (
        blocks
        | "Scatter" >> step(_ScatterFn(seed), gives=Keyed)
        | "Group" >> beam.GroupByKey()
        | "Permute" >> step(_permute, seed, gives=Numbered)
    )


def shuffle_in_memory(batches: list[Records], seed: int | None, output: int) -> Iterator[Records]:
    """The same two steps without a runner. It empties `batches`, to hold each record only once."""
    buckets: list[list[Records]] = [
        [] for _ in range(bucket_count(sum(map(framed_bytes, batches))))
    ]
    random = _generator(seed, output)
    while batches:
        for bucket, piece in zip(
            buckets, _scatter(batches.pop(), len(buckets), random), strict=True
        ):
            bucket.append(piece)
    while buckets:
        yield from _in_random_order(join(buckets.pop()), random)


def _scatter(records: Records, buckets: int, random: np.random.Generator) -> list[Records]:
    if buckets == 1:
        return [records]
    return partition(records, random.integers(buckets, size=len(records)), buckets)


def _in_random_order(records: Records, random: np.random.Generator) -> Iterator[Records]:
    count("shuffle_buckets")
    order = random.permutation(len(records))
    for part in np.array_split(order, framed_bytes(records) // (BATCH_BYTES // 2) + 1):
        if len(part):
            yield records.take(from_numbers(part))


def _measure(element: Numbered) -> list[tuple[int, int]]:
    return [(element[0], framed_bytes(element[1].records))]


def bucket_count(size: int) -> int:
    return size // BUCKET_BYTES + 1


def _with_bucket_count(element: Numbered, sizes: Any) -> list[Keyed]:
    output, block = element
    return [((output, bucket_count(sizes.get(output, 0))), block)]


def _fingerprint(records: Records) -> int:
    offsets, data = byte_strings(records)
    contents, lengths = data[offsets[0] : offsets[-1]], np.diff(offsets)
    return framing.masked_crc(contents) << 32 | framing.masked_crc(lengths)


def _generator(seed: int | None, *context: int) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else [seed, *context])


class _ScatterFn(GatherFn):
    limit = 8 * BATCH_BYTES

    def __init__(self, seed: int | None) -> None:
        super().__init__(ANY_TIME)
        self._seed = seed

    def start_bundle(self) -> None:
        super().start_bundle()
        self._scattered = 0

    def size_of(self, element: Any) -> int:
        (_, buckets), block = element
        return self.limit if buckets <= _FEW_BUCKETS else framed_bytes(block.records)

    def convert(self, elements: list[Any]) -> Iterator[Keyed]:
        elements.sort(key=lambda element: element[0])
        for (output, buckets), group in groupby(elements, key=lambda element: element[0]):
            records = join([block.records for _, block in group])
            # Every bundle has the same seed, so their records must set them apart.
            self._scattered += 1
            fingerprint = _fingerprint(records) if self._seed is not None and buckets > 1 else 0
            random = _generator(self._seed, self._scattered, fingerprint)
            for bucket, piece in enumerate(_scatter(records, buckets, random)):
                if len(piece):
                    yield (output, bucket), Block(piece)


def _permute(
    group: tuple[tuple[int, int], Iterable[Block]], seed: int | None
) -> Iterator[Numbered]:
    (output, bucket), blocks = group
    pieces = [block.records for block in blocks]
    if seed is not None:  # They arrive in any order.
        pieces.sort(key=_fingerprint)
    records = join(pieces)
    del pieces
    for batch in _in_random_order(records, _generator(seed, 0, output, bucket)):
        yield output, Block(batch)
