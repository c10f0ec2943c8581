"""Reads a data set's serialized records, without a pipeline."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, cast

import numpy as np

from beam_tfrecord._arrow.arrays import from_numbers
from beam_tfrecord._arrow.records import MAX_RECORD_BYTES, Records, as_list
from beam_tfrecord._errors import Damage
from beam_tfrecord._files.patterns import Match, Patterns
from beam_tfrecord._options import check_worker
from beam_tfrecord._tfrecord.ranges import SPLIT_BYTES, FileRange
from beam_tfrecord._tfrecord.reader import READ_BATCH_BYTES, Reader, without_damage

from .finder import open_records


def read_record_batches(
    pattern: Patterns | BinaryIO,
    compression_type: str = "auto",
    *,
    max_record_bytes: int = MAX_RECORD_BYTES,
    batch_bytes: int = READ_BATCH_BYTES,
    on_damage: Callable[[Damage], object] | None = None,
    worker_index: int = 0,
    worker_count: int = 1,
    allow_incomplete: bool = False,
) -> Iterator[Records]:
    """Reads TFRecord files as batches, in order, checking every CRC.

    Args:
      pattern: A file, glob, folder, comma list or `name@N.ext`; a list of those; a `Dataset`;
        or a file that is open for reading bytes.
      compression_type: The codec that every file must have. By default it is detected for each.
      max_record_bytes: A longer record counts as damage. Default: 2 GiB.
      batch_bytes: About the most that a batch holds, unless one record is larger.
      on_damage: If given, damage is skipped, and this is called with each `Damage`. Otherwise
        damage raises `DamageError`.
      worker_index: Which worker's share of the records to read, from 0.
      worker_count: The number of workers. Together their shares hold each record exactly once.
      allow_incomplete: Whether to read what is there of a data set that is not whole.

    Returns:
      An iterator of Arrow large_binary arrays, none of them empty.
    """
    reader = Reader(compression_type, max_record_bytes, batch_bytes, on_damage is not None)
    check_worker(worker_index, worker_count)
    if hasattr(pattern, "read"):
        items = _every_nth(reader.read_stream(cast(BinaryIO, pattern)), worker_index, worker_count)
    else:
        data = open_records(pattern, reader, allow_incomplete=allow_incomplete)
        items = _share(reader, data.matches, worker_index, worker_count)
    return without_damage(items, on_damage)


def read_records(
    pattern: Patterns | BinaryIO,
    compression_type: str = "auto",
    *,
    max_record_bytes: int = MAX_RECORD_BYTES,
    on_damage: Callable[[Damage], object] | None = None,
    worker_index: int = 0,
    worker_count: int = 1,
    allow_incomplete: bool = False,
) -> Iterator[bytes]:
    """Reads TFRecord files record by record, in order, checking every CRC.

    Args:
      pattern: A file, glob, folder, comma list or `name@N.ext`; a list of those; a `Dataset`;
        or a file that is open for reading bytes.
      compression_type: The codec that every file must have. By default it is detected for each.
      max_record_bytes: A longer record counts as damage. Default: 2 GiB.
      on_damage: If given, damage is skipped, and this is called with each `Damage`. Otherwise
        damage raises `DamageError`.
      worker_index: Which worker's share of the records to read, from 0.
      worker_count: The number of workers. Together their shares hold each record exactly once.
      allow_incomplete: Whether to read what is there of a data set that is not whole.

    Returns:
      An iterator of the records, as bytes.
    """
    batches = read_record_batches(
        pattern,
        compression_type,
        max_record_bytes=max_record_bytes,
        on_damage=on_damage,
        worker_index=worker_index,
        worker_count=worker_count,
        allow_incomplete=allow_incomplete,
    )
    return _one_by_one(batches)


def _one_by_one(batches: Iterable[Records]) -> Iterator[bytes]:
    # If two threads advance a generator at once, the second gets an error. With `itertools.chain`,
    # the records would end early for both.
    for batch in batches:
        yield from as_list(batch)


def _share(
    reader: Reader, files: Sequence[Match], index: int, count: int
) -> Iterator[Records | Damage]:
    """Yields the share of worker `index` out of `count`.

    Whole files are dealt out while there are enough to go round. All workers share each remaining
    file: by ranges if it splits into enough, or else record by record.
    """
    dealt = len(files) - len(files) % count
    for file in files[index:dealt:count]:
        yield from reader.read(FileRange(file.path))
    for file in files[dealt:]:
        ranges = reader.split(file.path, file.size, min(SPLIT_BYTES, file.size // (8 * count) + 1))
        if len(ranges) < 4 * count:
            yield from _every_nth(reader.read(FileRange(file.path)), index, count)
        else:
            for part in ranges[index * len(ranges) // count : (index + 1) * len(ranges) // count]:
                yield from reader.read(part)


def _every_nth(
    items: Iterator[Records | Damage], index: int, count: int
) -> Iterator[Records | Damage]:
    """Yields every `count`th record, from record `index` on. Only worker 0 gets the damage."""
    seen = 0
    for item in items:
        if count == 1 or isinstance(item, Damage):
            yield from [item] if index == 0 else []
            continue
        picks = np.arange((index - seen) % count, len(item), count)
        seen += len(item)
        if len(picks):
            yield item.take(from_numbers(picks))
