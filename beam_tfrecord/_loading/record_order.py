"""The order in which a worker gets its records. Any position in it can be found without reading.

Unshuffled, a worker's share is one range of the rows. A shuffle cuts all rows into a few strata,
and puts each stratum's files and blocks in a random order. Every worker is dealt a range of each
stratum, called a lane. A window takes equally many records from each of the worker's lanes, and is
permuted. So every stretch of an epoch draws evenly on all of the input, even if that is sorted.
"""

import os
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow.arrays import Indices
from beam_tfrecord._arrow.records import Records, gather
from beam_tfrecord._codecs.codec import PIECE_BYTES
from beam_tfrecord._errors import DamageError, DataError
from beam_tfrecord._files.storage import File
from beam_tfrecord._files.stores.downloads import AHEAD_BYTES, WHOLE_BYTES, read_in_turn
from beam_tfrecord._read_ahead import helper_threads
from beam_tfrecord._tfrecord.ranges import FileRange
from beam_tfrecord._tfrecord.reader import Reader, without_damage

_READER = Reader()
# A lock for each process and path. A forked worker must not use an inherited lock, which another
# thread may have held at the fork.
_SPLITTING: dict[tuple[int, str], threading.Lock] = {}
# At worst, the order within the lanes leaves a rank correlation of one in this many.
LANES = 8
_LANE_BYTES = 16 << 20  # what each lane may fetch from a store before it is needed


@dataclass(frozen=True)
class CountedFile:
    """A TFRecord file whose number of records is known, so that it can be read by position."""

    path: str
    size: int
    records: int
    # An Example of its folders' columns. It is put before each record, and protobuf merges the two.
    folder_features: bytes = b""
    _known_blocks: list[FileRange] = field(default_factory=list, compare=False)

    def _blocks(self) -> list[FileRange]:
        """Returns the ranges that can be read apart. A file that cannot be split is one range."""
        with _SPLITTING.setdefault((os.getpid(), self.path), threading.Lock()):
            if not self._known_blocks:
                *others, last = _READER.split(self.path, self.size, PIECE_BYTES // 2)
                last = replace(last, records=self.records - last.first_record)
                self._known_blocks.extend([*others, last])
        return self._known_blocks

    def read(
        self, rows: range, wanted: range, random: np.random.Generator | None
    ) -> Generator[Records, None, None]:
        """Yields the records at the `wanted` positions among the file's `rows`.

        With `random`, the blocks that hold those rows are put in a random order first.
        """
        blocks = [FileRange(self.path, records=self.records)]
        if random is not None or rows.start + wanted.start:
            blocks = self._blocks()
        block_rows = [(block, overlap(rows, _rows_of(block))) for block in blocks]
        block_rows = [pair for pair in block_rows if pair[1]]
        if random is not None:
            block_rows = [block_rows[number] for number in random.permutation(len(block_rows))]

        def read(place: tuple[int, range]) -> Generator[Records, None, None]:
            block, all_rows = block_rows[place[0]]
            try:
                yield from self._read_block(block, all_rows[place[1].start : place[1].stop])
            except DamageError as error:
                if block.indexed:
                    raise
                way_out = "Restore it, or save the rest (beam-tfrecord convert --skip-damaged)."
                raise DamageError(f"{error.damage}.\n{way_out}", error.damage) from None

        places = list(positions_in([len(in_block) for _, in_block in block_rows], wanted))
        if self.size <= WHOLE_BYTES:  # A store gives so small a file in one request.
            yield from chain.from_iterable(map(read, places))
        else:
            as_blocks = [File(self.path, 0)] * len(places)
            yield from read_in_turn(read, places, as_blocks, at_once=_LANE_BYTES // PIECE_BYTES)

    def _read_block(self, block: FileRange, rows: range) -> Iterator[Records]:
        position, end = block.first_record, _rows_of(block).stop
        for records in without_damage(_READER.read(block)):
            wanted = overlap(rows, range(position, position + len(records)))
            if wanted:
                yield self._with_folders(records[wanted.start - position : wanted.stop - position])
            position += len(records)
            # Stop early, unless the rows reach the block's end, where its last checks are made.
            if rows.stop <= position and rows.stop < end:
                return
        if position != end:
            raise DataError(f"{self.path}: it has changed since its records were counted.")

    def _with_folders(self, records: Records) -> Records:
        if not self.folder_features:
            return records
        prefix, nothing = (pa.scalar(item, records.type) for item in (self.folder_features, b""))
        return pc.binary_join_element_wise(prefix, records, nothing)


def _rows_of(block: FileRange) -> range:
    return range(block.first_record, block.first_record + (block.records or 0))


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def positions_in(sizes: Iterable[int], wanted: range) -> Iterator[tuple[int, range]]:
    """Lays items of these sizes end to end, and finds the `wanted` positions in them.

    Yields the number of each item that has any, and those positions counted from its start.
    """
    start = 0
    for number, size in enumerate(sizes):
        if shared := overlap(wanted, range(start, start + size)):
            yield number, range(shared.start - start, shared.stop - start)
        start += size


def shares_of(total: int, workers: int) -> Indices:
    """Returns how many of `total` records each worker gets. The first get any odd records."""
    return total // workers + (np.arange(workers) < total % workers)


class RecordCursor:
    """Takes any number of records at a time from a stream of batches."""

    def __init__(self, batches: Generator[Records, None, None]) -> None:
        self._batches, self.close = batches, batches.close
        self._rest: Records | None = None

    def take(self, count: int) -> list[Records]:
        """Returns `count` records, or all that are left.

        It reads one batch ahead, so that damage at the end of the stream is found.
        """
        taken = []
        while self._has_more() and count:
            assert self._rest is not None
            taken.append(self._rest[:count])
            count, self._rest = count - len(taken[-1]), self._rest[len(taken[-1]) :]
        return taken

    def _has_more(self) -> bool:
        if self._rest is None or not len(self._rest):
            self._rest = next(self._batches, None)
        return self._rest is not None


@dataclass(frozen=True)
class Order:
    """One worker's order of the records of one data set, in any epoch."""

    files: Sequence[CountedFile]
    worker_index: int
    worker_count: int
    seed: int | None  # None: not shuffled
    window_rows: int
    # Whether the lanes are dealt to the workers at random in each epoch. It is False for an epoch
    # that release 0.2.0 began, in which worker n has the nth range of each stratum.
    deals_anew: bool = True

    @property
    def total(self) -> int:
        return sum(file.records for file in self.files)

    @property
    def rows(self) -> int:
        """The number of this worker's records."""
        return int(shares_of(self.total, self.worker_count)[self.worker_index])

    def _lanes(self, epoch: int) -> list[tuple[range, range]]:
        """Returns each stratum's rows, and this worker's positions in its order."""
        is_small = self.worker_count == 1 and self.total <= self.window_rows
        count = 1 if self.seed is None or is_small else LANES
        share, rest = divmod(self.total, self.worker_count)
        lanes, start, index = [], 0, self.worker_index
        for lane in range(count):
            each, extra = (share + lane) // count, rest if lane == 0 else 0
            turns = np.arange(self.worker_count)
            if self.deals_anew and (random := self.random(epoch, 3, lane)) is not None:
                random.shuffle(turns)
            before = turns[: int(np.flatnonzero(turns == index)[0])]
            first = len(before) * each + int((before < extra).sum())
            end = start + self.worker_count * each + extra
            lanes.append((range(start, end), range(first, first + each + (index < extra))))
            start = end
        return lanes

    def random(self, epoch: int, *use: int) -> np.random.Generator | None:
        """Returns the generator for one use of random numbers, or None if there is no shuffle."""
        if self.seed is None:
            return None
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(epoch, *use)))

    def _read_lane(
        self, epoch: int, stratum: range, wanted: range
    ) -> Generator[Records, None, None]:
        file_rows = list(positions_in((file.records for file in self.files), stratum))
        if (random := self.random(epoch, 0, stratum.start)) is not None:
            file_rows = [file_rows[number] for number in random.permutation(len(file_rows))]

        def read(place: tuple[int, range]) -> Generator[Records, None, None]:
            file, rows = file_rows[place[0]]
            # A small input is one window, and needs no order of blocks.
            blocks = self.random(epoch, 1, file, rows.start) if len(stratum) < self.total else None
            return self.files[file].read(rows, place[1], blocks)

        places = list(positions_in((len(rows) for _, rows in file_rows), wanted))
        files = (self.files[file_rows[number][0]] for number, _ in places)
        room = AHEAD_BYTES if len(stratum) == self.total else _LANE_BYTES
        yield from read_in_turn(
            read, places, [File(counted.path, counted.size) for counted in files], room=room
        )

    def read(
        self, epoch: int, wanted: range, chunk_rows: int, threads: int
    ) -> Generator[Records, None, None]:
        """Yields the records at the `wanted` positions of this worker's order."""
        lanes = self._lanes(epoch)
        if self.seed is None:
            [(stratum, lane)] = lanes
            yield from self._read_lane(epoch, stratum, lane[wanted.start : wanted.stop])
            return
        step = max(1, self.window_rows // len(lanes))
        lengths = np.array([len(lane) for _, lane in lanes])
        ends = np.minimum(lengths, step * np.arange(lengths.max() // step + 2)[:, None]).sum(axis=1)
        windows = list(positions_in(np.diff(ends).tolist(), wanted))
        if not windows:
            return
        rows = slice(windows[0][0] * step, (windows[-1][0] + 1) * step)
        with ExitStack() as stack:
            cursors = [
                stack.enter_context(
                    closing(RecordCursor(self._read_lane(epoch, stratum, lane[rows])))
                )
                for stratum, lane in lanes
            ]
            pool = stack.enter_context(helper_threads(threads, "lane"))
            for number, positions in windows:
                window = [
                    records
                    for taken in pool.map(lambda cursor: cursor.take(step), cursors)
                    for records in taken
                ]
                random = self.random(epoch, 2, self.worker_index, number)
                assert random is not None
                picks = random.permutation(sum(map(len, window)))[positions.start : positions.stop]
                for start in range(0, len(picks), chunk_rows):
                    yield gather(window, picks[start : start + chunk_rows])
                del window
