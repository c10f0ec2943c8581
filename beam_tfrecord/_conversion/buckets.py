"""Reads a shuffle's buckets back from their spill files, each in a random order."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from beam_tfrecord._arrow.records import FRAMING_BYTES, Records
from beam_tfrecord._files import storage
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._sources.source import Part

from .job import Job
from .shuffle import Step, permute, random_for
from .spill import Handle, load, spill


@dataclass(frozen=True)
class Bucket(Part):
    number: int
    handles: Sequence[Handle]


def buckets_by_key(handles: Iterable[Handle]) -> dict[str, list[Bucket]]:
    """Groups handles into each output's buckets. Within a bucket they keep their order."""
    grouped: dict[tuple[str, int], list[Handle]] = defaultdict(list)
    for handle in handles:
        grouped[handle.key, handle.bucket].append(handle)
    buckets = defaultdict(list)
    for (key, number), own in sorted(grouped.items()):
        rows = sum(handle.rows for handle in own)
        size = sum(handle.payload_bytes for handle in own) + FRAMING_BYTES * rows
        buckets[key].append(Bucket(own[0].path, rows, size, number, own))
    return buckets


def read_permuted(
    key: str, buckets: Sequence[Bucket], seed: int, job: Job
) -> Generator[Records, None, None]:
    """Yields each bucket's records in a random order, in bounded memory however large it is.

    The order depends on the seed and the bucket alone, so two tasks that share a bucket agree.
    """
    loaded = (
        (random_for(seed, Step.PERMUTE, key, bucket.number, index), records)
        for bucket in buckets
        for index, records in enumerate(
            _load_in_parts(bucket, random_for(seed, Step.SCATTER_AGAIN, key, bucket.number), job)
        )
    )
    # The disk works on the next bucket while this one is permuted and compressed.
    with closing(read_ahead(loaded)) as ahead:
        for random, records in ahead:
            yield from permute(records, random)


def _load_in_parts(bucket: Bucket, random: np.random.Generator, job: Job) -> Iterator[Records]:
    """Yields the bucket whole if it fits in memory, and else scatters it to smaller ones."""
    if bucket.size <= job.sizes.largest_bucket or bucket.rows == 1:
        yield load(bucket.handles)
        return
    # The input is too large for one round of scattering, or its size was underestimated.
    count, folder = job.sizes.bucket_count(bucket.size), job.spill_folder.staging
    handles = spill(_stream(bucket, job), count, random, folder, job.sizes.bucket)
    try:
        [smaller_buckets] = buckets_by_key(handles).values()
        for smaller in smaller_buckets:
            yield from _load_in_parts(smaller, random, job)
    finally:
        storage.delete([handles[0].path])


def _stream(bucket: Bucket, job: Job) -> Iterator[tuple[str, Records]]:
    for handle in bucket.handles:
        for one_range in handle.each_range():
            job.supervisor.raise_if_stopped()
            yield handle.key, load([one_range])
