"""Follows the passes over a feed: which epoch comes next, and which place has been reached."""

from collections.abc import Callable, Iterator, Mapping, MutableSequence
from contextlib import closing
from itertools import chain
from typing import NamedTuple, SupportsInt, TypeVar

from beam_tfrecord._errors import OptionError
from beam_tfrecord._options import check_count

from .batches import Arrays
from .feed import Feed
from .places import WHOLE, Place, Portion

_T = TypeVar("_T")
# A look is a pass that stops after a few batches, and does not count as an epoch. One of several
# ranks may look at this many batches, and still be in the same epoch as the others.
_LOOK_BATCHES = 4
_FETCHED_AHEAD = 2  # by a DataLoader, from each of its workers
# The indices into `Passes.shared`.
NEXT_EPOCH, IS_SET_BY_USER, DRAWN_SEED = range(3)


def initial_shared(feed: Feed) -> list[int]:
    """Returns the values that `Passes.shared` starts with."""
    return [feed.initial_epoch, 0, feed.seed if feed.given_seed is None else 0]


class Worker(NamedTuple):
    """One of the processes that share a rank's passes, and whose batches are fetched ahead."""

    portion: Portion
    # Takes the next epoch's number, and returns the epoch that all workers use for this pass.
    agree_on_epoch: Callable[[int], int]


class Passes:
    """Decides which epoch each pass over a feed gives, and remembers the place that it reached.

    Each pass is the next epoch, unless the pass before was only a look, or the user sets the
    epochs. `shared` starts as `initial_shared`, and may lie in memory that several processes share.
    """

    def __init__(self, shared: MutableSequence[int]) -> None:
        self.shared = shared
        self.resumed: Place | None = None  # where the next pass goes on
        self._reached: tuple[Place, int] | None = None  # a pass's start, and its batches since

    def _start(self, feed: Feed, epoch: int, portion: Portion) -> Place:
        drawn = int(self.shared[DRAWN_SEED]) if feed.given_seed is None else None
        return feed.start(epoch, portion, drawn)

    def begin(
        self, feed: Feed, prepare: Callable[[Arrays], _T], worker: Worker | None = None
    ) -> Iterator[_T]:
        """Starts a pass, and returns what `prepare` makes of each of its batches."""
        portion, agree_on_epoch = worker or (WHOLE, int)
        place, self.resumed = self.resumed, None
        if place is None:
            place = self._start(feed, agree_on_epoch(int(self.shared[NEXT_EPOCH])), portion)
        elif place.portion != portion:
            raise OptionError(
                f"The state is that of worker {place.portion.number} of a DataLoader's "
                f"{place.portion.total}.\nResume with torchdata's StatefulDataLoader, and as many."
            )
        self._reached = place, 0
        return self._hand_out(feed, place, prepare, worker is not None)

    def _hand_out(
        self, feed: Feed, place: Place, prepare: Callable[[Arrays], _T], is_worker: bool
    ) -> Iterator[_T]:
        """Yields the batches after a place, and counts the epoch once this is more than a look."""
        look, portion = _LOOK_BATCHES if feed.setup.ranks > 1 else 1, place.portion
        # A trainer may never ask past the last batch, so the epoch counts by then at the latest.
        counted_at = min(look + 1, feed.steps_left(place))
        if is_worker:  # A DataLoader always asks its worker past the last batch.
            counted_at = max(1, look // portion.total) + _FETCHED_AHEAD + 1
        with closing(feed.chunks(place, lambda some: list(map(prepare, some)))) as chunks:
            for number, batch in enumerate(chain.from_iterable(chunks), 1):
                if number == counted_at:
                    self._advance_past(place.epoch)
                if self._is_in(place.epoch) or not self.shared[IS_SET_BY_USER]:
                    self._reached = place, number
                yield batch
        # Only the last worker's end counts, because a look takes the fewest batches from it.
        if portion.number + 1 == portion.total:
            self._advance_past(place.epoch)

    def _advance_past(self, epoch: int) -> None:
        if not self.shared[IS_SET_BY_USER]:
            self.shared[NEXT_EPOCH] = max(int(self.shared[NEXT_EPOCH]), epoch + 1)

    def _is_in(self, epoch: int) -> bool:
        return self._reached is not None and self._reached[0].epoch == epoch

    def set_epoch(self, epoch: int) -> None:
        check_count("epoch", epoch, least=0, required=True)
        self.shared[NEXT_EPOCH], self.shared[IS_SET_BY_USER] = int(epoch), 1
        if not self._is_in(epoch):
            self.resumed = self._reached = None

    def state(self, feed: Feed, portion: Portion = WHOLE) -> dict[str, int]:
        if self._reached is None:
            return feed.state(self._start(feed, int(self.shared[NEXT_EPOCH]), portion))
        return feed.state(self._reached[0].after(self._reached[1]))

    def load(self, feed: Feed, state: Mapping[str, SupportsInt]) -> None:
        place, shared = feed.place_of(state), self.shared
        # If no step of the epoch was taken, only its number is kept, which suits any workers.
        is_begun = place.portion != WHOLE or any(steps for _, steps in place.stages)
        # The whole place is needed all the same if release 0.2.0 dealt the records to the ranks,
        # which it did differently, or if the user has already set a later epoch.
        is_begun |= place.began_in_0_2_0 and feed.setup.ranks > 1
        is_begun |= bool(shared[IS_SET_BY_USER] and shared[NEXT_EPOCH] > place.epoch)
        self.resumed, self._reached = (place, (place, 0)) if is_begun else (None, None)
        if feed.given_seed is None:
            shared[DRAWN_SEED] = place.seed
        # A StatefulDataLoader loads its state late, when the user may have set the next epoch.
        if shared[IS_SET_BY_USER]:
            shared[NEXT_EPOCH] = max(int(shared[NEXT_EPOCH]), place.epoch)
        else:
            shared[NEXT_EPOCH] = place.epoch + is_begun
