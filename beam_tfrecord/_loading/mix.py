"""Mixes one worker's orders of several data sets by weight, in a pattern that needs no state."""

import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real

import numpy as np

from beam_tfrecord._arrow.arrays import Indices
from beam_tfrecord._arrow.records import Records, gather
from beam_tfrecord._errors import OptionError

from .record_order import Order, RecordCursor, overlap

_FINEST_WEIGHT = 10**9


def proportions(weights: Sequence[object]) -> list[Fraction]:
    """Returns a user's weights as shares of 1."""
    numbers = [
        float(weight)
        for weight in weights
        if isinstance(weight, Real) and 0 <= float(weight) < math.inf
    ]
    if len(numbers) < len(weights) or not sum(numbers):
        raise OptionError(
            f'A mix takes weights of 0 or more, as in {{"a": 0.9, "b": 0.1}}, not {list(weights)}.'
        )
    # Rounded, so that 0.1 counts as a tenth.
    return [Fraction(weight / sum(numbers)).limit_denominator(_FINEST_WEIGHT) for weight in numbers]


def records_taken(totals: Sequence[int], weights: Sequence[Fraction], workers: int) -> list[int]:
    """Returns how many records a worker takes of each data set in an epoch.

    The epoch ends when the first data set runs out. Each gives at least one record, or a small
    weight would count for nothing.
    """
    epoch_rows = min(
        total // workers / weight for total, weight in zip(totals, weights, strict=True)
    )
    pairs = zip(totals, weights, strict=True)
    return [min(total // workers, max(1, round(epoch_rows * weight))) for total, weight in pairs]


@dataclass(frozen=True)
class Mix:
    """One worker's order of the records of several data sets. It is read as an `Order` is.

    Each data set's records are spread evenly among the records of the data sets after it.
    """

    orders: Sequence[Order]
    taken: Sequence[int]  # how many records an epoch takes from each order

    def _taken_before(self, position: int) -> list[int]:
        """Returns how many records each data set has given before a position."""
        counts, left = [], sum(self.taken)
        for taken in self.taken:
            counts.append(position * taken // max(1, left))
            position, left = position - counts[-1], left - taken
        return counts

    def _owners(self, positions: range) -> Indices:
        """Returns the number of the data set that each position takes its record from."""
        owners, places = np.empty(len(positions), np.int64), np.arange(len(positions))
        start, left = positions.start, sum(self.taken)
        for number, taken in enumerate(self.taken):
            before, rest = divmod(start * taken, max(1, left))  # That product may pass 64 bits.
            is_taken = np.diff((rest + taken * np.arange(len(places) + 1)) // max(1, left)) > 0
            owners[places[is_taken]] = number
            places, start, left = places[~is_taken], start - before, left - taken
        return owners

    def read(
        self, epoch: int, wanted: range, chunk_rows: int, threads: int
    ) -> Generator[Records, None, None]:
        ranges = map(range, self._taken_before(wanted.start), self._taken_before(wanted.stop))
        with ExitStack() as stack:
            cursors = [
                stack.enter_context(
                    closing(
                        RecordCursor(_read_wrapping(order, epoch, positions, chunk_rows, threads))
                    )
                )
                for order, positions in zip(self.orders, ranges, strict=True)
            ]
            for start in range(0, len(wanted), chunk_rows):
                owners = self._owners(wanted[start : start + chunk_rows])
                counts = np.bincount(owners, minlength=len(cursors)).tolist()
                arrays = [
                    records
                    for cursor, count in zip(cursors, counts, strict=True)
                    for records in cursor.take(count)
                ]
                yield gather(arrays, owners.argsort(kind="stable").argsort())


def _read_wrapping(
    order: Order, epoch: int, wanted: range, chunk_rows: int, threads: int
) -> Generator[Records, None, None]:
    """Reads positions of an order that, if it is shuffled, starts at random and wraps around.

    The start is random because an epoch of a mix may take only some of a data set's records.
    """
    random, rows = order.random(epoch, 4, order.worker_index), order.rows
    start = 0 if random is None else int(random.integers(rows))
    for shift in (start, start - rows):
        if positions := overlap(range(wanted.start + shift, wanted.stop + shift), range(rows)):
            yield from order.read(epoch, positions, chunk_rows, threads)
