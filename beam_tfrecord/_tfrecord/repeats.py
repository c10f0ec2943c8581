"""Keeps a damaged compressed stream from giving a record twice.

A codec stores a run of bytes as "copy from earlier". After a flipped bit those copies come from
the wrong place, and some of them are whole earlier records, with right CRCs:

    written    A B C D E F G
    read       A B C A ? B ? ? F ?        ? is damage

The codec's own checksum shows the damage only at the stream's end, and the first wrong copy can
come before the first damaged record. So records wait here until what follows them has been read. A
record that lies near damage and equals an earlier record is left out, unless a checksum has
confirmed it by then.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from beam_tfrecord._arrow.arrays import Indices, Mask, from_numbers, numbers
from beam_tfrecord._arrow.records import Records, framed_bytes, framed_offsets, join
from beam_tfrecord._errors import Damage

from .unframe import FramingFault, Unframer

# Records are compared with this many bytes of the records before them.
_EARLIER_BYTES = 16 << 20
# Waiting records are released about this many bytes at a time.
_STEP_BYTES = 2 << 20


@dataclass(frozen=True)
class _Waiting:
    """A batch or a `Damage` that is held back, and its offsets after decompression."""

    item: Records | Damage
    start: int
    end: int
    fault: FramingFault = FramingFault.OTHER


class WithoutRepeats:
    """Yields an unframer's items, without the repeated records that damage may have caused.

    Damage that spreads is reported where it starts, and once more at the end with its extent.
    """

    def __init__(self, unframer: Unframer) -> None:
        self._unframer, self._reach = unframer, unframer.copy_reach
        self._waiting: deque[_Waiting] = deque()
        self._earlier: deque[Records] = deque()
        self._earlier_bytes = 0
        self._edges: deque[int] = deque()  # the offsets where damage starts or ends
        self._first: Damage | None = None
        self._left_out = self._unreported = 0

    def __iter__(self) -> Iterator[Records | Damage]:
        unframer, follows_damage = self._unframer, False
        for item in unframer:
            start = unframer.offset
            if isinstance(item, Damage):
                waiting = _Waiting(item, start, start, unframer.fault)
            else:
                waiting = _Waiting(item, start, start + framed_bytes(item))
            is_damage = waiting.fault is not FramingFault.OTHER
            if is_damage or follows_damage:
                self._edges.append(start)
            if is_damage and self._first is None and isinstance(item, Damage):
                self._first = item
            follows_damage = is_damage
            self._waiting.append(waiting)
            if waiting.end - self._waiting[0].start >= self._reach + _STEP_BYTES:
                yield from self._release(waiting.end - self._reach)
        yield from self._release(unframer.offset)
        if self._first and (self._left_out or self._unreported):
            yield self._first._replace(
                reason=f"decompression spread the damage to {self._unreported:,} more places, "
                f"and {self._left_out:,} records near them were left out as repeats",
            )

    def _release(self, until: int) -> Iterator[Records | Damage]:
        """Yields the waiting items that end at or before this offset."""
        due = []
        while self._waiting and self._waiting[0].end <= until:
            due.append(self._waiting.popleft())
        if not due:
            return
        oldest = max(due[0].start - self._reach, self._unframer.checked_bytes)
        while self._edges and self._edges[0] < oldest:
            self._edges.popleft()
        batches = [waiting.item for waiting in due if not isinstance(waiting.item, Damage)]
        if self._edges and due[-1].end >= self._unframer.checked_bytes:
            yield from self._drop_repeats(due, batches)
        else:
            yield from (waiting.item for waiting in due)
        self._earlier += batches
        self._earlier_bytes += sum(map(framed_bytes, batches))
        while self._earlier_bytes > _EARLIER_BYTES:
            self._earlier_bytes -= framed_bytes(self._earlier.popleft())

    def _drop_repeats(
        self, due: list[_Waiting], batches: list[Records]
    ) -> Iterator[Records | Damage]:
        """Yields the items without repeats near damage, and without damage that has only spread."""
        edges = np.array(self._edges)
        is_repeat = _repeats(join([*self._earlier, *batches]))[sum(map(len, self._earlier)) :]
        for waiting in due:
            item, start = waiting.item, waiting.start
            if isinstance(item, Damage):
                has_spread = _any_between(edges, start - self._reach, start)
                if waiting.fault is FramingFault.RECORD and has_spread:
                    self._unreported += 1
                else:
                    yield item
                continue
            starts = start + framed_offsets(item)[:-1]
            is_doubted = _any_between(edges, starts - self._reach, starts + self._reach)
            is_doubted &= starts >= self._unframer.checked_bytes
            kept = np.flatnonzero(~(is_doubted & is_repeat[: len(item)]))
            is_repeat = is_repeat[len(item) :]
            self._left_out += len(item) - len(kept)
            if len(kept):
                yield item.take(from_numbers(kept))


def _repeats(records: Records) -> Mask:
    """Returns a mask of the records that equal an earlier record."""
    repeats: Mask = numbers(pc.index_in(records, value_set=records)) != np.arange(len(records))
    return repeats


def _any_between(edges: Indices, low: Indices | int, high: Indices | int) -> Mask:
    """Returns whether any of the sorted `edges` is at least `low` and below `high`."""
    found: Mask = np.searchsorted(edges, low) < np.searchsorted(edges, high)
    return found
