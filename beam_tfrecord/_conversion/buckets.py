"""Reads a shuffle's buckets back from their spill files, each in a random order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from beam_tfrecord._arrow.records import Records, join
from beam_tfrecord._files import storage
from beam_tfrecord._sources.source import Part

from .job import Job
from .shuffle import permute
from .spill import Handle, spill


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
        rows, size = sum(handle.rows for handle in own), sum(handle.size for handle in own)
        buckets[key].append(Bucket(own[0].path, rows, size, number, own))
    return buckets


def read_permuted(bucket: Bucket, random: np.random.Generator, job: Job) -> Iterator[Records]:
    """Yields a bucket's records in a random order, in bounded memory however large it is."""
    if bucket.size <= job.sizes.largest_bucket or bucket.rows == 1:
        yield from permute(_load(bucket), random)
        return
    # The input is too large for one round of scattering, or its size was underestimated.
    handles = spill(
        _stream(bucket, job),
        job.sizes.bucket_count(bucket.size),
        random,
        job.spill_folder.staging,
        job.sizes.held_before_scattering,
    )
    try:
        [smaller_buckets] = buckets_by_key(handles).values()
        for smaller in smaller_buckets:
            yield from read_permuted(smaller, random, job)
    finally:
        storage.delete([handles[0].path])


def _load(bucket: Bucket) -> Records:
    by_file = storage.map_files(lambda handle: list(handle.read()), bucket.handles, bucket.path)
    return join([records for batches in by_file for records in batches])


def _stream(bucket: Bucket, job: Job) -> Iterator[tuple[str, Records]]:
    for handle in bucket.handles:
        for records in handle.read():
            job.supervisor.raise_if_stopped()
            yield handle.key, records
