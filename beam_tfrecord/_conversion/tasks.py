"""The kinds of work that a job consists of. A runner or a thread pool calls `Task.run`."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from beam_tfrecord._arrow.records import BATCH_BYTES, Records
from beam_tfrecord._codecs.codec import Piece
from beam_tfrecord._files.staging import abandoning
from beam_tfrecord._output.shards import Shard, ShardWriter
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._sources.source import Section

from .inputs import Input
from .job import Job, Sizes, Sorting
from .receipts import Receipt
from .routes import Routing, route_batches
from .runs import Handle, Paths, Run, Runs, RunWriter, as_pieces, read_runs, run_count
from .shuffle import Scatterer, permute_buckets
from .spans import Span, positioned
from .summary import Summary


class RoutedWriter:
    """Writes routings to shards or runs, for a planned task or for a runner's bundle.

    `input_bytes` is the estimated size of the job's whole input, if it is known. `tasks_per_shard`
    is as in `Span`.
    """

    def __init__(self, job: Job, input_bytes: int | None = None, tasks_per_shard: int = 1) -> None:
        self._job, self._receipt = job, Receipt()
        self._writer: RunWriter | ShardWriter
        if job.sorting is Sorting.SCATTERED:
            sizes = job.sizes
            buckets = sizes.most_buckets if input_bytes is None else sizes.bucket_count(input_bytes)
            # With many partitions, buckets would be tiny. So each partition starts as one bucket,
            # and a large partition is scattered by the task that reads it.
            buckets = 1 if job.destination.partition_by else buckets
            self._writer = RunWriter(job, Scatterer(job.seed, buckets))
        elif job.sorting or tasks_per_shard > 1:
            self._writer = RunWriter(job, tasks_per_shard=0 if job.sorting else tasks_per_shard)
        else:
            self._writer = ShardWriter(job.limited_destination, job.count)

    def write(self, position: int, routing: Routing) -> None:
        self._receipt = self._receipt.with_routing(routing)
        for keys, records in routing.by_key:
            self._job.supervisor.raise_if_stopped()
            self._writer.write(keys, position, records)

    def close(self) -> Receipt:
        return replace(self._receipt, files=self._writer.close())

    def abandon(self) -> None:
        self._writer.abandon()


@dataclass(frozen=True)
class SurveySections:
    """Reads what planning must know of a span of an input."""

    input: Input  # with only the span's sections
    input_number: int

    def run(self, job: Job) -> Receipt:
        source = self.input.source.surveyed(job.needs_exact_rows, job.supervisor.raise_if_stopped)
        return Receipt(surveyed=(self.input_number, replace(self.input, source=source)))


@dataclass(frozen=True)
class ConvertRows:
    """Converts a span of an input, to shards or to runs."""

    input: Input  # with only the span's sections
    span: Span
    input_bytes: int = 0  # for a shuffle, an estimate for the whole input

    def run(self, job: Job) -> Receipt:
        writer = RoutedWriter(job, self.input_bytes, self.span.tasks_per_shard)
        with abandoning(writer), closing(self.routings(job)) as routings:
            for position, routing in routings:
                writer.write(position, routing)
            return writer.close()

    def routings(self, job: Job) -> Generator[tuple[int, Routing], None, None]:
        """Yields each batch's shard and routing. Reading and routing have their own threads."""
        source = self.input.source
        # A shuffle compresses in a later round, which leaves a core free for routing now. In any
        # other job a second routing thread only costs time.
        threads = min(job.destination.compression.threads_here, 2) if job.shuffles else 1
        with closing(read_ahead(source.read())) as batches:
            pairs = positioned(self.span, source.sections, batches)
            with closing(route_batches(pairs, self.input.route, threads)) as results:
                for position, routing, tally in results:
                    for name, amount in {"rows_read": routing.rows, **tally}.items():
                        job.count(name, amount)
                    if routing.summary.left_out:
                        job.count("rows_in_no_split", routing.summary.left_out)
                    yield position, routing


class ShardRuns(NamedTuple):
    """A span of one key's shards, and the runs that hold its records."""

    key: str
    span: Span
    runs: Runs

    @property
    def rows(self) -> int:
        """The number of the span's own records. The runs may hold more."""
        return sum(self.span.shard_rows or [int(self.runs["rows"].sum())])


@dataclass(frozen=True, eq=False)
class GatherRuns:
    """Makes shards of runs: all the shards of several small keys, or a span of a large key."""

    groups: Sequence[ShardRuns]
    paths: Paths
    sorting: Sorting

    def run(self, job: Job) -> Receipt:
        handles: list[Handle] = []
        runs = np.concatenate([group.runs for group in self.groups])
        shards = ShardWriter(job.limited_destination, job.count)
        with closing(read_runs(self.paths, runs, job)) as stored, abandoning(shards):
            for group in self.groups:
                batches = self._batches(group, islice(stored, run_count(group.runs)), job)
                # A thread pays only for a large group, and there may be thousands of small ones.
                if group.runs["size"].sum() > BATCH_BYTES:
                    batches = read_ahead(batches)
                tasks_per_shard = group.span.tasks_per_shard
                writer = (
                    RunWriter(job, tasks_per_shard=tasks_per_shard)
                    if tasks_per_shard > 1
                    else shards
                )
                with closing(batches), abandoning(writer):
                    for position, batch in batches:
                        writer.write(group.key, position, batch)
                    handles += writer.close() if isinstance(writer, RunWriter) else []
                shards.finish(group.key)
            return Receipt(sum(group.rows for group in self.groups), [*shards.close(), *handles])

    def _batches(
        self, group: ShardRuns, stored: Iterator[Run], job: Job
    ) -> Generator[tuple[int, Records | Piece], None, None]:
        """Yields `(shard position, records)` for a group, with pieces as records where it can."""
        destination = job.destination
        sections = [Section(group.key, int(group.runs["rows"].sum()), 0)]
        records: Iterable[Records] = (run.records for run in stored)
        if self.sorting is Sorting.SCATTERED:
            records = permute_buckets(group.key, group.runs, stored, job)
        elif destination.takes_pieces:
            # Only a piece that holds the end of one shard and the start of the next is cut.
            pieces = positioned(group.span, sections, as_pieces(stored, destination.compression))
            yield from ((position, run.piece) for position, run in pieces)
            return
        yield from positioned(group.span, sections, records)


@dataclass(frozen=True)
class PassOn:
    """Hands on shards that are written already, if any. It keeps a plan from being empty."""

    shards: Sequence[Shard] = ()

    def run(self, job: Job) -> Receipt:
        return Receipt(sum(shard.records for shard in self.shards), self.shards)


Work: TypeAlias = SurveySections | ConvertRows | GatherRuns | PassOn


@dataclass(frozen=True)
class Task:
    """One unit of work in a plan. It may run more than once, but only one receipt counts."""

    work: Work
    number: int
    tasks: int  # how many tasks its plan has
    sizes: Sizes  # the sizes that it was planned by
    summary: Summary  # of the earlier rounds; one task hands it on
    plan: int = 0  # as in `Receipt`
    planner: int = 0
    planners: int = 1

    @property
    def size(self) -> int:
        """Roughly the bytes that it works on."""
        if isinstance(self.work, GatherRuns):
            return sum(int(group.runs["size"].sum()) for group in self.work.groups)
        sections = () if isinstance(self.work, PassOn) else self.work.input.source.sections
        return sum(section.size for section in sections)

    def run(self, job: Job) -> Receipt:
        with job.supervisor.watching():
            return self.signed(self.work.run(replace(job, sizes=self.sizes)))

    def signed(self, receipt: Receipt) -> Receipt:
        """Returns the receipt with this task's place in the plan, and the summary it carries."""
        summary = Summary.total([self.summary, receipt.summary])
        receipt = replace(receipt, task=self.number, tasks=self.tasks, planner=self.planner)
        return replace(receipt, summary=summary, plan=self.plan, planners=self.planners)
