"""The steps that write a bounded collection to shards, and publish the shards.

A runner's bundle does what a planned task does in a conversion: it writes shards or runs of its
own, and hands on only a receipt. From there on the two are the same job.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NoReturn

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints.decorators import no_annotations
from apache_beam.utils.windowed_value import WindowedValue

from beam_tfrecord._conversion.job import Job, Sorting
from beam_tfrecord._conversion.receipts import Receipt
from beam_tfrecord._conversion.routes import Routing
from beam_tfrecord._conversion.tasks import RoutedWriter
from beam_tfrecord._errors import OptionError
from beam_tfrecord._files.staging import abandoning

from .blocks import Block, KeyedBlock
from .deferred import Deferred
from .grouped_shuffle import add_bucket_counts, scatter_and_permute
from .outputs import apply_tagged
from .rounds import ALL, GraphJob, JobArgument, KeyedReceipt, gather_and_publish, shuffles_in_runner


def in_global_window(elements: beam.PCollection) -> beam.PCollection:
    if elements.windowing.is_default():
        return elements
    return elements | "JoinWindows" >> beam.WindowInto(GlobalWindows())


def write_and_publish(
    routed: beam.PCollection, graph_job: GraphJob, checks: beam.PCollection | None = None
) -> beam.PCollection:
    """Writes routings or keyed blocks of the global window, and gives the shards' paths.

    `checks` is an empty collection. Nothing is published until the steps that make it have passed.
    """
    draft, job = graph_job.job, graph_job.argument(routed.pipeline)
    if shuffles_in_runner(draft, routed.pipeline):
        blocks, read = apply_tagged(
            routed, "Unpack", beam.ParDo(_UnpackFn()), blocks=KeyedBlock, receipts=KeyedReceipt
        )
        receipts = shuffle_and_write(
            add_bucket_counts(blocks, draft.sizes.largest_bucket), read, draft, job
        )
    else:
        receipts = routed | "Write" >> beam.ParDo(_WriteFn(), job).with_output_types(KeyedReceipt)
    if checks is not None:
        waiting = checks | "AwaitChecks" >> beam.WindowInto(GlobalWindows()).with_output_types(
            KeyedReceipt
        )
        receipts = (receipts, waiting) | "AddChecks" >> beam.Flatten()
    return gather_and_publish(receipts, draft, job)


def shuffle_and_write(
    blocks: beam.PCollection, read: beam.PCollection, draft: Job, job: JobArgument
) -> beam.PCollection:
    """Mixes numbered blocks in a GroupByKey, and writes them.

    Returns the receipts of the writing together with `read`, the receipts of the reading.
    """
    writing = beam.ParDo(_WriteFn(is_shuffled=True), job).with_output_types(KeyedReceipt)
    written = scatter_and_permute(blocks, draft.seed, job) | "Write" >> writing
    return (read, written) | "Merge" >> beam.Flatten()


def refuse_late_count(job: Job) -> NoReturn:
    raise OptionError(
        f"{job.destination.names.unsharded}: a shard count in a path that is given at run time "
        "comes too late.\nPass num_shards when the pipeline is built."
    )


def _at_end_of_window(receipt: Receipt) -> WindowedValue:
    return GlobalWindows.windowed_value_at_end_of_window((ALL, receipt))


class _UnpackFn(beam.DoFn):
    """Turns routings into keyed blocks, and gives a receipt for the rows of each bundle."""

    def start_bundle(self) -> None:
        self._receipt = Receipt()

    @no_annotations
    def process(self, routing: Routing) -> Iterator[KeyedBlock]:
        self._receipt = self._receipt.with_routing(routing)
        return ((key, Block(records)) for key, records in routing.by_key)

    def finish_bundle(self) -> Iterable[TaggedOutput]:
        return [TaggedOutput("receipts", _at_end_of_window(self._receipt))]


class _WriteFn(beam.DoFn):
    """Writes a bundle. With `is_shuffled`, earlier steps have mixed and counted its records."""

    def __init__(self, is_shuffled: bool = False) -> None:
        self._is_shuffled = is_shuffled
        self._writer: RoutedWriter | None = None

    def start_bundle(self) -> None:
        self.teardown()  # The last bundle may have failed in another step.

    @no_annotations
    def process(self, element: Routing | KeyedBlock, job: Deferred[Job]) -> Iterable[KeyedReceipt]:
        if self._writer is None:
            self._writer = self._new_writer(job.get())
            self._watching = job.get().supervisor.watching
            self._position = time.time_ns()  # Files are numbered in the order they were begun.
        if not isinstance(element, Routing):
            key, block = element
            element = Routing(
                [(key, block.records)], 0 if self._is_shuffled else len(block.records)
            )
        with self._watching(), abandoning(self._writer):
            self._writer.write(self._position, element)
        return ()

    def _new_writer(self, job: Job) -> RoutedWriter:
        # Mixed records are written as runs, so that the shards do not depend on the bundles.
        if self._is_shuffled:
            job = replace(job, sorting=Sorting.IN_ORDER)
        if job.destination.names.count and job.sorting is None:
            refuse_late_count(job)
        return RoutedWriter(job)

    def finish_bundle(self) -> Iterable[WindowedValue]:
        if self._writer is None:
            return ()
        with self._watching(), abandoning(self._writer):
            return [_at_end_of_window(self._writer.close())]

    def teardown(self) -> None:
        if self._writer is not None:
            self._writer.abandon()
        self._writer = None
