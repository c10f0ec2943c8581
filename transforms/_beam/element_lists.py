"""Collects single elements into lists of bounded size, without mixing windows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations
from apache_beam.utils.timestamp import Timestamp
from apache_beam.utils.windowed_value import WindowedValue

from beam_tfrecord._arrow.records import BATCH_BYTES

# Resolutions, in microseconds. With EXACT_TIMES only elements of the same timestamp share a list.
# With ANY_TIME timestamps do not matter.
EXACT_TIMES = 1
ANY_TIME = 0
_WINDOWED_VALUE = getattr(beam.DoFn, "WindowedValueParam", None)  # Beam 2.59 lacks it.

# By windows and interval of time: a list's elements, and their earliest timestamp in a list of one.
_Groups: TypeAlias = dict[tuple[tuple[object, ...], int], tuple[list[object], list[int]]]
_Output: TypeAlias = "WindowedValue | TaggedOutput"


def batching_resolution(elements: beam.PCollection) -> int:
    """Returns how far apart the timestamps in one batch may be.

    In the global window they must stay exact, because a later step may assign windows by them.
    """
    return EXACT_TIMES if is_in_global_window(elements) else ANY_TIME


def is_in_global_window(elements: beam.PCollection) -> bool:
    return isinstance(elements.windowing.windowfn, beam.window.GlobalWindows)


class GatherFn(beam.DoFn):
    """A base for steps that `convert` many elements at once, in lists of about `limit` bytes.

    The elements of a list share a window, and an interval of `resolution` microseconds. What is
    made of the list gets that window and the earliest of their timestamps.
    """

    def __init__(self, resolution: int, limit: int = BATCH_BYTES, is_global: bool = False) -> None:
        self._resolution, self._limit, self._is_global = resolution, limit, is_global

    def size_of(self, element: Any) -> int:
        raise NotImplementedError

    def convert(self, elements: list[Any]) -> Iterable[object]:
        raise NotImplementedError

    def start_bundle(self) -> None:
        self._groups: _Groups = {}
        self._bytes = 0
        self._windows: Sequence[object] = ()
        self._micros: int | None = None

    @property
    def process(self) -> Any:
        """The method that Beam calls for each element, which is quicker in the global window.

        Beam passes a whole windowed value in a third of the time that it takes to pass a window and
        a timestamp. That suits only the global window: for an element in several windows, Beam
        would repeat the outputs.
        """
        is_quick = self._is_global and _WINDOWED_VALUE is not None
        return self._process_globally if is_quick else self._process_in_window

    @no_annotations
    def _process_globally(self, element: Any, whole: Any = _WINDOWED_VALUE) -> Iterable[Any]:
        return self.add(element, whole.windows, whole.timestamp_micros)

    @no_annotations
    def _process_in_window(
        self,
        element: Any,
        window: Any = beam.DoFn.WindowParam,
        time: Any = beam.DoFn.TimestampParam,
    ) -> Iterable[Any]:
        return self.add(element, (window,), time.micros)

    def add(self, element: object, windows: Sequence[object], micros: int) -> Iterable[_Output]:
        """Takes an element, and returns any outputs that are due."""
        # Hashing a window is slow, and neighbours mostly share theirs.
        if micros != self._micros or (windows is not self._windows and windows != self._windows):
            place = tuple(windows), micros // self._resolution if self._resolution else 0
            self._current, times = self._groups.setdefault(place, ([], [micros]))
            times[0] = min(times[0], micros)
            self._windows, self._micros = windows, micros
        self._current.append(element)
        self._bytes += self.size_of(element)
        return self.finish_bundle() if self._bytes >= self._limit else ()

    def finish_bundle(self) -> Iterable[_Output]:
        groups = self._groups
        GatherFn.start_bundle(self)
        return self._emit(groups)

    def _emit(self, groups: _Groups) -> Iterator[_Output]:
        for (windows, _), (elements, [micros]) in groups.items():
            time = Timestamp(micros=micros)
            for output in self.convert(elements):
                if isinstance(output, TaggedOutput):
                    yield TaggedOutput(output.tag, WindowedValue(output.value, time, windows))
                else:
                    yield WindowedValue(output, time, windows)
