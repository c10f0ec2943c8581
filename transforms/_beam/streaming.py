"""Writes an unbounded collection: a set of shards for each window."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import apache_beam as beam
from apache_beam.transforms import trigger
from apache_beam.typehints.decorators import no_annotations
from apache_beam.utils.timestamp import Duration, Timestamp

from beam_tfrecord._errors import OptionError
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._files.staging import new_token
from beam_tfrecord._output.destination import Destination, Output
from beam_tfrecord._output.publishing import publish
from beam_tfrecord._output.shards import Placed, write_shards

from .blocks import to_keyed_blocks
from .coders import Block
from .counters import count
from .deferred import Deferred
from .gather import ANY_TIME
from .sink import check_shard_count, deal

_UTC_FORMAT = "%Y-%m-%dT%H-%M-%S"


def write_windows(
    records: beam.PCollection,
    destination: Deferred[Destination],
    shards: int,
    frequency: float | None,
) -> beam.PCollection:
    """Writes and publishes each window's shards, and gives their paths."""
    if destination.is_known:  # Checks the template now.
        _with_window_placeholder(destination.get().base.names)
    if frequency:
        blocks = to_keyed_blocks(
            records, Duration.of(frequency).micros
        ) | "Window" >> beam.WindowInto(
            beam.window.FixedWindows(frequency),
            trigger=trigger.AfterWatermark(),
            accumulation_mode=trigger.AccumulationMode.DISCARDING,
        )
    elif isinstance(records.windowing.windowfn, beam.window.GlobalWindows):
        raise OptionError(
            "To write an unbounded collection, pass triggering_frequency, or window it first."
        )
    else:
        blocks = to_keyed_blocks(records, ANY_TIME)
    groups = deal(blocks, shards or 1, to_every_shard=True)
    return groups | "Write" >> beam.ParDo(_WriteWindowFn(destination, shards)).with_output_types(
        str
    )


def _with_window_placeholder(names: ShardNames) -> str:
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

    That is safe because a retry gets the same records, and so writes the same file.
    """

    def __init__(self, destination: Deferred[Destination], shards: int) -> None:
        self._destination, self._shards = destination, shards

    @no_annotations
    def process(
        self,
        group: tuple[tuple[str, int], Iterable[Block]],
        window: Any = beam.DoFn.WindowParam,
        pane: Any = beam.DoFn.PaneInfoParam,
    ) -> list[str]:
        (key, shard), blocks = group
        check_shard_count(self._destination.get(), self._shards)
        own = Destination(self._for_pane(self._destination.get().base, window, pane.index, shard))
        try:
            written = write_shards((Placed(key, 0, block.records) for block in blocks), own, count)
            return [file.path for file in publish(own, written, count)]
        finally:
            own.discard_staging()

    def _for_pane(self, output: Output, window: Any, pane: int, shard: int) -> Output:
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
        if self._shards:
            names = ShardNames(names.name(shard, self._shards), template="", count=1)
        return replace(output, names=names, token=new_token(), skip_if_empty=False)
