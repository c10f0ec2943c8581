"""A place in an epoch, which is the same on every rank, and the batches that are left after it.

An epoch passes through stages, each with its own ranks and batch size. In the first, every rank
follows its own order. A later stage lays what the ranks had left end to end, and shares that out:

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
    ONE_STEP = 2  # They are dropped, but not by every portion: see `_later_setup`.


class RankSetup(NamedTuple):
    """How a stage cuts records into batches. The fields' names are keys of a saved state."""

    ranks: int
    batch_size: int
    dropping: Dropping


class Portion(NamedTuple):
    """Which share of a rank's batches one process gives, such as a DataLoader's worker.

    The batches are cut into `total` consecutive portions, and `number` counts from 0.
    """

    number: int = 0
    total: int = 1


WHOLE = Portion()


@dataclass(frozen=True)
class Place:
    """How far an epoch has come, with all that is needed to go on from there."""

    epoch: int
    seed: int
    window_rows: int  # 0 if it is not shuffled
    stages: tuple[tuple[RankSetup, int], ...]  # each with the steps that were taken in it
    portion: Portion = WHOLE
    began_in_0_2_0: bool = False

    @property
    def steps(self) -> int:
        return self.stages[-1][1]

    def after(self, steps: int) -> "Place":
        *earlier, (setup, taken) = self.stages
        return replace(self, stages=(*earlier, (setup, taken + steps)))

    def resumed_with(self, setup: RankSetup) -> "Place":
        """Returns the same place, with a new stage if `setup` is not that of the last stage."""
        # A last stage without steps is dropped. The first stage always stays, because other
        # portions may have taken steps in it.
        stages = self.stages[:-1] if self.stages[1:] and not self.steps else self.stages
        return replace(self, stages=stages if stages[-1][0] == setup else (*stages, (setup, 0)))

    def as_numbers(self) -> dict[str, int]:
        """Returns the place as the integers of a saved state."""
        numbers = {"epoch": self.epoch, "seed": self.seed, "window_rows": self.window_rows}
        numbers |= {"worker": self.portion.number, "workers": self.portion.total}
        numbers["began_in_0_2_0"] = int(self.began_in_0_2_0)
        for age, (setup, steps) in enumerate(reversed(self.stages)):
            numbers |= zip(_stage_keys(age), map(int, (steps, *setup)), strict=True)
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
        portion = Portion(numbers["worker"], numbers["workers"])
        return cls(epoch, seed, window_rows, stages, portion, bool(numbers["began_in_0_2_0"]))


def _stage_keys(age: int) -> list[str]:
    """Returns a stage's keys in a saved state. The last stage has the age 0, the one before 1."""
    return [f"{name}_{age}" if age else name for name in ("batches", *RankSetup._fields)]


class Stage:
    """Cuts each rank's records into batches. The ranks' `rows` differ by one at most."""

    def __init__(
        self, rows: Indices, setup: RankSetup, portion: Portion = WHOLE, evens_out: bool = True
    ) -> None:
        self.rows, self._size = rows, setup.batch_size
        self._evens_out = evens_out and not setup.dropping
        if setup.dropping:
            self._steps = np.full_like(rows, rows.min() // self._size)
        else:
            self._steps = -(-(np.full_like(rows, rows.max()) if evens_out else rows) // self._size)
        self.first = self._steps * portion.number // portion.total
        self.last = self._steps * (portion.number + 1) // portion.total
        # A remainder that is dropped here may be of use to a later stage.
        self.ends = rows if portion.number + 1 == portion.total else self.position(self.last)

    def position(self, steps: Indices, rank: int | slice = slice(None)) -> Indices:
        """Returns how many records are in a rank's batches before these steps.

        A rank that would have one step fewer than the others halves its last full batch. If it has
        no full batch, or the batch size is 1, its last batch is empty.
        """
        rows, full = self.rows[rank], steps * self._size
        is_short = self._evens_out & (full == rows) & (steps + 1 == self._steps[rank]) & (steps > 0)
        return np.where(is_short, full - self._size // 2, np.minimum(rows, full))


class Remainder:
    """The batches that one rank has left after a place.

    `rows` has the number of records of each rank in the first stage.
    """

    def __init__(self, place: Place, rows: Indices, rank: int) -> None:
        self._rank = rank
        self._left: list[tuple[Indices, Indices]] = []  # each earlier stage's starts and lengths
        stage = Stage(rows, place.stages[0][0], place.portion, not place.began_in_0_2_0)
        for (_, steps), (setup, _) in zip(place.stages, place.stages[1:], strict=False):
            starts = stage.position(np.minimum(stage.first + steps, stage.last))
            self._left.append((starts, stage.ends - starts))
            rows = shares_of(int((stage.ends - starts).sum()), setup.ranks)
            stage = Stage(rows, _later_setup(setup, place.portion, rows))
        self._stage, self._ranks = stage, [setup.ranks for setup, _ in place.stages]
        self.steps = range(int(stage.first[rank]), int(stage.last[rank]))[place.steps :]

    def bounds(self, steps: range) -> Indices:
        """Returns where the batches of these steps start among the rank's records, and the end."""
        return self._stage.position(np.arange(steps.start, steps.stop + 1), self._rank)

    def ranges(self) -> Iterator[tuple[int, range]]:
        """Yields where the records are, as a rank of the first stage and positions in its order."""
        ends = self._stage.position(np.array([self.steps.start, self.steps.stop]), self._rank)
        return self._ranges(len(self._left), self._rank, range(*ends.tolist()))

    def _ranges(self, stage: int, rank: int, positions: range) -> Iterator[tuple[int, range]]:
        """Traces a rank's positions in a stage back to those of the first stage."""
        if not stage:
            yield rank, positions
            return
        starts, lengths = self._left[stage - 1]
        first = int(offsets_of(shares_of(int(lengths.sum()), self._ranks[stage]))[rank])
        for earlier, leftover in positions_in(lengths.tolist(), _moved(positions, first)):
            yield from self._ranges(stage - 1, earlier, _moved(leftover, int(starts[earlier])))


def _later_setup(setup: RankSetup, portion: Portion, rows: Indices) -> RankSetup:
    """Returns the setup that a portion follows in a stage after the first.

    In such a stage each portion has its own remainder. Under `Dropping.ONE_STEP` only the last
    portion drops it, so that not every portion loses a step. The others keep theirs, unless that
    could give an empty batch, which could spoil a mean loss.
    """
    would_be_empty = rows.min() == 0 or setup.batch_size == 1
    keeps = setup.dropping is Dropping.ONE_STEP and portion.number + 1 < portion.total
    return setup._replace(dropping=Dropping.NEVER) if keeps and not would_be_empty else setup


def _moved(positions: range, by: int) -> range:
    return range(positions.start + by, positions.stop + by)
