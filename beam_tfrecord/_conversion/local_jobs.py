"""Runs a job's rounds in this process, and cleans up after a job that has failed anywhere."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from beam_tfrecord._counters import Count, count_nothing
from beam_tfrecord._errors import Error
from beam_tfrecord._files import storage
from beam_tfrecord._output.earlier_runs import EarlierRuns
from beam_tfrecord._output.publication import RENAMING
from beam_tfrecord._supervisor import Launcher

from .inputs import Input
from .job import Job
from .plans import needs_survey, plan_first, plan_gathering, plan_surveyed
from .receipts import Published, Receipt, publish_job
from .tasks import Task

_LOG = logging.getLogger("beam_tfrecord")


def run_job(inputs: Sequence[Input], job: Job, threads: Launcher | None = None) -> Published:
    """Runs a whole job on a launcher's threads or, without one, a task at a time on this thread."""
    surveys = needs_survey(inputs, job)
    receipts = _run_round(plan_first(inputs, job, surveys), job, threads)
    if surveys:
        receipts = _run_round(plan_surveyed(receipts, job), job, threads)
    return finish_job(receipts, job, threads)


def finish_job(receipts: Iterable[Receipt], job: Job, threads: Launcher | None = None) -> Published:
    """Runs the rounds that gather runs, if any, and publishes. `threads` is as for `run_job`."""
    for _ in range(job.gathering_rounds):
        receipts = _run_round(plan_gathering(receipts, job), job, threads)
    return publish_job(receipts, job)


def _run_round(tasks: list[Task], job: Job, threads: Launcher | None) -> list[Receipt]:
    if threads is None:
        return [task.run(job) for task in tasks]
    running = [threads.submit(partial(task.run, job)) for task in tasks]
    return [future.result() for future in as_completed(running)]  # The first error comes at once.


@contextmanager
def launched(
    job: Job,
    read: Sequence[str] = (),
    on_count: Count = count_nothing,
    may_still_run: Callable[[BaseException], bool] = lambda error: False,
) -> Iterator[tuple[Job, Launcher]]:
    """Gives a job a launcher. If the block fails, stops the tasks and removes their files.

    `read` are the paths of the job's input. If `may_still_run` says that the job may outlive the
    error on a runner, its files are kept, as it still needs them.
    """
    launcher = Launcher(job.reports_folder, on_count)
    folders = [staging.folder[:-1] for staging in job.temporary_folders]
    new_folders = {above for folder in folders for above in storage.missing_folders(folder)}
    try:
        with launcher:
            yield replace(job, supervisor=launcher), launcher
    except BaseException as error:
        if not may_still_run(error):
            _clean_up(job, read)
            for folder in sorted(new_folders, reverse=True):
                storage.delete_if_empty(folder)
        raise


def _clean_up(job: Job, read: Sequence[str]) -> None:
    """Removes a failed job's temporary folders, unless they hold the only copy of the data."""
    destination, is_only_copy = job.destination, False
    with suppress(Error):  # The job's own error, which is being raised, says more.
        earlier = EarlierRuns(destination)
        unfinished = dict.fromkeys(
            shards for shards in earlier.unfinished if shards.job == destination.token
        )
        for shards in unfinished:
            _LOG.warning("%s", shards)
        is_only_copy = bool(unfinished and earlier.among(read, earlier.shards))
    if is_only_copy:
        _LOG.warning(
            "The output was also the input, so a rerun cannot mend it. The new shards stay in %s, "
            'where the file "%s" lists the renames to finish.',
            ", ".join(staging.folder for staging in destination.stagings),
            RENAMING,
        )
    for folder in job.temporary_folders:
        if not (is_only_copy and folder in destination.stagings):
            folder.discard()
