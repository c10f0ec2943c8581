"""What tasks report, and the checks that nothing was lost before a job's files are published."""

import logging
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from beam_tfrecord._dataset.evidence import changed_features
from beam_tfrecord._errors import Error
from beam_tfrecord._example.splitter import Splitter
from beam_tfrecord._output.catalog import shown
from beam_tfrecord._output.earlier_runs import Describe
from beam_tfrecord._output.manifest import Manifest
from beam_tfrecord._output.publication import PublishedFile, publish
from beam_tfrecord._output.shards import Shard

from .inputs import Input
from .job import Job
from .partition_keys import MAX_PARTITIONS, too_many_partitions
from .routes import Routing
from .runs import Handle, plan_checksum
from .summary import Summary

_LOG = logging.getLogger("beam_tfrecord")
_SURELY_SOME_ROWS = 20  # A split that should get so many gets none once in 500 million jobs.


class RunTotals(NamedTuple):
    """What every planner must know of all a receipt's runs, though it gets only some of them."""

    checksum: int  # the same for every receipt of the same runs
    size: int  # of the runs, as uncompressed records
    planner: int = 0  # the planner that gets this share of the receipt


@dataclass(frozen=True)
class Receipt:
    """The rows that some work took in, and the files that it put them in."""

    rows_read: int = 0
    files: Sequence[Shard | Handle] = ()
    summary: Summary = field(default_factory=Summary)
    surveyed: tuple[int, Input] | None = None  # an input's number, and a surveyed span of it
    # The task's number, and how many tasks its plan has. A runner's bundle has neither.
    task: int = -1
    tasks: int = 0
    plan: int = 0  # identifies the plan, since a runner that plans again may get a different one
    # Which worker planned its task, and how many shared the planning of the round.
    planner: int = 0
    planners: int = 1
    share_of: RunTotals | None = None  # set if this is only one planner's share of a receipt

    def with_routing(self, routing: Routing) -> "Receipt":
        """Returns the receipt after one more batch's rows have been taken in."""
        rows = self.rows_read + routing.rows - routing.summary.left_out
        return replace(self, rows_read=rows, summary=Summary.total([self.summary, routing.summary]))

    @property
    def run_totals(self) -> RunTotals:
        size = sum(int(handle.runs["size"].sum()) for handle in self.handles)
        return self.share_of or RunTotals(plan_checksum(self.handles), size)

    def for_planners(self, planners: int) -> list["Receipt"]:
        """Divides the receipt among the planners, each of which gets the runs of some keys.

        Every planner gets a share, even if it is empty, so that each can check that no task was
        lost. The first also gets the shards and the summary.
        """
        by_planner: list[list[Handle]] = [[] for _ in range(planners)]
        for handle in self.handles:
            # Keys that differ only in letter case must reach the same planner, which refuses them
            # if the disk ignores case.
            names = (key.casefold().encode(errors="replace") for key in handle.keys)
            of_keys = np.array([zlib.crc32(name) % planners for name in names])
            for planner in np.unique(of_keys).tolist():
                by_planner[planner].append(handle.with_keys(of_keys == planner))
        run_totals = self.run_totals
        first, *others = (
            replace(
                self,
                rows_read=sum(handle.records for handle in handles),
                files=handles,
                summary=Summary(),
                share_of=run_totals._replace(planner=planner),
            )
            for planner, handles in enumerate(by_planner)
        )
        rows = self.rows_read - sum(share.rows_read for share in others)
        files = [*self.shards, *first.files]
        return [replace(first, rows_read=rows, files=files, summary=self.summary), *others]

    @property
    def shards(self) -> list[Shard]:
        return [file for file in self.files if isinstance(file, Shard)]

    @property
    def handles(self) -> list[Handle]:
        return [file for file in self.files if isinstance(file, Handle)]


def checked_receipts(receipts: Iterable[Receipt], job: Job) -> list[Receipt]:
    """Returns a round's receipts in order, or raises an error if a task or a row was lost."""
    # A runner's bundles have no numbers. They are sorted by their contents, so that a runner which
    # repeats work still makes the same shards.
    ordered = sorted(
        receipts, key=lambda item: (item.planner, item.task, [h.fingerprint for h in item.handles])
    )
    reported = [(receipt.planner, receipt.task) for receipt in ordered if receipt.tasks]
    tasks = {receipt.planner: receipt.tasks for receipt in ordered if receipt.tasks}
    planners = max((receipt.planners for receipt in ordered), default=1)
    planned = [
        (planner, task)
        for planner in range(planners)
        for task in range(tasks.get(planner, bool(reported)))
    ]
    if (job.reads_input and not reported) or reported != planned:
        raise Error(
            f"The runner lost or repeated work: {len(reported):,} tasks reported, and "
            f"{len(planned):,} were planned. Nothing was published. Run the job again."
        )
    if len({receipt.plan for receipt in ordered if receipt.tasks}) > 1:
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
    """The files that a job has published, and the summary of their records."""

    files: list[PublishedFile]
    summary: Summary


def describer(summary: Summary, job: Job) -> Describe | None:
    """Returns the function that makes the job's manifest, or None if it writes no manifest."""
    return partial(summary.manifest, job.destination) if job.destination.has_manifest else None


def publish_job(receipts: Iterable[Receipt], job: Job) -> Published:
    """Publishes the shards of a job's last round, if they hold every row that was read."""
    with job.supervisor.watching():
        ordered = checked_receipts(receipts, job)
        summary = Summary.total([job.known, *(receipt.summary for receipt in ordered)])
        summary.rounding.refuse()
        shards = [shard for receipt in ordered for shard in receipt.shards]
        # Each planner has checked only its own keys against this limit.
        if len({shard.key for shard in shards}) > MAX_PARTITIONS:
            raise too_many_partitions(job.destination.partition_by)
        files = publish(job.destination, shards, describer(summary, job), _warn_of_changed_features)
        if job.shuffles:
            job.spill_folder.discard()
        job.count("files_written", len(files))
        _warn_of_left_out(summary.left_out)
        if job.splitter:
            _warn_of_empty_splits(job.splitter, shards)
        return Published(files, summary)


def _warn_of_changed_features(old: Manifest, new: Manifest) -> None:
    if changes := changed_features(old, new):
        _LOG.warning(
            "%s: %s. That may change the keys and shapes of a loader's batches, and feature_spec. "
            "To pin them, pass required, shapes or defaults there.",
            shown(new.path),
            "; ".join(changes[:10]) + f"; and {len(changes) - 10} more" * (len(changes) > 10),
        )


def _warn_of_empty_splits(splitter: Splitter, shards: Sequence[Shard]) -> None:
    """Warns of each split that is empty, though by chance it would not be."""
    total = sum(shard.records for shard in shards)
    filled = {shard.key.split("/")[0] for shard in shards if shard.records}
    for name, weight in zip(splitter.names, splitter.weights, strict=True):
        if name not in filled and total * weight >= _SURELY_SOME_ROWS * sum(splitter.weights):
            _LOG.warning(
                'The split "%s" got none of %s rows. Either few rows or keys differ, or the input '
                "was split by the same hash. In that case, name its split with input_split "
                "(--input-split), or use weights of another sum.",
                name,
                f"{total:,}",
            )


def _warn_of_left_out(rows: int) -> None:
    if rows:
        _LOG.warning(
            "Rows that meet no split's condition were not written: %s. To keep them, add a last "
            'split with the condition "True".',
            f"{rows:,}",
        )
