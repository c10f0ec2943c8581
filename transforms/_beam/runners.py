"""What a job needs to know about the runner that it is on, and how it shares a worker's cores."""

import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import apache_beam as beam
from apache_beam.io.restriction_trackers import OffsetRange, OffsetRestrictionTracker
from apache_beam.options.pipeline_options import (
    DirectOptions,
    FlinkRunnerOptions,
    GoogleCloudOptions,
    PipelineOptions,
    PortableOptions,
    SparkRunnerOptions,
)
from apache_beam.runners.runner import PipelineRunner
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._files import storage

_IN_PROCESS_RUNNER = "portability.fn_api_runner.fn_runner.FnApiRunner"
_LOCAL_RUNNERS = [
    "direct.direct_runner.SwitchingDirectRunner",
    "direct.direct_runner.BundleBasedDirectRunner",
    _IN_PROCESS_RUNNER,
    "render.RenderRunner",
]
_TRACKER = beam.DoFn.RestrictionParam()
_PATIENCE_SECONDS = 10.0
_LITTLE_BYTES = 16 << 20


def _is_a(runner: PipelineRunner, path: str) -> bool:
    """Works as `isinstance` does, without importing a runner whose packages may be missing."""
    module_name, _, class_name = f"apache_beam.runners.{path}".rpartition(".")
    module = sys.modules.get(module_name)
    return module is not None and isinstance(runner, getattr(module, class_name))


def is_local(runner: PipelineRunner, options: PipelineOptions) -> bool:
    """Returns whether the job's workers are known to run on this machine, all of them."""
    if any(_is_a(runner, path) for path in _LOCAL_RUNNERS):
        return True
    portable = options.view_as(PortableOptions)
    if not _is_a(runner, "portability.portable_runner.PortableRunner"):
        return False
    if portable.environment_type or portable.output_executable_path:
        return bool(portable.environment_type == "LOOPBACK")
    # Beam chooses LOOPBACK itself for an engine that it starts on this machine.
    if _is_a(runner, "portability.flink_runner.FlinkRunner"):
        return options.view_as(FlinkRunnerOptions).flink_master in ("[local]", "[auto]")
    if _is_a(runner, "portability.spark_runner.SparkRunner"):
        master = options.view_as(SparkRunnerOptions).spark_master_url
        return re.fullmatch(r"local(\[.+\])?", master) is not None
    return _is_a(runner, "portability.prism_runner.PrismRunner")


def has_one_worker(pipeline: beam.Pipeline) -> bool:
    """Returns whether the runner is known to run one bundle at a time, on the caller's thread.

    A single worker on another thread does not count. After Ctrl-C it would go on to the end of a
    long step, and publish the job.
    """
    direct = pipeline.options.view_as(DirectOptions)
    is_alone = direct.direct_num_workers == 1 and direct.direct_running_mode == "in_memory"
    return is_alone and _is_a(pipeline.runner, _IN_PROCESS_RUNNER)


def distribute(
    work: beam.PCollection, label: str, size_of: Callable[[Any], int]
) -> beam.PCollection:
    """Spreads the elements over the workers, if there are several.

    `size_of` gives the bytes of work that an element stands for. This uses Reshuffle, because a
    GroupByKey would move time to its end, and rows that a later step put in windows would be
    dropped as late.
    """
    if not has_one_worker(work.pipeline):
        work = work | label >> beam.Reshuffle()
    return report_sizes(work, label, size_of)


def report_sizes(
    work: beam.PCollection, label: str, size_of: Callable[[Any], int]
) -> beam.PCollection:
    """Tells Dataflow's autoscaler how many bytes each element stands for.

    The autoscaler goes by the size of a stage's input, and a task of a few kilobytes may stand for
    gigabytes. Only a splittable DoFn can state a size.
    """
    if not is_dataflow(work.pipeline.runner):
        return work
    weighing = beam.ParDo(_WeighFn(size_of)).with_output_types(work.element_type)
    return work | f"{label}BySize" >> weighing


class _WeighFn(beam.DoFn, beam.RestrictionProvider):
    """Passes each element on, and states its size. The steps that are fused to it do the work."""

    def __init__(self, size_of: Callable[[Any], int]) -> None:
        self._size_of = size_of

    def initial_restriction(self, element: object) -> OffsetRange:
        return OffsetRange(0, 1)

    def create_tracker(self, restriction: OffsetRange) -> OffsetRestrictionTracker:
        return OffsetRestrictionTracker(restriction)

    def restriction_size(self, element: object, restriction: OffsetRange) -> int:
        return int(max(1, self._size_of(element)) * restriction.size())

    @no_annotations
    def process(self, element: Any, tracker: Any = _TRACKER) -> Iterator[Any]:
        if tracker.try_claim(tracker.current_restriction().start):
            yield element


def as_side_input(keyed: beam.PCollection, label: str) -> beam.pvalue.AsIter:
    """Returns a side input of elements that all have one key.

    A step straight after a GroupByKey would run at the end of time. Whatever a later step put in
    windows would then be late, and Prism would drop it.
    """
    if not has_one_worker(keyed.pipeline):
        # A side input has a shard for each bundle that made it, and Dataflow allows 20,000.
        ungrouping = beam.FlatMap(_ungroup).with_output_types(keyed.element_type)
        keyed = keyed | f"Collect{label}" >> beam.GroupByKey() | f"Ungroup{label}" >> ungrouping
    return beam.pvalue.AsIter(keyed)


@no_annotations
def _ungroup(group: tuple[int, Iterable[Any]]) -> Iterator[tuple[int, Any]]:
    return ((group[0], value) for value in group[1])


def is_interactive(runner: PipelineRunner) -> bool:
    """Returns whether the graph is a notebook's, which any other runner may be given later."""
    return _is_a(runner, "interactive.interactive_runner.InteractiveRunner")


def is_dask(runner: PipelineRunner) -> bool:
    return _is_a(runner, "dask.dask_runner.DaskRunner")


def is_dataflow(runner: PipelineRunner) -> bool:
    return _is_a(runner, "dataflow.dataflow_runner.DataflowRunner")


def is_template(pipeline: beam.Pipeline, has_runtime_paths: bool) -> bool:
    """Returns whether this one graph may be run many times."""
    if pipeline.options.view_as(GoogleCloudOptions).template_location:
        return True
    # Runners with a job service take no values at run time. They get a new graph for each job.
    return has_runtime_paths and _is_a(pipeline.runner, _IN_PROCESS_RUNNER)


def shared_temporary_folder(pipeline: beam.Pipeline) -> str | None:
    """Returns a folder that all workers see, for a step that has no output to stage beside."""
    options = pipeline.options
    if is_local(pipeline.runner, options):
        return os.path.join(tempfile.gettempdir(), "")
    if is_interactive(pipeline.runner):  # It runs parts of a graph, and would skip the clean-up.
        return None
    location = options.view_as(GoogleCloudOptions).temp_location
    # In a container of its own, each worker would have another folder of that name.
    in_containers = options.view_as(PortableOptions).environment_type in (None, "DOCKER")
    if not location or (in_containers and not storage.is_remote(storage.as_path(location))):
        return None
    return storage.as_path(location).rstrip("/") + "/"


def keeps_buckets_in_files(pipeline: beam.Pipeline, has_shared_folder: bool = True) -> bool:
    """Returns whether a shuffle of bounded input spills to files, or else uses a GroupByKey.

    Dataflow's shuffle service takes any amount. Other runners hold a GroupByKey in memory.
    """
    return has_shared_folder and not is_dataflow(pipeline.runner)


class Turns:
    """Lets a worker run no more of our large tasks at once than it has cores.

    Prism runs eight bundles at a time however few the cores, and each would hold its own buffers.
    """

    def __init__(self, at_once: int) -> None:
        self._free = at_once
        self._changes = 0
        self._changed = threading.Condition()

    @contextmanager
    def taking_one(self, patience: float | None = None) -> Iterator[None]:
        """Waits for a turn, or else until no turn has begun or ended for `patience` seconds."""
        with self._changed:
            while self._free <= 0:
                seen = self._changes
                self._changed.wait(patience)
                if self._changes == seen:  # If several time out at once, only one proceeds.
                    break
            self._add(-1)
        try:
            yield
        finally:
            with self._changed:
                self._add(1)

    def _add(self, turns: int) -> None:
        self._free += turns
        self._changes += 1
        self._changed.notify_all()


# There are at least two turns, or a single core would idle while its task waits for a file.
TURNS = Turns(max(2, usable_cores()))


def turn_for(size: int) -> AbstractContextManager[None]:
    """Returns a turn for reading `size` bytes and handing them to a user's steps.

    A small read needs no turn. The user's steps may hold theirs while they wait for a service or
    for another bundle, so the wait for a turn has a time limit.
    """
    return TURNS.taking_one(_PATIENCE_SECONDS) if size > _LITTLE_BYTES else nullcontext()
