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
        float(own) for own in weights if isinstance(own, Real) and 0 <= float(own) < math.inf
    ]
    if len(numbers) < len(weights) or not sum(numbers):
        raise OptionError(
            f'A mix takes weights of 0 or more, as in {{"a": 0.9, "b": 0.1}}, not {list(weights)}.'
        )
    # Rounded, so that 0.1 counts as a tenth.
    return [Fraction(own / sum(numbers)).limit_denominator(_FINEST_WEIGHT) for own in numbers]


def records_taken(totals: Sequence[int], weights: Sequence[Fraction], workers: int) -> list[int]:
    """Returns how many records a worker takes of each data set, before the first one runs out.

    That is at least one, or a small weight would count for nothing.
    """
    whole = min(total // workers / weight for total, weight in zip(totals, weights, strict=True))
    pairs = zip(totals, weights, strict=True)
    return [min(total // workers, max(1, round(whole * weight))) for total, weight in pairs]


@dataclass(frozen=True)
class Mix:
    """Does as `Order`. Each data set's records are spread evenly among those of the later ones."""

    orders: Sequence[Order]
    taken: Sequence[int]

    def _taken_before(self, position: int) -> list[int]:
        counts, left = [], sum(self.taken)
        for own in self.taken:
            counts.append(position * own // max(1, left))
            position, left = position - counts[-1], left - own
        return counts

    def _owners(self, positions: range) -> Indices:
        """Returns the number of the data set that each position takes its record from."""
        owners, places = np.empty(len(positions), np.int64), np.arange(len(positions))
        start, left = positions.start, sum(self.taken)
        for number, own in enumerate(self.taken):
            before, rest = divmod(start * own, max(1, left))  # That product may pass 64 bits.
            is_own = np.diff((rest + own * np.arange(len(places) + 1)) // max(1, left)) > 0
            owners[places[is_own]] = number
            places, start, left = places[~is_own], start - before, left - own
        return owners

    def read(
        self, epoch: int, wanted: range, piece_rows: int, threads: int
    ) -> Generator[Records, None, None]:
        spans = map(range, self._taken_before(wanted.start), self._taken_before(wanted.stop))
        with ExitStack() as stack:
            cursors = [
                stack.enter_context(
                    closing(RecordCursor(_read(order, epoch, span, piece_rows, threads)))
                )
                for order, span in zip(self.orders, spans, strict=True)
            ]
            for start in range(0, len(wanted), piece_rows):
                owners = self._owners(wanted[start : start + piece_rows])
                counts = np.bincount(owners, minlength=len(cursors)).tolist()
                parts = [
                    part
                    for cursor, count in zip(cursors, counts, strict=True)
                    for part in cursor.take(count)
                ]
                yield gather(parts, owners.argsort(kind="stable").argsort())


def _read(
    order: Order, epoch: int, wanted: range, piece_rows: int, threads: int
) -> Generator[Records, None, None]:
    """An epoch may take only a part of a data set. So it starts anywhere, and wraps around."""
    random, rows = order.random(epoch, 4, order.worker_index), order.rows
    start = 0 if random is None else int(random.integers(rows))
    for shift in (start, start - rows):
        if own := overlap(range(wanted.start + shift, wanted.stop + shift), range(rows)):
            yield from order.read(epoch, own, piece_rows, threads)
