"""Writes an unbounded collection: a set of shards for each window."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import apache_beam as beam
from apache_beam.transforms import trigger
from apache_beam.typehints.decorators import no_annotations
from apache_beam.utils.timestamp import Duration, Timestamp
from apache_beam.utils.windowed_value import PaneInfoTiming

from beam_tfrecord._conversion.job import Job
from beam_tfrecord._errors import OptionError
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._files.staging import abandoning, new_token
from beam_tfrecord._kernels import framing
from beam_tfrecord._output.destination import Destination
from beam_tfrecord._output.shards import ShardWriter
from beam_tfrecord._output.windows import publish_window

from .blocks import Block, KeyedBlock, NumberedBlock, to_keyed_blocks
from .deferred import Deferred
from .element_lists import ANY_TIME
from .metrics import count, report_written
from .rounds import GraphJob
from .sink import refuse_late_count

_UTC_FORMAT = "%Y-%m-%dT%H-%M-%S"
# The allowed lateness: a century. A runner drops records that come later than this, and until then
# it keeps a number for each file.
_LATEST_SECONDS = 100 * 365 * 86_400


def write_windows(
    records: beam.PCollection, job: GraphJob, frequency: float | None
) -> beam.PCollection:
    """Writes and publishes each window's shards, and gives their paths."""
    _with_window_placeholder(job.job.destination.names)  # Checks the template now.
    shards = job.job.destination.names.count
    windowing = records.windowing
    if not frequency and isinstance(windowing.windowfn, beam.window.GlobalWindows):
        raise OptionError(
            "To write an unbounded collection, pass triggering_frequency, or window it first."
        )
    blocks = to_keyed_blocks(records, Duration.of(frequency).micros if frequency else ANY_TIME)
    if frequency:
        blocks |= "Window" >> _keeping_late_records(beam.window.FixedWindows(frequency))
    elif _is_plain(windowing):
        blocks |= "Window" >> _keeping_late_records(windowing.windowfn)
    writing = beam.ParDo(_WriteWindowFn(shards), job.argument(records.pipeline))
    return (
        blocks
        | "Deal" >> beam.ParDo(_DealFn(shards or 1)).with_output_types(NumberedBlock)
        | "GroupByShard" >> beam.GroupByKey()
        | "Write" >> writing.with_output_types(str)
    )


def _is_plain(windowing: beam.Windowing) -> bool:
    """Returns whether the user has set fixed windows, and nothing about late records."""
    is_default = (
        windowing.triggerfn == trigger.DefaultTrigger() and not windowing.allowed_lateness.micros
    )
    return is_default and type(windowing.windowfn) is beam.window.FixedWindows


def _keeping_late_records(windows: beam.window.FixedWindows) -> beam.WindowInto:
    return beam.WindowInto(
        windows,
        trigger=trigger.AfterWatermark(late=trigger.AfterCount(1)),
        accumulation_mode=trigger.AccumulationMode.DISCARDING,
        allowed_lateness=_LATEST_SECONDS,
    )


class _DealFn(beam.DoFn):
    """Cuts each block into a slice for each shard, even if the slice is empty.

    The shards take turns at getting the records that are left over, which keeps them even.
    """

    def __init__(self, shards: int) -> None:
        self._shards = shards

    def start_bundle(self) -> None:
        self._next: dict[str, int] = {}

    @no_annotations
    def process(self, keyed: KeyedBlock) -> Iterator[NumberedBlock]:
        key, block = keyed
        size, left_over = divmod(len(block.records), self._shards)
        # A checksum picks the first shard, since it differs between bundles but not in a retry.
        if key not in self._next:
            self._next[key] = framing.masked_crc(block.records[0].as_buffer()) % self._shards
        first = self._next[key]
        self._next[key] = (first + left_over) % self._shards
        start = 0
        for turn in range(self._shards):
            end = start + size + (turn < left_over)
            yield (key, (first + turn) % self._shards), Block(block.records[start:end])
            start = end


def _with_window_placeholder(names: ShardNames) -> str:
    """Returns the names' template, with a placeholder for the window if it has none."""
    if "W" in names.template or "V" in names.template:
        return names.template
    if not names.template:
        raise OptionError(
            'With shard_name_template="", every window would replace the last one\'s file.'
        )
    return f"-W{names.template}"


def _utc(time: Timestamp) -> str:
    """Formats a time as Beam does, but keeps any fraction of a second, so that names differ."""
    moment = time.to_utc_datetime()
    return str(moment.strftime(_UTC_FORMAT + (".%f" if moment.microsecond else "")))


class _WriteWindowFn(beam.DoFn):
    """Writes one shard of one window, and publishes it without waiting for the others.

    That is safe because a retry gets the same records, and so finds its own file.
    """

    def __init__(self, shards: int) -> None:
        self._shards = shards

    @no_annotations
    def process(
        self,
        group: tuple[tuple[str, int], Iterable[Block]],
        job: Deferred[Job],
        window: Any = beam.DoFn.WindowParam,
        pane: Any = beam.DoFn.PaneInfoParam,
    ) -> list[str]:
        (key, shard), blocks = group
        if job.get().destination.names.count != self._shards:
            refuse_late_count(job.get())
        is_late = pane.timing == PaneInfoTiming.LATE
        # Flink ends each window with a pane of no blocks, and does not say that it is late.
        if not any(len(block.records) or not is_late for block in blocks):
            return []
        destination = self._for_pane(job.get().destination, window, pane.index, shard)
        try:
            with abandoning(ShardWriter(destination, count)) as writer:
                for block in blocks:
                    writer.write(key, 0, block.records)
                    if is_late:
                        count("late_records", len(block.records))
                paths = publish_window(destination, writer.close())
            count("files_written", len(paths))
        finally:
            destination.discard_staging()
        report_written(paths, destination)
        return paths

    def _for_pane(
        self, output: Destination, window: beam.window.IntervalWindow, pane: int, shard: int
    ) -> Destination:
        """Returns the destination of one shard of one firing of a window."""
        # A later firing of a window must not replace the files of an earlier one.
        firing = f"-pane{pane}" if pane > 0 else ""
        start, end = _utc(window.start), _utc(window.end)
        fields = {
            **output.names.fields,
            "W": f"{window!r}{firing}",
            "V": f"[{start}, {end}){firing}",
        }
        names = replace(
            output.names, template=_with_window_placeholder(output.names), fields=fields
        )
        # A file whose whole name is known is published without listing its folder, which grows.
        if not (output.max_records or output.max_bytes):
            whole = replace(names, suffix="").name(shard, self._shards or 1)
            names = ShardNames(whole, names.suffix, template="", count=1)
        return replace(output, names=names, token=new_token(), skip_if_empty=False)
