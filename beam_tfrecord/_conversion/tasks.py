"""Groups the parts of an input into tasks: what one worker reads, in order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import Indices, offsets_of
from beam_tfrecord._arrow.origin import slice_batch
from beam_tfrecord._errors import DataError


class Part(NamedTuple):
    """The least that a source can read alone, such as a row group."""

    path: str
    where: Any  # for its source to understand
    rows: int  # exact only if the source was asked to count
    size: int  # an estimate, as uncompressed records


class Source(Protocol):
    def parts(self, count_rows: bool) -> list[Part]: ...

    def read(self, parts: Sequence[Part]) -> Iterator[Any]:
        """RecordBatches, or batches of records."""


@dataclass(frozen=True)
class Task:
    position: int  # with a fixed shard count, the number of its first shard
    parts: list[Part]
    skipped_rows: int = 0
    shard_rows: tuple[int, ...] | None = None
    buckets: int = 1  # of the shuffle that follows


def tasks_by_size(parts: Sequence[Part], size: int) -> list[Task]:
    """Tasks of even size, near `size` where the parts allow it."""
    starts = offsets_of(np.array([part.size for part in parts], np.int64))
    total = int(starts[-1])
    count = max(1, -(-total // max(1, size)))
    groups: dict[int, list[Part]] = {}
    for part, start in zip(parts, starts.tolist(), strict=False):
        groups.setdefault((start + part.size // 2) * count // (total + 1), []).append(part)
    return [Task(position, group) for position, group in enumerate(groups.values())]


def _even_counts(rows: int, shards: int) -> Indices:
    """The first shards take a row more, so that empty ones come last."""
    counts: Indices = rows // shards + (np.arange(shards) < rows % shards)
    return counts


def even_shards(rows: int, shards: int) -> Task:
    """One task that writes every shard, from rows that are in memory."""
    return Task(0, [Part("", None, rows, 0)], 0, tuple(_even_counts(rows, shards).tolist()))


def tasks_by_shard(parts: Sequence[Part], shards: int, size: int) -> list[Task]:
    """Tasks that write `shards` even shards, in input order."""
    parts = [part for part in parts if part.rows]
    starts = offsets_of(np.array([part.rows for part in parts], np.int64))
    total = int(starts[-1])
    if total == 0:
        return []
    counts = _even_counts(total, shards)
    bounds = offsets_of(counts)
    # A task reads the start of its first part in vain. Make that no more than its own share.
    wanted = max(size, *(part.size for part in parts))
    step = max(1, round(wanted * min(shards, total) / max(1, sum(part.size for part in parts))))
    tasks = []
    for first in range(0, min(shards, total), step):
        last = min(first + step, shards)
        first_part = int(np.searchsorted(starts, bounds[first], side="right")) - 1
        last_part = int(np.searchsorted(starts, bounds[last]))
        skipped = int(bounds[first] - starts[first_part])
        tasks.append(
            Task(first, parts[first_part:last_part], skipped, tuple(counts[first:last].tolist()))
        )
    return tasks


def positioned(task: Task, batches: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """The task's own rows, each batch with the position of the shard that it belongs to."""
    if task.shard_rows is None:
        yield from ((task.position, batch) for batch in batches)
        return
    bounds = (offsets_of(np.array(task.shard_rows)) + task.skipped_rows).tolist()
    planned = sum(part.rows for part in task.parts)
    start = shard = 0
    for batch in batches:
        end = start + len(batch)
        while shard < len(task.shard_rows) and bounds[shard] < end:
            first, last = max(bounds[shard], start) - start, min(bounds[shard + 1], end) - start
            if first < last:
                is_rows = isinstance(batch, pa.RecordBatch)
                yield (
                    task.position + shard,
                    slice_batch(batch, first, last) if is_rows else batch[first:last],
                )
            if bounds[shard + 1] > end:
                break
            shard += 1
        start = end
        if bounds[-1] <= start and bounds[-1] < planned:
            return  # The rest of the part is the next task's.
    if start != planned:
        raise DataError(
            f"{task.parts[-1].path}: the input changed while the job ran. Run it again."
        )
