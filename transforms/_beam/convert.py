"""Conversions as a pipeline.

Unless records are shuffled, a task writes its own files. Its rows then cross no GroupByKey, keep
their order, and give the same bytes on every runner.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions

from beam_tfrecord._checks import check_count
from beam_tfrecord._conversion.tasks import Part, Task
from beam_tfrecord._errors import OptionError
from beam_tfrecord._output.publishing import Shard
from beam_tfrecord.transforms._shuffle import scatter_and_permute, shuffle_blocks

from .coders import Block, Keyed, Numbered
from .conversion import Conversion
from .sink import Outputs, finalize, write_blocks
from .step import step


@dataclass(frozen=True)
class Job:
    """Conversions, by name, that share a list of outputs."""

    conversions: dict[str, Conversion]
    shards: int
    shuffle: bool
    seed: int | None

    def __post_init__(self) -> None:
        check_count("seed", self.seed, least=0)
        if self.seed is not None and not self.shuffle:
            raise OptionError("A seed has no effect without shuffle=True (--shuffle).")

    @property
    def outputs(self) -> Outputs:
        return next(iter(self.conversions.values())).outputs

    def parts(self) -> list[Part]:
        """Reads and checks what the input says of itself, as planning will."""
        sources = [conversion.source.get() for conversion in self.conversions.values()]
        return [part for source in sources for part in source.parts(count_rows=False)]


class Convert(beam.PTransform):
    """Runs a job, and returns the paths of all its files."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def display_data(self) -> dict[str, Any]:
        job = self._job
        return {
            "input": ", ".join(str(conversion.source) for conversion in job.conversions.values()),
            "output": str(job.outputs),
            "shards": job.shards,
            "shuffle": job.shuffle,
        }

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        job = self._job
        if job.outputs.is_known:
            for output in job.outputs.get():
                output.check_before_work()
        start = begin.pipeline | "Start" >> beam.Impulse()
        if not job.shuffle:
            shards = self._each(start, self._write_in_order)
        elif _has_one_local_worker(begin.pipeline):
            # Its runner would hold all the records too, and copy them five times over.
            shards = start | "ShuffleAndWrite" >> step(_shuffle_and_write, job, shows=self)
        else:
            knows = all(conversion.knows_its_size for conversion in job.conversions.values())
            shuffle = scatter_and_permute if knows else shuffle_blocks
            blocks = shuffle(self._each(start, self._read_for_a_shuffle), job.seed)
            shards = write_blocks(blocks, job.outputs, job.shards)
        return finalize(shards, job.outputs)

    def _each(self, start: beam.PCollection, build: Callable[..., Any]) -> beam.PCollection:
        results = [
            build(start, conversion, f"[{name}]" if name else "")
            for name, conversion in self._job.conversions.items()
        ]
        return results[0] if len(results) == 1 else results | "Merge" >> beam.Flatten()

    def _write_in_order(self, start: beam.PCollection, conversion: Conversion, tag: str) -> Any:
        tasks = self._distribute(start, conversion.tasks_for_files, tag)
        return tasks | f"ReadEncodeAndWrite{tag}" >> step(_write, conversion)

    def _read_for_a_shuffle(self, start: beam.PCollection, conversion: Conversion, tag: str) -> Any:
        tasks = self._distribute(start, conversion.tasks_for_a_shuffle, tag)
        gives = Keyed if conversion.knows_its_size else Numbered
        return tasks | f"ReadAndEncode{tag}" >> step(_blocks, conversion, gives=gives)

    def _distribute(self, start: beam.PCollection, plan: Callable[[], list[Task]], tag: str) -> Any:
        return (
            start
            | f"Plan{tag}" >> step(_plan, plan, gives=tuple[int, Any], shows=self)
            | f"Distribute{tag}" >> beam.GroupByKey()
        )


def _has_one_local_worker(pipeline: beam.Pipeline) -> bool:
    is_local = type(pipeline.runner).__name__.endswith(("FnApiRunner", "DirectRunner"))
    return is_local and pipeline.options.view_as(DirectOptions).direct_num_workers == 1


def _plan(_: bytes, plan: Callable[[], list[Task]]) -> list[tuple[int, Task]]:
    return [(task.position, task) for task in plan()]


def _write(group: tuple[int, Iterable[Task]], conversion: Conversion) -> list[Shard]:
    [task] = group[1]
    return conversion.write(conversion.records(task))


def _blocks(group: tuple[int, Iterable[Task]], conversion: Conversion) -> Iterator[Any]:
    [task] = group[1]
    for _, index, records in conversion.records(task):
        yield (index, task.buckets) if conversion.knows_its_size else index, Block(records)


def _shuffle_and_write(_: bytes, job: Job) -> Iterator[Shard]:
    for conversion in job.conversions.values():
        yield from conversion.write(conversion.shuffled_records(job.seed))
