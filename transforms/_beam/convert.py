"""Runs a conversion in a pipeline. Records cross the runner only in a shuffle on Dataflow."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._conversion.inputs import FindInputs, Input
from beam_tfrecord._conversion.job import Job
from beam_tfrecord._conversion.local_jobs import run_job
from beam_tfrecord._conversion.plans import (
    checked_inputs,
    plan_first,
    plan_surveyed,
    refuse_earlier_shards,
)
from beam_tfrecord._conversion.receipts import Receipt
from beam_tfrecord._conversion.tasks import ConvertRows, Task
from beam_tfrecord._counters import tallied
from beam_tfrecord._files.patterns import Patterns
from beam_tfrecord._sources.shares import Unopened

from .blocks import Block, NumberedBlock
from .deferred import Deferred, known
from .grouped_shuffle import bucket_count
from .input_scans import opened, scanned
from .metrics import count_tally, report_read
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
    spread,
)
from .runners import has_one_worker
from .sink import shuffle_and_write
from .worker_files import beside_the_graph


class Convert(beam.PTransform):
    """Runs a conversion, and returns the paths of all its files. A worker finds the inputs.

    `patterns` are the patterns that `find` matches, to report as lineage. `surveys` says whether an
    input needs a survey, and `is_slow_to_open` whether opening an input may read all of it. The
    workers share the work of both.
    """

    def __init__(
        self,
        find: FindInputs,
        patterns: Deferred[Patterns],
        job: GraphJob,
        surveys: bool = False,
        is_slow_to_open: bool = False,
    ) -> None:
        super().__init__()
        self._finding, self._job = known(_Finding(find, patterns)), job
        self._surveys, self._is_slow_to_open = surveys, is_slow_to_open

    def display_data(self) -> dict[str, object]:
        return self._job.display_data()

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        pipeline, draft = begin.pipeline, self._job.job
        job, start = self._job.argument(pipeline), pipeline | "Start" >> beam.Impulse()
        finding = beside_the_graph(pipeline, self._finding)
        if has_one_worker(pipeline):
            # There is nobody to share tasks with, and each stage costs Beam time.
            whole_job = beam.FlatMap(_run_whole_job, finding, job)
            return with_workarounds(self, start | "RunAll" >> whole_job.with_output_types(str))
        if self._is_slow_to_open or not draft.launcher_tag:
            find = partial(_find, finding, None if self._job.late else draft)
            findings = scanned(start, find, draft.supervisor)
            planning = beam.FlatMap(_plan_scanned, findings, self._surveys, job)
        else:
            planning = beam.FlatMap(_plan, finding, self._surveys, job)
        tasks = start | "Plan" >> planning.with_output_types(KeyedTask)
        if self._surveys:
            tasks = plan_round(run_round(tasks, "Survey", job), "Convert", plan_surveyed, job)
        if shuffles_in_runner(draft, pipeline):
            blocks, read = apply_tagged(
                spread(tasks, "Convert"),
                "Convert",
                beam.FlatMap(_read_blocks, job),
                blocks=NumberedBlock,
                receipts=KeyedReceipt,
            )
            receipts = shuffle_and_write(blocks, read, draft, job)
        else:
            receipts = run_round(tasks, "Convert", job)
        return with_workarounds(self, gather_and_publish(receipts, draft, job))


class _Finding(NamedTuple):
    """The function that finds a job's inputs, and the patterns that it matches."""

    find: FindInputs
    patterns: Deferred[Patterns]


def _find(finding: Deferred[_Finding], job: Job | None = None) -> Sequence[Unopened[list[Input]]]:
    """Matches the inputs, and reports their lineage.

    Given a job, it first refuses an output that has shards which the job may not replace.
    """
    if job is not None and not job.destination.may_replace:
        refuse_earlier_shards(job)
    found = finding.get().find()
    report_read(finding.get().patterns.get())
    return found


def _open_and_check(open_all: Callable[[], Iterable[list[Input]]], job: Job) -> Sequence[Input]:
    return count_tally(*tallied(checked_inputs, lambda: list(chain(*open_all())), job))


def _open_here(finding: Deferred[_Finding], job: Job) -> Sequence[Input]:
    """Finds, opens and checks the inputs on this worker alone."""
    return _open_and_check(lambda: [unopened.open(None) for unopened in _find(finding)], job)


@no_annotations
def _run_whole_job(_: bytes, finding: Deferred[_Finding], job: Deferred[Job]) -> list[str]:
    return reported_paths(run_job(_open_here(finding, job.get()), job.get()), job.get())


@no_annotations
def _plan(
    _: bytes, finding: Deferred[_Finding], surveys: bool, job: Deferred[Job]
) -> list[KeyedTask]:
    return keyed(plan_first(_open_here(finding, job.get()), job.get(), surveys))


@no_annotations
def _plan_scanned(
    _: bytes, findings: Iterable[Any], surveys: bool, job: Deferred[Job]
) -> list[KeyedTask]:
    return keyed(
        plan_first(_open_and_check(partial(opened, findings), job.get()), job.get(), surveys)
    )


@no_annotations
def _read_blocks(task: Task, deferred: Deferred[Job]) -> Iterator[NumberedBlock | TaggedOutput]:
    """Yields a task's records for a shuffle in the runner, and then its receipt."""
    job, work, receipt = deferred.get(), task.work, Receipt()
    if isinstance(work, ConvertRows):  # An input with no rows has no such task.
        buckets = bucket_count(work.input_bytes, job.sizes.largest_bucket)
        with job.supervisor.watching():
            for _, routing in work.routings(job):
                receipt = receipt.with_routing(routing)
                yield from (((key, buckets), Block(records)) for key, records in routing.by_key)
    yield TaggedOutput("receipts", (ALL, task.signed(receipt)))
