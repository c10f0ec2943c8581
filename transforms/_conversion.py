"""A whole conversion: plan tasks over an input, turn its batches into records, and write them.

Unless records are shuffled, a task writes its own files. Its rows then cross no GroupByKey, keep
their order, and give the same bytes on every runner.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import apache_beam as beam

from beam_tfrecord import _storage as storage
from beam_tfrecord._errors import OptionError, check_count
from beam_tfrecord._output import Output, ShardWriter
from beam_tfrecord._parquet import ParquetSource
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._records import Records
from beam_tfrecord._shard_names import ShardNames
from beam_tfrecord._tasks import Part, Source, Task, positioned, tasks_by_shard, tasks_by_size

from . import _shuffle
from ._coders import Block, Keyed, Numbered
from ._counters import count
from ._deferred import Deferred
from ._sink import Outputs, abandoning, close_counted, finalize, write_blocks, write_counted
from ._step import step
from ._write import OutputOptions

# From one batch of the source to the records of each output.
Route: TypeAlias = Callable[[Any], Sequence[Records]]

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

    @property
    def knows_its_size(self) -> bool:
        """Then a shuffle need not first hold and measure every block."""
        return not self.source.is_known or isinstance(self.source.get(), ParquetSource)

    def tasks(self, shuffled: bool) -> list[Task]:
        outputs = self.outputs.get()
        for output in outputs:
            output.check_before_work()
        source: Source = self.source.get()
        shards = 0 if shuffled else outputs[0].names.count
        parts = source.parts(count_rows=bool(shards))
        for output in outputs:
            output.check_writable()
        if shards:
            return tasks_by_shard(parts, shards, SHARD_BYTES)
        if not shuffled:
            return tasks_by_size(parts, _task_bytes(outputs[0], parts))
        size = source.sampled_size(parts) if isinstance(source, ParquetSource) else 0
        buckets = size // _shuffle.BUCKET_BYTES + 1
        return [replace(task, buckets=buckets) for task in tasks_by_size(parts, SHARD_BYTES // 4)]

    def records(self, task: Task) -> Iterator[tuple[int, int, Records]]:
        """The position of a shard, the number of its output, and records for it."""
        for position, batch in positioned(task, read_ahead(self.source.get().read(task.parts))):
            count("rows_read", len(batch))
            for index, records in enumerate(self.route(batch), start=self.first_output):
                if len(records):
                    yield position, index, records


def _task_bytes(output: Output, parts: list[Part]) -> int:
    """A task ends its last file, so it must be no smaller than the files that were asked for."""
    limits = []
    if output.max_bytes and output.max_bytes != 2 * SHARD_BYTES:
        limits.append(output.max_bytes)
    if output.max_records:
        rows, size = sum(part.rows for part in parts), sum(part.size for part in parts)
        limits.append(output.max_records * size // max(1, rows))
    return max(SHARD_BYTES, min(limits, default=0))


class Convert(beam.PTransform):
    """Runs conversions that share a list of outputs, and returns the paths of all their files."""

    def __init__(
        self, conversions: dict[str, Conversion], shards: int, shuffle: bool, seed: int | None
    ) -> None:
        super().__init__()
        check_count("seed", seed, least=0)
        if seed is not None and not shuffle:
            raise OptionError("A seed has no effect without shuffle=True (--shuffle).")
        self._conversions, self._shards, self._shuffle, self._seed = (
            conversions,
            shards,
            shuffle,
            seed,
        )
        self.outputs = next(iter(conversions.values())).outputs

    def parts(self) -> list[Part]:
        """Reads and checks what the input says of itself, as planning will."""
        sources = [conversion.source.get() for conversion in self._conversions.values()]
        return [part for source in sources for part in source.parts(count_rows=False)]

    def display_data(self) -> dict[str, Any]:
        inputs = ", ".join(str(conversion.source) for conversion in self._conversions.values())
        return {
            "input": inputs,
            "output": str(self.outputs),
            "shards": self._shards,
            "shuffle": self._shuffle,
        }

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        if self.outputs.is_known:
            for output in self.outputs.get():
                output.check_before_work()
        start = begin.pipeline | "Start" >> beam.Impulse()
        results = [
            self._convert(start, name, conversion) for name, conversion in self._conversions.items()
        ]
        result = results[0] if len(results) == 1 else results | "Merge" >> beam.Flatten()
        if self._shuffle:
            knows = all(item.knows_its_size for item in self._conversions.values())
            shuffle = _shuffle.scatter_and_permute if knows else _shuffle.shuffle_blocks
            result = write_blocks(shuffle(result, self._seed), self.outputs, self._shards)
        return finalize(result, self.outputs)

    def _convert(
        self, start: beam.PCollection, name: str, conversion: Conversion
    ) -> beam.PCollection:
        tag = f"[{name}]" if name else ""
        tasks = (
            start
            | f"Plan{tag}"
            >> step(_plan, conversion, self._shuffle, gives=tuple[int, Any], shows=self)
            | f"Distribute{tag}" >> beam.GroupByKey()
        )
        if self._shuffle:
            return tasks | f"ReadAndEncode{tag}" >> step(
                _blocks, conversion, gives=Keyed if conversion.knows_its_size else Numbered
            )
        return tasks | f"ReadEncodeAndWrite{tag}" >> step(_write, conversion)


def _plan(_: bytes, conversion: Conversion, shuffled: bool) -> list[tuple[int, Task]]:
    return [(task.position, task) for task in conversion.tasks(shuffled)]


def _blocks(group: tuple[int, Iterable[Task]], conversion: Conversion) -> Iterator[Any]:
    for task in group[1]:
        for _, index, records in conversion.records(task):
            yield (index, task.buckets) if conversion.knows_its_size else index, Block(records)


def _write(group: tuple[int, Iterable[Task]], conversion: Conversion) -> list[Any]:
    [task] = group[1]
    outputs = conversion.outputs.get()
    writers: dict[int, ShardWriter] = {}
    shards = []
    with abandoning(writers.values()):
        for position, index, records in conversion.records(task):
            if index in writers and writers[index].position != position:
                shards += close_counted(writers[index])
                del writers[index]
            if index not in writers:
                writers[index] = ShardWriter(outputs[index], index, position)
            write_counted(writers[index], records)
        return shards + [shard for writer in writers.values() for shard in close_counted(writer)]
