"""The steps that run a job's rounds of tasks, and publish its files.

Tasks write their own files. So only tasks and receipts pass through the runner, and no records.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import TypeAlias

import apache_beam as beam
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._conversion.job import Job, Sorting
from beam_tfrecord._conversion.local_jobs import finish_job
from beam_tfrecord._conversion.options import JobOptions
from beam_tfrecord._conversion.plans import plan_gathering
from beam_tfrecord._conversion.receipts import Published, Receipt, publish_job
from beam_tfrecord._conversion.tasks import Task
from beam_tfrecord._files.shard_names import ShardNames

from .deferred import Deferred, PathOrProvider, known
from .metrics import count, report_written
from .runners import (
    TURNS,
    as_side_input,
    has_one_worker,
    is_dataflow,
    is_local,
    is_template,
    keeps_buckets_in_files,
    report_sizes,
)
from .worker_files import bring_packages

# A task is keyed by its number, so that a GroupByKey spreads the tasks over the workers. Receipts
# all have the same key, so that a GroupByKey gathers them.
KeyedTask: TypeAlias = tuple[int, Task]
KeyedReceipt: TypeAlias = tuple[int, Receipt]
ALL = 0

# An argument for a step, which Beam then calls with a `Deferred[Job]`.
JobArgument: TypeAlias = "Deferred[Job] | beam.pvalue.AsSingleton"
Planner: TypeAlias = Callable[[Iterable[Receipt], Job], list[Task]]


@dataclass(frozen=True)
class GraphJob:
    """A job, as far as it is known while the pipeline is built.

    A template may learn its output's path only when it runs. Until then `job` has a stand-in path,
    which is enough to check the options and to choose the pipeline's steps.
    """

    job: Job
    late: Deferred[Job] | None = None  # the job with the real path, if that is not known yet

    @classmethod
    def of(
        cls,
        naming: Callable[..., ShardNames],
        paths: Sequence[PathOrProvider],
        options: JobOptions,
        make: Callable[..., Job],
    ) -> "GraphJob":
        """Returns the job for an output, or a draft if its paths are known only at run time.

        `naming` turns the paths into shard names, and `make` turns names and options into a job.
        """
        late = Deferred(naming, *paths).then(partial(make, options=options))
        if late.is_known:
            return cls(replace(late.get(), counter=count))
        stand_in = naming(*["output", ""][: len(paths)])
        # The codec depends on the real path, so the options that depend on it cannot be checked.
        draft = make(stand_in, {**options, "compression_level": None, "block_bytes": None})
        return cls(replace(draft, counter=count), late)

    def display_data(self) -> dict[str, object]:
        destination = self.job.destination
        return {
            "output": destination.names.unsharded if self.late is None else str(self.late),
            "shards": destination.names.count,
            "shuffle": self.job.shuffles,
        }

    def applied_to(self, pipeline: beam.Pipeline) -> "GraphJob":
        """Returns the job for one use of its transform, with temporary folders of its own."""
        return replace(self, job=placed(self.job.for_another_run(), pipeline))

    def argument(self, pipeline: beam.Pipeline) -> JobArgument:
        """Returns the job as an argument for steps.

        In a template that is a side input, which gives each run temporary folders of its own. Other
        graphs get the job itself, because Prism, Flink and Spark keep all the records that go to a
        step with a side input.
        """
        job = self.late.then(partial(_with_path_of, self.job)) if self.late else known(self.job)
        if not is_template(pipeline, has_runtime_paths=not job.is_known):
            return job
        renewed = pipeline | "EachRun" >> beam.Impulse() | "NameRun" >> beam.Map(_renew, job)
        return beam.pvalue.AsSingleton(renewed)


def placed(job: Job, pipeline: beam.Pipeline) -> Job:
    """Returns the job as it must run on the pipeline's runner."""
    if is_local(pipeline.runner, pipeline.options):
        return job
    bring_packages(pipeline, [job.destination.root, job.shuffle_folder or ""])
    remote, compression = job.on_remote_workers(), job.destination.compression
    # Dataflow runs a process on each core, so each should compress on one thread.
    if is_dataflow(pipeline.runner) and compression.threads is None:
        destination = replace(job.destination, compression=replace(compression, threads=1))
        remote = replace(remote, destination=destination)
    if not shuffles_in_runner(job, pipeline):
        return remote
    # In a GroupByKey's shuffle the scattering tasks write no files, so there may be many more.
    sizes = replace(job.sizes, most_scatter_tasks=job.sizes.most_tasks)
    return replace(remote, shares_shards=False, sizes=sizes)


def shuffles_in_runner(job: Job, pipeline: beam.Pipeline) -> bool:
    """Returns whether the job's buckets pass through a GroupByKey, and not through files."""
    is_plain_shuffle = job.sorting is Sorting.SCATTERED and not job.destination.partition_by
    return is_plain_shuffle and not keeps_buckets_in_files(pipeline)


def plan_round(
    receipts: beam.PCollection, name: str, plan: Planner, job: JobArgument
) -> beam.PCollection:
    """Gathers one round's receipts, and gives the keyed tasks of the next."""
    return (
        receipts
        | f"CollectFor{name}" >> beam.GroupByKey()
        | f"Plan{name}" >> beam.FlatMap(_plan, plan, job).with_output_types(KeyedTask)
    )


def spread(tasks: beam.PCollection, name: str) -> beam.PCollection:
    """Spreads keyed tasks over the workers, and gives them without their keys."""
    unkeyed = (
        tasks
        | f"Distribute{name}" >> beam.GroupByKey()
        | f"Take{name}" >> beam.FlatMap(_values).with_output_types(Task)
    )
    return report_sizes(unkeyed, f"Distribute{name}", attrgetter("size"))


def run_round(tasks: beam.PCollection, name: str, job: JobArgument) -> beam.PCollection:
    """Runs keyed tasks on the workers, and gives their receipts."""
    return spread(tasks, name) | name >> beam.Map(_run, job).with_output_types(KeyedReceipt)


def gather_and_publish(
    receipts: beam.PCollection, draft: Job, job: JobArgument
) -> beam.PCollection:
    """Makes shards of any runs, publishes all shards, and gives their paths."""
    finish: Callable[[Iterable[Receipt], Job], Published] = finish_job
    # With one worker there is nobody to share tasks with, and each stage costs Beam time.
    if not has_one_worker(receipts.pipeline):
        finish = publish_job
        if draft.planners > 1:
            dealing = beam.FlatMap(_deal, draft.planners).with_output_types(KeyedReceipt)
            receipts = receipts | "DealToPlanners" >> dealing
        for name in ["Gather", "Join"][: draft.gathering_rounds]:
            receipts = run_round(plan_round(receipts, name, plan_gathering, job), name, job)
    publishing = beam.FlatMap(_publish, as_side_input(receipts, ""), finish, job)
    return (
        receipts.pipeline
        | "Once" >> beam.Impulse()
        | "Publish" >> publishing.with_output_types(str)
    )


def keyed(tasks: Iterable[Task]) -> list[KeyedTask]:
    """Gives each task a key that no other task of its round has, whichever planner made it."""
    return [(task.number * task.planners + task.planner, task) for task in tasks]


def reported_paths(published: Published, job: Job) -> list[str]:
    """Returns the files' paths, after reporting them as lineage."""
    paths = [file.path for file in published.files]
    report_written(paths, job.destination)
    return paths


def _with_path_of(job: Job, late: Job) -> Job:
    """Returns `job` with the destination of `late`, but with its own token and threads."""
    compression = replace(late.destination.compression, threads=job.destination.compression.threads)
    destination = replace(late.destination, compression=compression)
    return replace(job, destination=destination.with_token(job.destination.token))


@no_annotations
def _renew(_: bytes, job: Deferred[Job]) -> Deferred[Job]:
    return known(job.get().for_another_run())


@no_annotations
def _plan(
    group: tuple[int, Iterable[Receipt]], plan: Planner, job: Deferred[Job]
) -> list[KeyedTask]:
    return keyed(plan(group[1], job.get()))


@no_annotations
def _values(group: tuple[int, Iterable[Task]]) -> Iterable[Task]:
    return group[1]


@no_annotations
def _run(task: Task, job: Deferred[Job]) -> KeyedReceipt:
    with TURNS.taking_one():
        return ALL, task.run(job.get())


@no_annotations
def _deal(receipt: KeyedReceipt, planners: int) -> Iterable[KeyedReceipt]:
    return enumerate(receipt[1].for_planners(planners))


@no_annotations
def _publish(
    _: bytes,
    receipts: Iterable[KeyedReceipt],
    finish: Callable[[Iterable[Receipt], Job], Published],
    job: Deferred[Job],
) -> list[str]:
    return reported_paths(finish([receipt for _, receipt in receipts], job.get()), job.get())
