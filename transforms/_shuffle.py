"""Mixes a collection of records."""

import atexit
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.transforms.trigger import DefaultTrigger
from apache_beam.transforms.window import BoundedWindow
from apache_beam.typehints.decorators import no_annotations
from apache_beam.utils.windowed_value import WindowedValue

from beam_tfrecord._conversion.job import Job, new_job
from beam_tfrecord._conversion.options import JobOptions
from beam_tfrecord._conversion.runs import (
    Handle,
    Paths,
    Runs,
    RunWriter,
    bucket_bounds,
    paths_for,
    plan_checksum,
    read_runs,
    runs_by_key,
    sections_between,
)
from beam_tfrecord._conversion.shuffle import Scatterer, buckets_by_key, permute_buckets
from beam_tfrecord._conversion.spans import spans_by_size
from beam_tfrecord._errors import Error, OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._files.staging import Staging
from beam_tfrecord._options import with_defaults

from ._beam.blocks import Block, from_blocks, to_blocks, to_keyed_blocks
from ._beam.deferred import known
from ._beam.element_lists import ANY_TIME
from ._beam.grouped_shuffle import add_bucket_counts, scatter_and_permute
from ._beam.metrics import count
from ._beam.outputs import apply_tagged, with_workarounds
from ._beam.rounds import ALL, placed
from ._beam.runners import keeps_buckets_in_files, shared_temporary_folder, turn_for
from ._beam.sink import in_global_window

# Stands in for an output, of which a job that only shuffles has none.
_NO_OUTPUT = ShardNames("/ShuffleRecords")
_WORKERS_OWN_FOLDER = "/tmp/"
_KeyedBuckets: TypeAlias = tuple[int, Any]  # a task's number, and its `_Buckets`


class ShuffleRecords(beam.PTransform):
    """Mixes records uniformly within each window.

    A PCollection has no order, so the mix shows in what the next step, such as `WriteToTFRecord`,
    receives. The records wait in temporary files, and a worker holds a few buckets of about 64 MB.
    They get the timestamp of their window's end, so assign windows first.

    Example:
      ```python
      records | ShuffleRecords(seed=0) | WriteToTFRecord("out/mixed.tfrecord.gz")
      ```

    Args:
      seed: Makes the order repeatable, for as long as the runner forms the same bundles.
      shuffle_folder: Where the records wait, uncompressed. All workers must see it. By default it
        is the system's temporary folder in a local run, and else `--temp_location`. With neither,
        on Dataflow, in streaming and under a trigger, the records pass through the runner's
        GroupByKey.
    """

    def __init__(
        self, seed: int | None = None, *, shuffle_folder: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__()
        given = {"shuffle": True, "seed": seed, "shuffle_folder": shuffle_folder}
        self._options = with_defaults(JobOptions, given)
        new_job(_NO_OUTPUT, self._options)  # It checks the options.

    def display_data(self) -> dict[str, str]:
        return {"seed": str(self._options["seed"])}

    def expand(self, records: beam.PCollection) -> beam.PCollection:
        windows = records.windowing.windowfn
        is_endless = not records.is_bounded and isinstance(windows, beam.window.GlobalWindows)
        if is_endless or windows.is_merging():
            raise OptionError(
                "ShuffleRecords must know each window's size. Use fixed windows, or bounded input."
            )
        job = replace(placed(new_job(_NO_OUTPUT, self._options), records.pipeline), counter=count)
        folder = job.shuffle_folder or shared_temporary_folder(records.pipeline)
        # Another trigger may fire several times for a window, and its handles must be read once.
        fires_once = records.is_bounded and records.windowing.triggerfn == DefaultTrigger()
        if fires_once and keeps_buckets_in_files(records.pipeline, folder is not None):
            mixed = shuffle_in_files(
                to_blocks(records, ANY_TIME), replace(job, shuffle_folder=folder)
            )
        else:
            blocks = add_bucket_counts(to_keyed_blocks(records, ANY_TIME), job.sizes.largest_bucket)
            job = replace(job, shuffle_folder=folder or _WORKERS_OWN_FOLDER)
            mixed = scatter_and_permute(blocks, job.seed, known(job)) | "DropKeys" >> beam.Values()
        return with_workarounds(self, from_blocks(mixed))


@dataclass(frozen=True, eq=False)
class _Buckets:
    """What one task permutes."""

    plan: int  # a checksum of all the window's runs
    paths: Paths
    runs: Runs


def shuffle_in_files(blocks: beam.PCollection, job: Job) -> beam.PCollection:
    """Mixes each window's blocks by way of the job's spill folder, which it then deletes."""
    if job.launcher_tag and not storage.is_remote(job.spill_folder.folder):
        job.discard_dead_spills()
        # The workers end with this process, and a failed job would leave its spill behind.
        atexit.register(_discard_at_exit, job.spill_folder, os.getpid())
    tasks = (
        blocks
        | "Scatter" >> beam.ParDo(_ScatterToFilesFn(job)).with_output_types(tuple[int, Handle])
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


class _ScatterToFilesFn(beam.DoFn):
    """Writes a bundle's records to one file, and emits a handle in each of their windows."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._writer: RunWriter | None = None

    def start_bundle(self) -> None:
        self.teardown()  # The last bundle may have failed in another step.
        self._writer = RunWriter(self._job, Scatterer(self._job.seed, self._job.sizes.most_buckets))
        self._keys: dict[BoundedWindow, str] = {}

    @no_annotations
    def process(self, block: Block, window: Any = beam.DoFn.WindowParam) -> Iterable[Any]:
        assert self._writer is not None
        self._writer.write(self._keys.setdefault(window, str(len(self._keys))), 0, block.records)
        return ()

    def finish_bundle(self) -> Iterator[WindowedValue]:
        assert self._writer is not None
        windows = {key: window for window, key in self._keys.items()}
        for handle in self._writer.close():
            for key, runs in runs_by_key([handle])[1].items():
                runs["key"], window = 0, windows[key]
                of_window = replace(handle, keys=[""], runs=runs)
                yield WindowedValue((ALL, of_window), window.max_timestamp(), [window])

    def teardown(self) -> None:
        if self._writer is not None:
            self._writer.abandon()


@no_annotations
def _plan(group: tuple[int, Iterable[Handle]], job: Job) -> Iterator[_KeyedBuckets]:
    """Divides a window's buckets among tasks."""
    handles = sorted(group[1], key=lambda handle: handle.fingerprint)  # They come in any order.
    paths, by_key = buckets_by_key(handles, job)
    runs, bounds, plan = by_key[""], bucket_bounds(by_key[""]), plan_checksum(handles)
    for span in spans_by_size(sections_between(runs, bounds), job.sizes.shard):
        task_runs = runs[bounds[span.start] : bounds[span.end]]
        yield span.position, _Buckets(plan, paths_for(task_runs, paths), task_runs)


@no_annotations
def _permute(
    group: tuple[int, Iterable[_Buckets]], job: Job, window: Any = beam.DoFn.WindowParam
) -> Iterator[Block | TaggedOutput]:
    for task in group[1]:
        stored = read_runs(task.paths, task.runs, job)
        with turn_for(int(task.runs["size"].sum())), closing(stored):
            yield from map(Block, permute_buckets(str(window.end.micros), task.runs, stored, job))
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
