"""Runs a conversion in a pipeline. Records cross the runner only in a shuffle on Dataflow."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._conversion.inputs import Input, OpenInputs
from beam_tfrecord._conversion.job import Job
from beam_tfrecord._conversion.planning import checked_inputs, plan_first, plan_surveyed
from beam_tfrecord._conversion.receipts import Receipt
from beam_tfrecord._conversion.running import run_job
from beam_tfrecord._conversion.tasks import ConvertRows, Task
from beam_tfrecord._counting import tallied
from beam_tfrecord._files.matching import Patterns

from .blocks import Block, NumberedBlock
from .deferred import Deferred
from .grouped_shuffle import bucket_count
from .metrics import count, report_read
from .outputs import apply_tagged, with_workarounds
from .rounds import (
    ALL,
    GraphJob,
    KeyedReceipt,
    KeyedTask,
    gather_and_publish,
    keyed,
    plan_round,
    reported_paths,
    run_round,
    shuffles_in_runner,
)
from .runners import has_one_worker
from .sink import shuffle_and_write


class Convert(beam.PTransform):
    """Runs a conversion, and returns the paths of all its files. A worker opens the inputs.

    `patterns` are those that the inputs' files were matched by, for lineage. `surveys` says
    whether an input needs a survey, which the workers then share.
    """

    def __init__(
        self,
        open_inputs: OpenInputs,
        patterns: Deferred[Patterns],
        job: GraphJob,
        surveys: bool = False,
    ) -> None:
        super().__init__()
        self._opening, self._job, self._surveys = (open_inputs, patterns), job, surveys

    def display_data(self) -> dict[str, object]:
        return self._job.display_data()

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        pipeline, draft = begin.pipeline, self._job.job
        job, start = self._job.argument(pipeline), pipeline | "Start" >> beam.Impulse()
        if has_one_worker(pipeline):
            # There is nobody to share tasks with, and each stage costs Beam time.
            whole_job = beam.FlatMap(_run_whole_job, self._opening, job)
            return with_workarounds(self, start | "RunAll" >> whole_job.with_output_types(str))
        planning = beam.FlatMap(_plan, self._opening, self._surveys, job)
        tasks = start | "Plan" >> planning.with_output_types(KeyedTask)
        if self._surveys:
            tasks = plan_round(run_round(tasks, "Survey", job), "Convert", plan_surveyed, job)
        if shuffles_in_runner(draft, pipeline):
            blocks, read = apply_tagged(
                tasks | "Distribute" >> beam.GroupByKey(),
                "Convert",
                beam.FlatMap(_read_blocks, job),
                blocks=NumberedBlock,
                receipts=KeyedReceipt,
            )
            receipts = shuffle_and_write(blocks, read, draft, job)
        else:
            receipts = run_round(tasks, "Convert", job)
        return with_workarounds(self, gather_and_publish(receipts, draft.gathering_rounds, job))


_Opening: TypeAlias = tuple[OpenInputs, Deferred[Patterns]]


def _opened(opening: _Opening, job: Job) -> Sequence[Input]:
    open_inputs, patterns = opening
    inputs, amounts = tallied(checked_inputs, open_inputs, job)
    for name, amount in amounts.items():
        count(name, amount)
    report_read(patterns.get())
    return inputs


@no_annotations
def _run_whole_job(_: bytes, opening: _Opening, job: Deferred[Job]) -> list[str]:
    return reported_paths(run_job(_opened(opening, job.get()), job.get()), job.get())


@no_annotations
def _plan(_: bytes, opening: _Opening, surveys: bool, job: Deferred[Job]) -> list[KeyedTask]:
    return keyed(plan_first(_opened(opening, job.get()), job.get(), surveys))


@no_annotations
def _read_blocks(
    group: tuple[int, Iterable[Task]], deferred: Deferred[Job]
) -> Iterator[NumberedBlock | TaggedOutput]:
    job = deferred.get()
    for task in group[1]:
        work, receipt = task.work, Receipt()
        if isinstance(work, ConvertRows):  # An input with no rows has no such task.
            buckets = bucket_count(work.input_bytes, job.sizes.largest_bucket)
            with job.supervisor.watching():
                for _, routing in work.routings(job):
                    receipt = receipt.adding(routing)
                    yield from (((key, buckets), Block(own)) for key, own in routing.by_key)
        yield TaggedOutput("receipts", (ALL, task.signed(receipt)))
