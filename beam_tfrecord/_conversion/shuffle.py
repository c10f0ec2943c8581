"""The two steps of every shuffle: scatter records to random buckets, then permute each bucket.

Reading the permuted buckets one after another gives each order of the records with the same
probability, whatever the number of buckets. Only one bucket at a time needs to fit in memory.
"""

from collections.abc import Iterator

import numpy as np

from beam_tfrecord._arrow.arrays import from_numbers
from beam_tfrecord._arrow.records import BATCH_BYTES, Records, framed_bytes, partition

_SCATTERING, _PERMUTING = 0, 1


def random_for_scattering(seed: int, *share: int) -> np.random.Generator:
    """Returns the random numbers for the share of the input that the numbers identify."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_SCATTERING, *share)))


def random_for_permuting(seed: int, key: str, bucket: int) -> np.random.Generator:
    """Returns the random numbers for one bucket of one output."""
    place = (_PERMUTING, bucket, *map(ord, key))
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=place))


def scatter(
    records: Records, buckets: int, random: np.random.Generator
) -> list[tuple[int, Records]]:
    """Gives each record a random bucket. Returns the buckets that got any, with their records."""
    pieces = [records]
    if buckets > 1:
        pieces = partition(records, random.integers(buckets, size=len(records)), buckets)
    return [(bucket, piece) for bucket, piece in enumerate(pieces) if len(piece)]


def permute(records: Records, random: np.random.Generator) -> Iterator[Records]:
    """Yields the records in a random order, in batches."""
    order = random.permutation(len(records))
    for picks in np.array_split(order, framed_bytes(records) // (BATCH_BYTES // 2) + 1):
        if len(picks):
            yield records.take(from_numbers(picks))
