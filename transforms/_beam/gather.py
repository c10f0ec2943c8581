"""Collects single elements into lists of bounded size, without mixing windows."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.utils.timestamp import Timestamp
from apache_beam.utils.windowed_value import WindowedValue

from beam_tfrecord._arrow.records import BATCH_BYTES

from .step import UnhintedFn

EXACT_TIMES = 1
ANY_TIME = 0


def batching_resolution(elements: beam.PCollection) -> int:
    """In the global window times stay exact, since a later step may assign windows by them."""
    is_global = isinstance(elements.windowing.windowfn, beam.window.GlobalWindows)
    return EXACT_TIMES if is_global else ANY_TIME


class GatherFn(UnhintedFn):
    """Elements share a list only within one span of `resolution` microseconds, if one is given.

    What is made of a list gets its window and its earliest timestamp.
    """

    limit = BATCH_BYTES

    def __init__(self, resolution: int) -> None:
        self._resolution = resolution

    def size_of(self, element: Any) -> int:
        raise NotImplementedError

    def convert(self, elements: list[Any]) -> Iterable[Any]:
        raise NotImplementedError

    def start_bundle(self) -> None:
        self._groups: dict[tuple[Any, int], tuple[list[Any], list[int]]] = {}
        self._bytes = 0
        self._window = self._micros = None

    def process(
        self,
        element: Any,
        window: Any = beam.DoFn.WindowParam,
        time: Any = beam.DoFn.TimestampParam,
    ) -> Iterable[Any]:
        micros = time.micros
        # Hashing a window is slow, and neighbours mostly share theirs.
        if micros != self._micros or (window is not self._window and window != self._window):
            span = micros // self._resolution if self._resolution else 0
            self._current, times = self._groups.setdefault((window, span), ([], [micros]))
            times[0] = min(times[0], micros)
            self._window, self._micros = window, micros
        self._current.append(element)
        self._bytes += self.size_of(element)
        return self.finish_bundle() if self._bytes >= self.limit else ()

    def finish_bundle(self) -> Iterable[Any]:
        groups = self._groups
        GatherFn.start_bundle(self)
        return self._emit(groups)

    def _emit(self, groups: dict[tuple[Any, int], tuple[list[Any], list[int]]]) -> Iterator[Any]:
        for (window, _), (elements, [micros]) in groups.items():
            time = Timestamp(micros=micros)
            for output in self.convert(elements):
                if isinstance(output, TaggedOutput):
                    yield TaggedOutput(output.tag, WindowedValue(output.value, time, (window,)))
                else:
                    yield WindowedValue(output, time, (window,))
