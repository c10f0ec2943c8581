"""The steps of `ShuffleRecords` where its buckets lie in files, and handles cross the runner."""

import atexit
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations
from apache_beam.utils.windowed_value import WindowedValue

from beam_tfrecord._conversion.job import Job
from beam_tfrecord._conversion.runs import (
    Handle,
    Runs,
    RunWriter,
    bucket_bounds,
    parts_between,
    plan_checksum,
    read_runs,
    runs_by_key,
)
from beam_tfrecord._conversion.shuffle import Scatterer, buckets_by_key, permuted
from beam_tfrecord._conversion.spans import spans_by_size
from beam_tfrecord._errors import Error
from beam_tfrecord._files import storage
from beam_tfrecord._files.staging import Staging

from .coders import Block
from .rounds import ALL
from .sink import in_global_window
from .tagged import apply_tagged
from .turns import turn_for

_KeyedBuckets: TypeAlias = tuple[int, Any]  # a task's number, and its `_Buckets`


@dataclass(frozen=True, eq=False)
class _Buckets:
    """What one task permutes."""

    plan: int  # a checksum of all the window's runs
    paths: Sequence[str]
    runs: Runs


def shuffle_in_files(blocks: beam.PCollection, job: Job) -> beam.PCollection:
    """Mixes each window's blocks by way of the job's spill folder, which it then deletes."""
    if job.launcher_tag and not storage.is_remote(job.spill_folder.folder):
        job.discard_dead_spills()
        # The workers end with this process, and a failed job would leave its spill behind.
        atexit.register(_discard_at_exit, job.spill_folder, os.getpid())
    tasks = (
        blocks
        | "Scatter" >> beam.ParDo(_ScatterFn(job)).with_output_types(tuple[int, Handle])
        | "GatherHandles" >> beam.GroupByKey()
        | "Plan" >> beam.FlatMap(_plan, job).with_output_types(_KeyedBuckets)
        | "Distribute" >> beam.GroupByKey()
    )
    mixed, done = apply_tagged(
        tasks,
        "Permute",
        beam.FlatMap(_permute, job),
        blocks=Block,
        done=tuple[int, tuple[str, int]],
    )
    reports = in_global_window(done) | "GatherDone" >> beam.GroupByKey()
    reports | "CleanUp" >> beam.Map(_clean_up, job.spill_folder)
    return mixed


class _ScatterFn(beam.DoFn):
    """Writes a bundle's records to one file, and emits a handle in each of their windows."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._writer: RunWriter | None = None

    def start_bundle(self) -> None:
        self.teardown()  # The last bundle may have failed in another step.
        self._writer = RunWriter(self._job, Scatterer(self._job.seed, self._job.sizes.most_buckets))
        self._keys: dict[Any, str] = {}  # by window

    @no_annotations
    def process(self, block: Block, window: Any = beam.DoFn.WindowParam) -> Iterable[Any]:
        assert self._writer is not None
        self._writer.write(self._keys.setdefault(window, str(len(self._keys))), 0, block.records)
        return ()

    def finish_bundle(self) -> Iterator[Any]:
        assert self._writer is not None
        windows = {key: window for window, key in self._keys.items()}
        for handle in self._writer.close():
            for key, runs in runs_by_key([handle])[1].items():
                runs["key"], window = 0, windows[key]
                own = replace(handle, keys=[""], runs=runs)
                yield WindowedValue((ALL, own), window.max_timestamp(), [window])

    def teardown(self) -> None:
        if self._writer is not None:
            self._writer.abandon()


@no_annotations
def _plan(group: tuple[int, Iterable[Handle]], job: Job) -> Iterator[_KeyedBuckets]:
    handles = sorted(group[1], key=lambda handle: handle.fingerprint)  # They come in any order.
    paths, by_key = buckets_by_key(handles, job)
    runs, bounds, plan = by_key[""], bucket_bounds(by_key[""]), plan_checksum(handles)
    for span in spans_by_size(parts_between(runs, bounds), job.sizes.shard):
        own = runs[bounds[span.start] : bounds[span.end]]
        yield span.position, _Buckets(plan, paths, own)


@no_annotations
def _permute(
    group: tuple[int, Iterable[_Buckets]], job: Job, window: Any = beam.DoFn.WindowParam
) -> Iterator[Block | TaggedOutput]:
    for task in group[1]:
        stored = read_runs(task.paths, task.runs, job)
        with turn_for(int(task.runs["size"].sum())), closing(stored):
            yield from map(Block, permuted(str(window.end.micros), task.runs, stored, job))
        yield TaggedOutput("done", (ALL, (str(window), task.plan)))


@no_annotations
def _clean_up(group: tuple[int, Iterable[tuple[str, int]]], folder: Staging) -> None:
    """Deletes the spill, and fails the job if a window's tasks followed different plans."""
    folder.discard()
    plans = set(group[1])
    if len(plans) > len({window for window, _ in plans}):
        raise Error(
            "The runner repeated some work, and its records then came in another order. So "
            "ShuffleRecords may have lost or repeated some.\n"
            "Discard what this job wrote, and run it again."
        )


def _discard_at_exit(folder: Staging, owner: int) -> None:
    if os.getpid() == owner:  # A forked child's exit must not delete the parent's files.
        folder.discard()
