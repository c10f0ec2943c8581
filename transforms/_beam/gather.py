"""Collects single elements into lists of bounded size, without mixing windows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations
from apache_beam.utils.timestamp import Timestamp
from apache_beam.utils.windowed_value import WindowedValue

from beam_tfrecord._arrow.records import BATCH_BYTES

# Resolutions, in microseconds: only elements of the same timestamp may share a list, or any may.
EXACT_TIMES = 1
ANY_TIME = 0


def batching_resolution(elements: beam.PCollection) -> int:
    """Returns how far apart the timestamps in one batch may be.

    In the global window they must stay exact, because a later step may assign windows by them.
    """
    is_global = isinstance(elements.windowing.windowfn, beam.window.GlobalWindows)
    return EXACT_TIMES if is_global else ANY_TIME


class GatherFn(beam.DoFn):
    """A base for steps that `convert` many elements at once, in lists of about `limit` bytes.

    The elements of a list share their windows, and a span of `resolution` microseconds. What is
    made of the list gets those windows and the earliest of their timestamps.
    """

    def __init__(self, resolution: int, limit: int = BATCH_BYTES) -> None:
        self._resolution, self._limit = resolution, limit

    def size_of(self, element: Any) -> int:
        raise NotImplementedError

    def convert(self, elements: list[Any]) -> Iterable[object]:
        raise NotImplementedError

    def start_bundle(self) -> None:
        self._groups: dict[tuple[Any, int], tuple[list[Any], list[int]]] = {}
        self._bytes = 0
        self._windows: Sequence[object] = ()
        self._micros: int | None = None

    if hasattr(beam.DoFn, "WindowedValueParam"):  # Beam passes it in a third of the time.

        @no_annotations
        def process(self, element: Any, whole: Any = beam.DoFn.WindowedValueParam) -> Iterable[Any]:
            return self.add(element, whole.windows, whole.timestamp_micros)

    else:

        @no_annotations
        def process(
            self,
            element: Any,
            window: Any = beam.DoFn.WindowParam,
            time: Any = beam.DoFn.TimestampParam,
        ) -> Iterable[Any]:
            return self.add(element, (window,), time.micros)

    def add(self, element: Any, windows: Sequence[object], micros: int) -> Iterable[Any]:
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

    def finish_bundle(self) -> Iterable[Any]:
        groups = self._groups
        GatherFn.start_bundle(self)
        return self._emit(groups)

    def _emit(self, groups: dict[tuple[Any, int], tuple[list[Any], list[int]]]) -> Iterator[Any]:
        for (windows, _), (elements, [micros]) in groups.items():
            time = Timestamp(micros=micros)
            for output in self.convert(elements):
                if isinstance(output, TaggedOutput):
                    yield TaggedOutput(output.tag, WindowedValue(output.value, time, windows))
                else:
                    yield WindowedValue(output, time, windows)
