"""The two steps of every shuffle: scatter records to random buckets, then permute each bucket.

Reading the permuted buckets one after another gives each order of the records with the same
probability, whatever the number of buckets. Only one bucket at a time needs to fit in memory.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np

from beam_tfrecord._arrow.records import BATCH_BYTES, Records, framed_bytes, gather, join, partition


class Step(IntEnum):
    """The uses of random numbers in a shuffle, which must be independent of each other."""

    SCATTER = 0
    SCATTER_AGAIN = 1
    PERMUTE = 2


def random_for(seed: int, step: Step, key: str, *share: int) -> np.random.Generator:
    """Returns a generator unique to a seed, a step, an output and a `share`, such as a bucket."""
    place = (step, len(key), *map(ord, key), *share)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=place))


def scatter(
    batches: Sequence[Records], buckets: int, random: np.random.Generator
) -> list[tuple[int, Records]]:
    """Gives each record a random bucket. Returns the buckets that got any, with their records."""
    if buckets == 1:
        pieces = [join(batches)]
    else:
        pieces = partition(batches, random.integers(buckets, size=sum(map(len, batches))), buckets)
    return [(bucket, piece) for bucket, piece in enumerate(pieces) if len(piece)]


def permute(records: Records, random: np.random.Generator) -> Iterator[Records]:
    """Yields the records in a random order, in batches."""
    order = random.permutation(len(records))
    for picks in np.array_split(order, framed_bytes(records) // (BATCH_BYTES // 2) + 1):
        if len(picks):
            yield gather([records], picks)
