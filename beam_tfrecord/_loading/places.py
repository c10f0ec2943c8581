"""A place in an epoch, which is the same on every rank, and the batches that are left after it.

An epoch passes through stages, each with its own ranks and batch size. In the first, every rank
follows its own order. A later one lays what the ranks had left end to end, and shares that out:

    4 ranks   | xxx..... | xxx..... | xxx..... | xxx..... |      x: handed out
    2 ranks   |    xxxx.      ..... |    xxxx.      ..... |
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import count, takewhile
from typing import NamedTuple

import numpy as np

from beam_tfrecord._arrow.arrays import Indices, offsets_of

from .record_order import positions_in, shares_of


class Dropping(IntEnum):
    """What becomes of records that do not fill a batch on every rank."""

    NEVER = 0
    ALWAYS = 1
    ONE_STEP = 2  # They are dropped, unless other parts of the epoch drop theirs too.


class RankSetup(NamedTuple):
    ranks: int
    batch_size: int
    dropping: Dropping


class Portion(NamedTuple):
    """Which run of a rank's batches one process gives, such as a DataLoader's worker."""

    number: int = 0
    parts: int = 1


WHOLE = Portion()


@dataclass(frozen=True)
class Place:
    epoch: int
    seed: int
    window_rows: int  # 0 if it is not shuffled
    stages: tuple[tuple[RankSetup, int], ...]  # each with the steps that were taken in it
    part: Portion = WHOLE
    began_in_0_2_0: bool = False

    @property
    def steps(self) -> int:
        return self.stages[-1][1]

    def after(self, steps: int) -> "Place":
        *earlier, (layout, taken) = self.stages
        return replace(self, stages=(*earlier, (layout, taken + steps)))

    def going_on_in(self, layout: RankSetup) -> "Place":
        # Other parts may have taken steps in the first stage, so that one always counts.
        stages = self.stages[:-1] if self.stages[1:] and not self.steps else self.stages
        return replace(self, stages=stages if stages[-1][0] == layout else (*stages, (layout, 0)))

    def as_numbers(self) -> dict[str, int]:
        numbers = {"epoch": self.epoch, "seed": self.seed, "window_rows": self.window_rows}
        numbers |= {"worker": self.part.number, "workers": self.part.parts}
        numbers["began_in_0_2_0"] = int(self.began_in_0_2_0)
        for age, (layout, steps) in enumerate(reversed(self.stages)):
            numbers |= zip(_stage_keys(age), map(int, (steps, *layout)), strict=True)
        return numbers

    @classmethod
    def from_numbers(cls, numbers: Mapping[str, int]) -> "Place":
        """Undoes `as_numbers`. Raises KeyError if a number is missing."""
        earlier = takewhile(lambda keys: keys[0] in numbers, map(_stage_keys, count(1)))
        rows = [[numbers[key] for key in keys] for keys in (_stage_keys(0), *earlier)][::-1]
        stages = tuple(
            (RankSetup(ranks, size, Dropping(drops)), n) for n, ranks, size, drops in rows
        )
        epoch, seed, window_rows = (numbers[key] for key in ("epoch", "seed", "window_rows"))
        part = Portion(numbers["worker"], numbers["workers"])
        return cls(epoch, seed, window_rows, stages, part, bool(numbers["began_in_0_2_0"]))


def _stage_keys(age: int) -> list[str]:
    """The last stage has the age 0."""
    return [f"{name}_{age}" if age else name for name in ("batches", *RankSetup._fields)]


class Stage:
    """Cuts each rank's records into batches. The ranks' `rows` differ by one at most."""

    def __init__(
        self, rows: Indices, layout: RankSetup, part: Portion = WHOLE, evens_out: bool = True
    ) -> None:
        self.rows, self._size = rows, layout.batch_size
        self._evens_out = evens_out and not layout.dropping
        if layout.dropping:
            self._steps = np.full_like(rows, rows.min() // self._size)
        else:
            self._steps = -(-(np.full_like(rows, rows.max()) if evens_out else rows) // self._size)
        self.first = self._steps * part.number // part.parts
        self.last = self._steps * (part.number + 1) // part.parts
        # A remainder that is dropped here may be of use to a later stage.
        self.ends = rows if part.number + 1 == part.parts else self.position(self.last)

    def position(self, steps: Indices, rank: int | slice = slice(None)) -> Indices:
        """Returns how many records are in a rank's batches before these steps.

        A rank that would be a step short halves its last full batch. If it has none, or that holds
        one record, its last batch is empty.
        """
        rows, full = self.rows[rank], steps * self._size
        is_short = self._evens_out & (full == rows) & (steps + 1 == self._steps[rank]) & (steps > 0)
        return np.where(is_short, full - self._size // 2, np.minimum(rows, full))


class Remainder:
    """What one rank has left after a place. `rows` are those of each rank in the first stage."""

    def __init__(self, place: Place, rows: Indices, rank: int) -> None:
        self._rank = rank
        self._left: list[tuple[Indices, Indices]] = []  # each earlier stage's starts and lengths
        stage = Stage(rows, place.stages[0][0], place.part, not place.began_in_0_2_0)
        for (_, steps), (layout, _) in zip(place.stages, place.stages[1:], strict=False):
            starts = stage.position(np.minimum(stage.first + steps, stage.last))
            self._left.append((starts, stage.ends - starts))
            rows = shares_of(int((stage.ends - starts).sum()), layout.ranks)
            stage = Stage(rows, _later_layout(layout, place.part, rows))
        self._stage, self._ranks = stage, [layout.ranks for layout, _ in place.stages]
        self.steps = range(int(stage.first[rank]), int(stage.last[rank]))[place.steps :]

    def bounds(self, steps: range) -> Indices:
        """Returns where the batches of these steps start among the rank's records, and the end."""
        return self._stage.position(np.arange(steps.start, steps.stop + 1), self._rank)

    def spans(self) -> Iterator[tuple[int, range]]:
        """Yields its records in order, as positions in the orders of the first stage's ranks."""
        ends = self._stage.position(np.array([self.steps.start, self.steps.stop]), self._rank)
        return self._spans(len(self._left), self._rank, range(*ends.tolist()))

    def _spans(self, stage: int, rank: int, positions: range) -> Iterator[tuple[int, range]]:
        if not stage:
            yield rank, positions
            return
        starts, lengths = self._left[stage - 1]
        first = int(offsets_of(shares_of(int(lengths.sum()), self._ranks[stage]))[rank])
        for earlier, own in positions_in(lengths.tolist(), _moved(positions, first)):
            yield from self._spans(stage - 1, earlier, _moved(own, int(starts[earlier])))


def _later_layout(layout: RankSetup, part: Portion, rows: Indices) -> RankSetup:
    """After the first stage each part has a remainder. All but the last keep it, if they may."""
    would_be_empty = rows.min() == 0 or layout.batch_size == 1  # That could spoil a mean loss.
    keeps = layout.dropping is Dropping.ONE_STEP and part.number + 1 < part.parts
    return layout._replace(dropping=Dropping.NEVER) if keeps and not would_be_empty else layout


def _moved(positions: range, by: int) -> range:
    return range(positions.start + by, positions.stop + by)
