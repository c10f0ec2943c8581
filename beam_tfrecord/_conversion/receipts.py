"""What tasks report, and the checks that nothing was lost before a job's files are published."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from beam_tfrecord._errors import Error
from beam_tfrecord._output.earlier_runs import Describe
from beam_tfrecord._output.publishing import PublishedFile, publish
from beam_tfrecord._output.shards import Shard

from .inputs import Input
from .job import Job
from .routes import Routing
from .runs import Handle
from .summary import Summary

_LOG = logging.getLogger("beam_tfrecord")


@dataclass(frozen=True)
class Receipt:
    """The rows that some work took in, and the files that it put them in."""

    rows_read: int = 0
    files: Sequence[Shard | Handle] = ()
    summary: Summary = field(default_factory=Summary)
    surveyed: tuple[int, Input] | None = None  # a share of an input, with the input's number
    # The task's number, and how many tasks its plan has. A runner's bundle has neither.
    task: int = -1
    tasks: int = 0
    plan: int = 0  # sets plans apart, where a runner that plans again may come to another

    def adding(self, routing: Routing) -> "Receipt":
        """Returns the receipt after one more batch's rows have been taken in."""
        rows = self.rows_read + routing.rows - routing.summary.left_out
        return replace(self, rows_read=rows, summary=Summary.total([self.summary, routing.summary]))

    @property
    def shards(self) -> list[Shard]:
        return [file for file in self.files if isinstance(file, Shard)]

    @property
    def handles(self) -> list[Handle]:
        return [file for file in self.files if isinstance(file, Handle)]


def checked_receipts(receipts: Iterable[Receipt], job: Job) -> list[Receipt]:
    """Returns a round's receipts in order, or raises an error if a task or a row was lost."""
    # Bundles go by their contents, so that a runner which repeats work comes to the same shards.
    ordered = sorted(receipts, key=lambda own: (own.task, [h.fingerprint for h in own.handles]))
    numbers = [receipt.task for receipt in ordered if receipt.tasks]
    planned = max((receipt.tasks for receipt in ordered), default=0)
    if (job.reads_input and not numbers) or numbers != list(range(planned)):
        raise Error(
            f"The runner lost or repeated work: {len(numbers):,} tasks reported, and {planned:,} "
            "were planned. Nothing was published. Run the job again."
        )
    if len({receipt.plan for receipt in ordered}) > 1:
        raise Error(
            "The runner repeated some work, and its records then came in another order. "
            "Nothing was published. Run the job again."
        )
    read = sum(receipt.rows_read for receipt in ordered)
    written = sum(file.records for receipt in ordered for file in receipt.files)
    if read != written:
        raise Error(
            f"Records were lost or repeated: {read:,} were read, and {written:,} written. "
            "Nothing was published. Run the job again."
        )
    return ordered


class Published(NamedTuple):
    files: list[PublishedFile]
    summary: Summary


def describer(summary: Summary, job: Job) -> Describe | None:
    """Returns what makes the job's manifest, if it has one."""
    return partial(summary.manifest, job.destination) if job.destination.has_manifest else None


def publish_job(receipts: Iterable[Receipt], job: Job) -> Published:
    """Publishes the shards of a job's last round, if they hold every row that was read."""
    with job.supervisor.watching():
        ordered = checked_receipts(receipts, job)
        summary = Summary.total([job.known, *(receipt.summary for receipt in ordered)])
        summary.rounding.refuse()
        shards = [shard for receipt in ordered for shard in receipt.shards]
        files = publish(job.destination, shards, describer(summary, job))
        if job.shuffles:
            job.spill_folder.discard()
        job.count("files_written", len(files))
        warn_of_left_out(summary.left_out)
        return Published(files, summary)


def warn_of_left_out(rows: int) -> None:
    if rows:
        _LOG.warning(
            "Rows that meet no split's condition were not written: %s. To keep them, add a last "
            'split with the condition "True".',
            f"{rows:,}",
        )
