"""Divides an input's sections into spans. A span is the consecutive rows that one task reads."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol, TypeVar

import numpy as np
from typing_extensions import Self

from beam_tfrecord._arrow.arrays import offsets_of
from beam_tfrecord._errors import DataError
from beam_tfrecord._sources.source import Section


@dataclass(frozen=True)
class Span:
    """The rows of `sections[start:end]`, or some of them, and the shards that they go to."""

    start: int
    end: int
    position: int  # the place of its first shard among the output's files
    # If the shards' sizes are fixed: how many rows of its first section belong to earlier spans,
    # and how many rows go to each of its shards.
    skipped_rows: int = 0
    shard_rows: tuple[int, ...] | None = None
    # How many tasks write each shard. If it is above 1, the fields above count those tasks' shares,
    # not whole shards.
    tasks_per_shard: int = 1


def spans_by_size(sections: Sequence[Section], size: int) -> list[Span]:
    """Returns spans of whole sections, as even and as near `size` as the sections allow."""
    sizes = np.array([section.size for section in sections], np.int64)
    starts = offsets_of(sizes).tolist()
    total = starts[-1]
    count = max(1, -(-total // max(1, size)))
    # A section belongs to the span that its middle falls in.
    slots = [
        (start + section.size // 2) * count // (total + 1)
        for section, start in zip(sections, starts[:-1], strict=True)
    ]
    firsts = np.unique(slots, return_index=True)[1].tolist()
    bounds = pairwise([*firsts, len(sections)])
    return [Span(start, end, position) for position, (start, end) in enumerate(bounds)]


def even_counts(rows: int, shards: int) -> list[int]:
    """Returns the row counts of even shards, without empty ones. The first take any odd rows."""
    size, larger = divmod(rows, shards)
    return [size + 1] * larger + [size] * (shards - larger if size else 0)


def full_counts(rows: int, most: int) -> list[int]:
    """Returns the rows of each shard, if all but the last hold `most`."""
    full, rest = divmod(rows, most)
    return [most] * full + [rest] * bool(rest)


def spans_by_shard(sections: Sequence[Section], shard_rows: Sequence[int], size: int) -> list[Span]:
    """Returns spans near `size` that fill shards with exactly these numbers of rows."""
    starts = offsets_of(np.array([section.rows for section in sections], np.int64))
    bounds = offsets_of(np.array(shard_rows, np.int64))
    # A task that starts inside a section must read and discard the rows before its own. With spans
    # no smaller than any section, that at most doubles the reading.
    wanted = max([size, *(section.size for section in sections)])
    step = max(
        1, round(wanted * len(shard_rows) / max(1, sum(section.size for section in sections)))
    )
    spans = []
    for first in range(0, len(shard_rows), step):
        last = min(first + step, len(shard_rows))
        start = int(np.searchsorted(starts, bounds[first], side="right")) - 1
        end = int(np.searchsorted(starts, bounds[last]))
        skipped = int(bounds[first] - starts[start])
        spans.append(Span(start, end, first, skipped, tuple(shard_rows[first:last])))
    return spans


def spans_within_shards(
    sections: Sequence[Section], shard_rows: Sequence[int], size: int
) -> list[Span]:
    """Returns what `spans_by_shard` does, but divides a very large shard among several tasks."""
    shard_size = sum(section.size for section in sections) // max(1, len(shard_rows))
    tasks_per_shard = min(
        [shard_size // max([size, *(section.size for section in sections)]), *shard_rows]
    )
    if tasks_per_shard < 2:
        return spans_by_shard(sections, shard_rows, size)
    share_rows = [count for rows in shard_rows for count in even_counts(rows, tasks_per_shard)]
    return [
        replace(span, tasks_per_shard=tasks_per_shard)
        for span in spans_by_shard(sections, share_rows, size)
    ]


class _Rows(Protocol):
    """Rows that can be counted and sliced: a batch, records or a run."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice) -> Self: ...


_R = TypeVar("_R", bound=_Rows)


def positioned(
    span: Span, sections: Sequence[Section], batches: Iterable[_R]
) -> Iterator[tuple[int, _R]]:
    """Yields the rows that belong to a span, as `(position of their shard, batch)` pairs.

    `sections` are only those that the span covers, and `batches` hold all of their rows.
    """
    if span.shard_rows is None:
        yield from ((span.position, batch) for batch in batches)
        return
    bounds = (offsets_of(np.array(span.shard_rows)) + span.skipped_rows).tolist()
    planned = sum(section.rows for section in sections)
    start = shard = 0
    for batch in batches:
        end = start + len(batch)
        while shard < len(span.shard_rows) and bounds[shard] < end:
            first, last = max(bounds[shard], start) - start, min(bounds[shard + 1], end) - start
            if first < last:
                yield span.position + shard, batch[first:last]
            if bounds[shard + 1] > end:
                break
            shard += 1
        start = end
        if bounds[-1] <= start and bounds[-1] < planned:
            return  # The rest of the section belongs to the next span.
    if start != planned:
        raise DataError(f"{sections[-1].path}: the input changed while the job ran. Run it again.")
