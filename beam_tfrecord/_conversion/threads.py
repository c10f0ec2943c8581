"""Runs a job on this machine's cores, without Beam.

Threads are enough, because reading, the kernels and the codecs all release the GIL.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from beam_tfrecord._counting import count_nothing
from beam_tfrecord._output.publishing import PublishedFile

from .inputs import Input
from .job import Job
from .planning import plan_buckets, plan_tasks
from .receipts import Receipt, publish_job
from .tasks import Task


def run_on_threads(inputs: Sequence[Input], job: Job, workers: int) -> list[PublishedFile]:
    """Runs the job, and returns its files.

    It raises the first error of any task at once. The caller then stops the other tasks and
    cleans up, with `job.discard_temporary_files()`.
    """
    pool = ThreadPoolExecutor(workers, "task")

    def run_all(tasks: list[Task]) -> list[Receipt]:
        running = [pool.submit(task.run, job, count_nothing) for task in tasks]
        return [future.result() for future in as_completed(running)]

    try:
        receipts = run_all(plan_tasks(lambda: inputs, job))
        if job.shuffle:
            receipts = run_all(plan_buckets(receipts, job, count_nothing))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return publish_job(receipts, job, count_nothing)
