"""The two steps of every shuffle: scatter records to random buckets, then permute each bucket.

Reading the permuted buckets one after another gives each order of the records with the same
probability, whatever the number of buckets. Only one bucket at a time needs to fit in memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from enum import IntEnum
from itertools import islice

import numpy as np

from beam_tfrecord._arrow.arrays import Indices
from beam_tfrecord._arrow.records import BATCH_BYTES, Records, framed_bytes, gatherer, pack
from beam_tfrecord._files import storage
from beam_tfrecord._files.staging import abandoning
from beam_tfrecord._kernels import framing

from .job import Job
from .runs import Handle, Run, Runs, RunWriter, bucket_bounds, read_runs, run_count, runs_by_key

# How many batches, and how many records of each, go into the seed of a task's random numbers.
_SAMPLED_BATCHES, _SAMPLED_RECORDS = 16, 256


class _Step(IntEnum):
    """The uses of random numbers in a shuffle, which must be independent of each other."""

    SCATTER = 0
    ROTATE = 1
    PERMUTE = 2


def _random(seed: int, step: _Step, name: str, *numbers: int) -> np.random.Generator:
    spawn_key = (step, len(name), *map(ord, name), *numbers)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))


def fingerprint(records: Records) -> int:
    """Returns a 64-bit checksum of the records."""
    lengths, payloads = pack(records)
    return framing.masked_crc(payloads) << 32 | framing.masked_crc(lengths)


class Scatterer:
    """Gives each record a random bucket. The same sequence of calls gives the same buckets.

    Every task has the same seed. So that tasks still draw different numbers, a checksum of some of
    the records is mixed into it.
    """

    def __init__(self, seed: int, buckets: int, name: str = "") -> None:
        self._seed, self.buckets, self._name, self._calls = seed, buckets, name, 0

    def __call__(self, batches: Sequence[Records]) -> Indices:
        self._calls += 1
        checksums = (
            fingerprint(records[:_SAMPLED_RECORDS]) for records in batches[:_SAMPLED_BATCHES]
        )
        random = _random(self._seed, _Step.SCATTER, self._name, self._calls, *checksums)
        return random.integers(self.buckets, size=sum(map(len, batches)))


def permute(batches: Sequence[Records], seed: int, name: str) -> Iterator[Records]:
    """Yields the records in a random order, in batches. `name` is that of their bucket."""
    order = _random(seed, _Step.PERMUTE, name).permutation(sum(map(len, batches)))
    count = sum(map(framed_bytes, batches)) // (BATCH_BYTES // 2) + 1
    return map(gatherer(batches), filter(len, np.array_split(order, count)))


def buckets_by_key(handles: Sequence[Handle], job: Job) -> tuple[list[str], dict[str, Runs]]:
    """Returns what `runs_by_key` does, with neighbouring buckets merged up to the usual size.

    Buckets may be tiny, because a writer that does not know the input's size scatters to as many as
    it may.
    """
    # Bundles with equal records were scattered alike. Rotating each file's buckets by a random
    # amount keeps those records from always sharing a bucket.
    random = _random(job.seed, _Step.ROTATE, "")
    rotated = []
    for handle in handles:
        runs = handle.runs.copy()
        runs["bucket"] = (runs["bucket"] + random.integers(handle.buckets)) % handle.buckets
        rotated.append(replace(handle, runs=runs))
    paths, by_key = runs_by_key(rotated)
    bucket_counts = {key: handle.buckets for handle in handles for key in handle.keys}
    for key, runs in by_key.items():
        merged_at_once = job.sizes.bucket * bucket_counts[key] // int(runs["size"].sum())
        runs["bucket"] //= min(max(1, merged_at_once), bucket_counts[key])
        job.count("shuffle_buckets", len(bucket_bounds(runs)) - 1)
    return paths, by_key


def permute_buckets(name: str, runs: Runs, stored: Iterator[Run], job: Job) -> Iterator[Records]:
    """Yields each bucket's records in a random order, in bounded memory however large it is.

    `stored` yields the contents of the `runs`. The order depends only on the seed, the name and the
    bucket, so two tasks that read the same bucket agree on it.
    """
    for bucket in np.split(runs, bucket_bounds(runs)[1:-1]):
        bucket_name, size = f"{name}/{bucket['bucket'][0]}", int(bucket["size"].sum())
        batches = (run.records for run in islice(stored, run_count(bucket)))
        if size <= job.sizes.largest_bucket or bucket["rows"].sum() == 1:
            yield from permute(list(batches), job.seed, bucket_name)
            continue
        # The bucket is a whole partition, or the input is too large for one round of scattering.
        yield from permute_in_files(bucket_name, batches, job, job.sizes.bucket_count(size))


def permute_in_files(
    name: str, batches: Iterable[Records], job: Job, buckets: int
) -> Iterator[Records]:
    """Permutes records that do not fit in memory, by scattering them to `buckets` in a file."""
    with abandoning(RunWriter(job, Scatterer(job.seed, buckets, name))) as writer:
        for records in batches:
            writer.write("", 0, records)
        paths, by_key = runs_by_key(writer.close())
    try:
        with closing(read_runs(paths, by_key[""], job)) as stored:
            yield from permute_buckets(name, by_key[""], stored, job)
    finally:
        storage.delete(paths)
