"""Runs a conversion's tasks in a pipeline.

Tasks write their own files. So only tasks and receipts pass through the runner, and no records,
except in a shuffle on Dataflow.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeAlias

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._conversion.inputs import Input
from beam_tfrecord._conversion.job import Job, Shuffle
from beam_tfrecord._conversion.planning import plan_buckets, plan_tasks
from beam_tfrecord._conversion.receipts import Receipt, publish_job
from beam_tfrecord._conversion.running import run_in_turn
from beam_tfrecord._conversion.tasks import RowReader, ScatterRows, Task
from beam_tfrecord._counting import Count
from beam_tfrecord._output.shards import Shard

from . import counters
from .applying import with_workarounds
from .coders import Block, NumberedBlock
from .deferred import Deferred, known
from .grouped_shuffle import bucket_count, scatter_and_permute
from .runners import has_one_worker, keeps_buckets_in_files
from .sink import write_blocks
from .tagged import apply_tagged

_LOG = logging.getLogger("beam_tfrecord")

# A task is keyed by its number, so that a GroupByKey spreads the tasks over the workers. Receipts
# all have the same key, so that a GroupByKey gathers them.
_KeyedTask: TypeAlias = tuple[int, Task]
_KeyedReceipt: TypeAlias = tuple[int, Receipt]
_ALL = 0


@dataclass(frozen=True)
class Conversion:
    """A job, as far as it is known while the pipeline is built."""

    job: Deferred[Job]
    # Copies of two of the job's settings, which decide the pipeline's steps and so cannot wait.
    shuffle: Shuffle | None
    shards: int
    count: Count = counters.count

    @classmethod
    def of(cls, job: Job, count: Count = counters.count) -> "Conversion":
        return cls(known(job), job.shuffle, job.destination.base.names.count, count)


class Convert(beam.PTransform):
    """Runs a conversion, and returns the paths of all its files. A worker opens the inputs."""

    def __init__(self, open_inputs: Callable[[], Sequence[Input]], conversion: Conversion) -> None:
        super().__init__()
        self._open_inputs, self._conversion = open_inputs, conversion

    def display_data(self) -> dict[str, object]:
        conversion, job = self._conversion, self._conversion.job
        return {
            "output": job.get().destination.base.names.unsharded if job.is_known else str(job),
            "shards": conversion.shards,
            "shuffle": conversion.shuffle is not None,
        }

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        conversion = self._conversion
        if conversion.job.is_known:
            conversion.job.get().destination.refuse_earlier_runs()
        start = begin.pipeline | "Start" >> beam.Impulse()
        if conversion.shuffle and has_one_worker(begin.pipeline):
            # There is nobody to share tasks with, and a shuffle's five stages cost Beam 0.2 s.
            whole_job = beam.FlatMap(_run_whole_job, self._open_inputs, conversion)
            return with_workarounds(self, start | "RunAll" >> whole_job.with_output_types(str))
        tasks = (
            start
            | "Plan"
            >> beam.FlatMap(_plan, self._open_inputs, conversion).with_output_types(_KeyedTask)
            | "Distribute" >> beam.GroupByKey()
        )
        if conversion.shuffle is None:
            receipts = tasks | "ConvertAndWrite" >> beam.FlatMap(
                _run, conversion
            ).with_output_types(_KeyedReceipt)
        elif keeps_buckets_in_files(begin.pipeline.runner):
            receipts = tasks | ShuffleInFiles(conversion)
        else:
            receipts = tasks | ShuffleInRunner(conversion)
        paths = (
            receipts
            | "Gather" >> beam.GroupByKey()
            | "Publish" >> beam.FlatMap(_publish, conversion).with_output_types(Any)
        )
        paths.element_type = str  # As a hint, it would refuse a TimestampedValue at run time.
        return with_workarounds(self, paths)


class ShuffleInFiles(beam.PTransform):
    """Runs the tasks of a shuffle that spills its buckets, and gives the last ones' receipts."""

    def __init__(self, conversion: Conversion) -> None:
        super().__init__()
        self._conversion = conversion

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        return (
            tasks
            | "ConvertAndScatter"
            >> beam.FlatMap(_run, self._conversion).with_output_types(_KeyedReceipt)
            | "GatherHandles" >> beam.GroupByKey()
            | "PlanBuckets"
            >> beam.FlatMap(_plan_buckets, self._conversion).with_output_types(_KeyedTask)
            | "Distribute" >> beam.GroupByKey()
            | "PermuteAndWrite"
            >> beam.FlatMap(_run, self._conversion).with_output_types(_KeyedReceipt)
        )


class ShuffleInRunner(beam.PTransform):
    """Sends the tasks' records through a GroupByKey, and gives receipts for tasks and shards."""

    def __init__(self, conversion: Conversion) -> None:
        super().__init__()
        self._conversion = conversion

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        conversion, shuffle = self._conversion, self._conversion.shuffle
        assert shuffle is not None
        if shuffle.folder:
            _LOG.warning("Dataflow has a shuffle service, so %s is not used.", shuffle.folder)
        blocks, read = apply_tagged(
            tasks,
            "Convert",
            beam.FlatMap(_read_blocks, conversion),
            blocks=NumberedBlock,
            receipts=_KeyedReceipt,
        )
        destination = conversion.job.then(attrgetter("limited_destination"))
        shards = write_blocks(
            scatter_and_permute(blocks, shuffle.seed), destination, conversion.shards
        )
        written = shards | "Report" >> beam.Map(_shard_receipt).with_output_types(_KeyedReceipt)
        return (read, written) | "Merge" >> beam.Flatten()


@no_annotations
def _run_whole_job(
    _: bytes, open_inputs: Callable[[], Sequence[Input]], conversion: Conversion
) -> list[str]:
    return [file.path for file in run_in_turn(open_inputs, conversion.job.get(), conversion.count)]


@no_annotations
def _plan(
    _: bytes, open_inputs: Callable[[], Sequence[Input]], conversion: Conversion
) -> list[_KeyedTask]:
    tasks = plan_tasks(open_inputs, conversion.job.get())
    return [(task.number, task) for task in tasks]


@no_annotations
def _run(group: tuple[int, Iterable[Task]], conversion: Conversion) -> Iterator[_KeyedReceipt]:
    for task in group[1]:
        yield _ALL, task.run(conversion.job.get(), conversion.count)


@no_annotations
def _plan_buckets(group: tuple[int, Iterable[Receipt]], conversion: Conversion) -> list[_KeyedTask]:
    tasks = plan_buckets(group[1], conversion.job.get(), conversion.count)
    return [(task.number, task) for task in tasks]


@no_annotations
def _publish(
    group: tuple[int, Iterable[Receipt]], conversion: Conversion
) -> Iterator[beam.window.TimestampedValue]:
    for file in publish_job(group[1], conversion.job.get(), conversion.count):
        # The GroupByKey moved the time to the window's end. Reset it, as a source would.
        yield beam.window.TimestampedValue(file.path, beam.window.MIN_TIMESTAMP)


@no_annotations
def _read_blocks(
    group: tuple[int, Iterable[Task]], conversion: Conversion
) -> Iterator[NumberedBlock | TaggedOutput]:
    job = conversion.job.get()
    for task in group[1]:
        work, rows = task.work, 0
        if isinstance(work, ScatterRows):  # An input with no rows has no such task.
            buckets = bucket_count(work.input_bytes, job.sizes.largest_bucket)
            reader = RowReader(work.input, work.span, job, conversion.count)
            with job.supervisor.watching():
                for key, _, records in reader.placed():
                    yield (key, buckets), Block(records)
            rows = reader.rows
        yield TaggedOutput("receipts", (_ALL, task.with_task_number(Receipt(rows))))


@no_annotations
def _shard_receipt(shard: Shard) -> _KeyedReceipt:
    return _ALL, Receipt(shards=[shard])
