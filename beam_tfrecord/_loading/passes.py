"""Follows the passes over a feed: which epoch comes next, and which place has been reached."""

from collections.abc import Callable, Iterator, Mapping, MutableSequence
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from beam_tfrecord._errors import OptionError
from beam_tfrecord._options import check_count

from .batches import Arrays
from .feed import Feed
from .places import WHOLE, Place, Portion

_T = TypeVar("_T")
# One of several ranks may look at so many batches, and stay in the others' epoch.
_LOOK_BATCHES = 4
_FETCHED_AHEAD = 2  # by a DataLoader, from each of its workers
# The places in `Passes.shared`.
NEXT_EPOCH, IS_SET_BY_USER, DRAWN_SEED = range(3)


def first_shared(feed: Feed) -> list[int]:
    return [feed.initial_epoch, 0, feed.seed if feed.given_seed is None else 0]


class Worker(NamedTuple):
    """One of the processes that share a rank's passes, and whose batches are fetched ahead."""

    part: Portion
    agreed: Callable[[int], int]  # turns the next epoch into the one that all use for this pass


class Passes:
    """Each pass is the next epoch, unless it is only a look or the user sets the epochs.

    `shared` starts as `first_shared`. It may lie in memory that several processes share.
    """

    def __init__(self, shared: MutableSequence[int]) -> None:
        self.shared = shared
        self.resumed: Place | None = None  # where the next pass goes on
        self._reached: tuple[Place, int] | None = None  # a pass's start, and its batches since

    def _start(self, feed: Feed, epoch: int, part: Portion) -> Place:
        drawn = int(self.shared[DRAWN_SEED]) if feed.given_seed is None else None
        return feed.start(epoch, part, drawn)

    def begin(
        self, feed: Feed, prepare: Callable[[Arrays], _T], worker: Worker | None = None
    ) -> Iterator[_T]:
        part, agreed = worker or (WHOLE, int)
        place, self.resumed = self.resumed, None
        if place is None:
            place = self._start(feed, agreed(int(self.shared[NEXT_EPOCH])), part)
        elif place.part != part:
            raise OptionError(
                f"The state is that of worker {place.part.number} of a DataLoader's "
                f"{place.part.parts}.\nResume with torchdata's StatefulDataLoader, and as many."
            )
        self._reached = place, 0
        return self._following(feed, place, prepare, worker is not None)

    def _following(
        self, feed: Feed, place: Place, prepare: Callable[[Arrays], _T], is_worker: bool
    ) -> Iterator[_T]:
        look, part = _LOOK_BATCHES if feed.layout.ranks > 1 else 1, place.part
        counted_at = min(look + 1, feed.steps_left(place))  # A trainer may never ask past the last.
        if is_worker:  # It is always asked past the last.
            counted_at = max(1, look // part.parts) + _FETCHED_AHEAD + 1
        with closing(feed.chunks(place, lambda some: list(map(prepare, some)))) as chunks:
            for number, batch in enumerate(chain.from_iterable(chunks), 1):
                if number == counted_at:
                    self._count(place.epoch)
                if self._is_in(place.epoch) or not self.shared[IS_SET_BY_USER]:
                    self._reached = place, number
                yield batch
        if part.number + 1 == part.parts:  # A look takes the least from the last worker.
            self._count(place.epoch)

    def _count(self, epoch: int) -> None:
        if not self.shared[IS_SET_BY_USER]:
            self.shared[NEXT_EPOCH] = max(int(self.shared[NEXT_EPOCH]), epoch + 1)

    def _is_in(self, epoch: int) -> bool:
        return self._reached is not None and self._reached[0].epoch == epoch

    def set_epoch(self, epoch: int) -> None:
        check_count("epoch", epoch, least=0, required=True)
        self.shared[NEXT_EPOCH], self.shared[IS_SET_BY_USER] = int(epoch), 1
        if not self._is_in(epoch):
            self.resumed = self._reached = None

    def state(self, feed: Feed, part: Portion = WHOLE) -> dict[str, int]:
        if self._reached is None:
            return feed.state(self._start(feed, int(self.shared[NEXT_EPOCH]), part))
        return feed.state(self._reached[0].after(self._reached[1]))

    def load(self, feed: Feed, state: Mapping[str, Any]) -> None:
        place, shared = feed.place_of(state), self.shared
        # An epoch that nobody has begun needs only its number, and so suits any workers.
        is_begun = place.part != WHOLE or any(steps for _, steps in place.stages)
        # Release 0.2.0 dealt records to ranks otherwise, and a later epoch may have been set.
        is_begun |= place.began_in_0_2_0 and feed.layout.ranks > 1
        is_begun |= bool(shared[IS_SET_BY_USER] and shared[NEXT_EPOCH] > place.epoch)
        self.resumed, self._reached = (place, (place, 0)) if is_begun else (None, None)
        if feed.given_seed is None:
            shared[DRAWN_SEED] = place.seed
        if shared[IS_SET_BY_USER]:  # A StatefulDataLoader loads late, when the next may be set.
            shared[NEXT_EPOCH] = max(int(shared[NEXT_EPOCH]), place.epoch)
        else:
            shared[NEXT_EPOCH] = place.epoch + is_begun
