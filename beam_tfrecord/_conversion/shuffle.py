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

# The records that set one task's random numbers apart from another's.
_SAMPLED_BATCHES, _SAMPLED_RECORDS = 16, 256


class _Step(IntEnum):
    """The uses of random numbers in a shuffle, which must be independent of each other."""

    SCATTER = 0
    ROTATE = 1
    PERMUTE = 2


def _random(seed: int, step: _Step, name: str, *numbers: int) -> np.random.Generator:
    place = (step, len(name), *map(ord, name), *numbers)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=place))


def fingerprint(records: Records) -> int:
    """Returns a number that sets these records apart from others."""
    lengths, payloads = pack(records)
    return framing.masked_crc(payloads) << 32 | framing.masked_crc(lengths)


class Scatterer:
    """Gives each record a random bucket. It does the same again for the same calls.

    Every task has the same seed, so the records themselves set the tasks' numbers apart.
    """

    def __init__(self, seed: int, buckets: int, name: str = "") -> None:
        self._seed, self.buckets, self._name, self._calls = seed, buckets, name, 0

    def __call__(self, batches: Sequence[Records]) -> Indices:
        self._calls += 1
        apart = (fingerprint(records[:_SAMPLED_RECORDS]) for records in batches[:_SAMPLED_BATCHES])
        random = _random(self._seed, _Step.SCATTER, self._name, self._calls, *apart)
        return random.integers(self.buckets, size=sum(map(len, batches)))


def permute(batches: Sequence[Records], seed: int, name: str) -> Iterator[Records]:
    """Yields the records in a random order, in batches. `name` is that of their bucket."""
    order = _random(seed, _Step.PERMUTE, name).permutation(sum(map(len, batches)))
    count = sum(map(framed_bytes, batches)) // (BATCH_BYTES // 2) + 1
    return map(gatherer(batches), filter(len, np.array_split(order, count)))


def buckets_by_key(handles: Sequence[Handle], job: Job) -> tuple[list[str], dict[str, Runs]]:
    """Does as `runs_by_key`, and merges neighbouring buckets up to the usual size.

    A writer that does not know the input's size scatters to as many buckets as it may.
    """
    # Equal bundles were scattered alike. A turn of each one's buckets keeps their records apart.
    random = _random(job.seed, _Step.ROTATE, "")
    turned = []
    for handle in handles:
        runs = handle.runs.copy()
        runs["bucket"] = (runs["bucket"] + random.integers(handle.buckets)) % handle.buckets
        turned.append(replace(handle, runs=runs))
    paths, by_key = runs_by_key(turned)
    scattered = {key: handle.buckets for handle in handles for key in handle.keys}
    for key, runs in by_key.items():
        together = job.sizes.bucket * scattered[key] // int(runs["size"].sum())
        runs["bucket"] //= min(max(1, together), scattered[key])
        job.count("shuffle_buckets", len(bucket_bounds(runs)) - 1)
    return paths, by_key


def permuted(name: str, runs: Runs, stored: Iterator[Run], job: Job) -> Iterator[Records]:
    """Yields each bucket's records in a random order, in bounded memory however large it is.

    `stored` reads the `runs`. The order depends on the seed, the name and the bucket alone, so two
    tasks that share a bucket agree.
    """
    for bucket in np.split(runs, bucket_bounds(runs)[1:-1]):
        own_name, size = f"{name}/{bucket['bucket'][0]}", int(bucket["size"].sum())
        batches = (run.records for run in islice(stored, run_count(bucket)))
        if size <= job.sizes.largest_bucket or bucket["rows"].sum() == 1:
            yield from permute(list(batches), job.seed, own_name)
            continue
        # It is a whole partition, or the input is too large for one round of scattering.
        yield from permuted_in_files(own_name, batches, job, job.sizes.bucket_count(size))


def permuted_in_files(
    name: str, batches: Iterable[Records], job: Job, buckets: int
) -> Iterator[Records]:
    """Does as `permute` for records that do not fit in memory, by way of so many buckets."""
    with abandoning(RunWriter(job, Scatterer(job.seed, buckets, name))) as writer:
        for records in batches:
            writer.write("", 0, records)
        paths, smaller = runs_by_key(writer.close())
    try:
        with closing(read_runs(paths, smaller[""], job)) as again:
            yield from permuted(name, smaller[""], again, job)
    finally:
        storage.delete(paths)
