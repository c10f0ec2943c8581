"""A conversion without its pipeline: plan tasks over an input, and turn them into files."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from beam_tfrecord._arrow.records import Records, compact
from beam_tfrecord._conversion.tasks import (
    Part,
    Source,
    Task,
    even_shards,
    positioned,
    tasks_by_shard,
    tasks_by_size,
)
from beam_tfrecord._errors import OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._output.publishing import Output, Shard, ShardWriter
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._sources.table import ParquetSource
from beam_tfrecord.transforms._shuffle import bucket_count, shuffle_in_memory
from beam_tfrecord.transforms._write import OutputOptions

from .counters import count
from .deferred import Deferred
from .sink import Outputs, abandoning, close_counted, write_counted

# From one batch of the source to the records of each output.
Route: TypeAlias = Callable[[Any], Sequence[Records]]
# The position of a shard, the number of its output, and records for it.
Placed: TypeAlias = tuple[int, int, Records]

SHARD_BYTES = 256 << 20
_NAME_IN_A_FOLDER = "data.tfrecord"


def conversion_outputs(options: OutputOptions, splits: Sequence[str], path: str) -> list[Output]:
    """The shard number goes before the codec suffix, and each split has a folder."""
    folder, name = storage.split(storage.as_path(path))
    if not path:
        raise OptionError("The output path is empty.")
    paths = [f"{folder}{split}/" for split in splits] or [folder]
    first = options.at(ShardNames.around_codec_suffix(paths[0] + (name or _NAME_IN_A_FOLDER)))
    name = first.names.prefix[len(paths[0]) :]
    return [
        with_size_limit(replace(first, names=replace(first.names, prefix=path + name)))
        for path in paths
    ]


def with_size_limit(output: Output) -> Output:
    """Tasks are planned by estimates, and one row group may be huge."""
    is_limited = output.names.count or output.max_records or output.max_bytes
    return output if is_limited else replace(output, max_bytes=2 * SHARD_BYTES)


@dataclass(frozen=True)
class Conversion:
    source: Deferred[Any]
    route: Route
    outputs: Outputs
    first_output: int = 0  # the one that the route's first result goes to
    row_counter: tuple[str, str] | None = None  # one more, by namespace and name

    @property
    def knows_its_size(self) -> bool:
        """Then a shuffle need not first hold and measure every block."""
        return not self.source.is_known or isinstance(self.source.get(), ParquetSource)

    def _checked_parts(self, count_rows: bool) -> list[Part]:
        outputs = self.outputs.get()
        for output in outputs:
            output.check_before_work()
        source: Source = self.source.get()
        parts = source.parts(count_rows)
        for output in outputs:
            output.check_writable()
        return parts

    def tasks_for_files(self) -> list[Task]:
        output = self.outputs.get()[0]
        parts = self._checked_parts(count_rows=bool(output.names.count))
        if output.names.count:
            return tasks_by_shard(parts, output.names.count, SHARD_BYTES)
        return tasks_by_size(parts, _task_bytes(output, parts))

    def tasks_for_a_shuffle(self) -> list[Task]:
        parts = self._checked_parts(count_rows=False)
        buckets = bucket_count(self.source.get().sampled_size(parts) if self.knows_its_size else 0)
        return [replace(task, buckets=buckets) for task in tasks_by_size(parts, SHARD_BYTES // 4)]

    def records(self, task: Task) -> Generator[Placed, None, None]:
        """Reading, encoding and the caller each have a thread. Counters work on the last alone."""
        with closing(read_ahead(self.source.get().read(task.parts))) as batches:
            routed = (
                (position, len(batch), self.route(batch))
                for position, batch in positioned(task, batches)
            )
            with closing(read_ahead(routed)) as results:
                for position, rows, by_output in results:
                    self._count(rows)
                    for index, records in enumerate(by_output, start=self.first_output):
                        if len(records):
                            yield position, index, records

    def _count(self, rows: int) -> None:
        count("rows_read", rows)
        if self.row_counter:
            namespace, name = self.row_counter
            count(name, rows, namespace)

    def shuffled_records(self, seed: int | None) -> Generator[Placed, None, None]:
        """The whole input, mixed in this worker's memory."""
        outputs = self.outputs.get()
        held: dict[int, list[Records]] = {}
        for _, index, records in self.records(Task(0, self._checked_parts(count_rows=False))):
            # A split's records are a slice, which would keep those of the other splits alive.
            held.setdefault(index, []).append(compact(records) if len(outputs) > 1 else records)
        for index, batches in sorted(held.items()):
            task = even_shards(sum(map(len, batches)), outputs[index].names.count or 1)
            for position, records in positioned(task, shuffle_in_memory(batches, seed, index)):
                yield position, index, records

    def write(self, placed: Generator[Placed, None, None]) -> list[Shard]:
        outputs = self.outputs.get()
        writers: dict[int, ShardWriter] = {}
        shards = []
        with closing(placed), abandoning(writers.values()):
            for position, index, records in placed:
                if index in writers and writers[index].position != position:
                    shards += close_counted(writers[index])
                    del writers[index]
                if index not in writers:
                    writers[index] = ShardWriter(outputs[index], index, position)
                write_counted(writers[index], records)
            for writer in writers.values():
                shards += close_counted(writer)
        return shards


def _task_bytes(output: Output, parts: list[Part]) -> int:
    """A task ends its last file, so it must be no smaller than the files that were asked for."""
    limits = []
    if output.max_bytes and output.max_bytes != 2 * SHARD_BYTES:
        limits.append(output.max_bytes)
    if output.max_records:
        rows, size = sum(part.rows for part in parts), sum(part.size for part in parts)
        limits.append(output.max_records * size // max(1, rows))
    return max(SHARD_BYTES, min(limits, default=0))
