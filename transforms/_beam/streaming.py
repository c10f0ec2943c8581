"""Writes an unbounded collection: a set of shards for each window."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import apache_beam as beam
from apache_beam.transforms import trigger
from apache_beam.utils.timestamp import Duration

from beam_tfrecord._errors import OptionError
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._files.staging import new_token
from beam_tfrecord._output.publishing import Output, ShardWriter

from .blocks import numbered, to_blocks
from .coders import Block
from .gather import ANY_TIME
from .sink import Outputs, check_shard_count, deal, publish_and_count, write_all
from .step import UnhintedFn, step

_UTC_FORMAT = "%Y-%m-%dT%H-%M-%S"


def write_windows(
    records: beam.PCollection,
    outputs: Outputs,
    shards: int,
    frequency: float | None,
    shows: beam.PTransform,
) -> beam.PCollection:
    if outputs.is_known:
        _with_window_placeholder(outputs.get()[0].names)
    if frequency:
        blocks = to_blocks(records, Duration.of(frequency).micros) | "Window" >> beam.WindowInto(
            beam.window.FixedWindows(frequency),
            trigger=trigger.AfterWatermark(),
            accumulation_mode=trigger.AccumulationMode.DISCARDING,
        )
    elif isinstance(records.windowing.windowfn, beam.window.GlobalWindows):
        raise OptionError(
            "To write an unbounded collection, pass triggering_frequency, or window it first."
        )
    else:
        blocks = to_blocks(records, ANY_TIME)
    groups = deal(numbered(blocks, shows), shards or 1, to_every_shard=True)
    return groups | "Write" >> step(_WriteWindowFn(outputs, shards), gives=str)


def _with_window_placeholder(names: ShardNames) -> str:
    if "W" in names.template or "V" in names.template:
        return names.template
    if not names.template:
        raise OptionError(
            'With shard_name_template="", every window would replace the last one\'s file.'
        )
    return f"-W{names.template}"


def _utc(time: Any) -> str:
    """As Beam writes it, but windows within one second must not share a name."""
    moment = time.to_utc_datetime()
    return str(moment.strftime(_UTC_FORMAT + (".%f" if moment.microsecond else "")))


class _WriteWindowFn(UnhintedFn):
    """Each shard publishes itself: a retry has the same records, so it writes the same file."""

    def __init__(self, outputs: Outputs, shards: int) -> None:
        self._outputs, self._shards = outputs, shards

    def process(
        self,
        group: tuple[tuple[int, int], Iterable[Block]],
        window: Any = beam.DoFn.WindowParam,
        pane: Any = beam.DoFn.PaneInfoParam,
    ) -> list[str]:
        (_, shard), blocks = group
        [output] = self._outputs.get()
        check_shard_count(output, self._shards)
        output = self._for_pane(output, window, pane.index, shard)
        try:
            return publish_and_count([output], write_all(ShardWriter(output, 0, 0), blocks))
        finally:
            output.discard_staging()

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
