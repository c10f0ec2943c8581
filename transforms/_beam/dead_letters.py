"""The second output of transforms that can set bad rows aside."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from typing_extensions import Self

from beam_tfrecord._arrow.arrays import Indices
from beam_tfrecord._arrow.sifting import sift
from beam_tfrecord._errors import DataError

from .counters import count

BAD = "bad"

_T = TypeVar("_T")


class GoodAndBad(NamedTuple):
    good: beam.PCollection
    bad: beam.PCollection


class CanSetAside(beam.PTransform):
    _sets_aside = False

    def with_exception_handling(self) -> Self:
        """Sends each offending row to a second output, and lets the rest of its batch go on.

        The transform then returns `(good, bad)`. As with Beam's method of this name, an element
        of `bad` is `(row, (exception class, reason, traceback lines))`; the last is empty.
        Errors that are no single row's fault, such as an unsupported column, still fail the job.
        """
        handling = copy.copy(self)
        handling._sets_aside = True
        return handling

    def _result(
        self, good: beam.PCollection, bad: beam.PCollection
    ) -> beam.PCollection | GoodAndBad:
        return GoodAndBad(good, bad) if self._sets_aside else good


def good_and_bad(
    size: int, attempt: Callable[[Indices], _T], describe: Callable[[int, str], tuple[Any, str]]
) -> Iterator[_T | TaggedOutput]:
    """`describe` gives a bad row as the user should get it, and its reason."""
    result, reasons = sift(size, attempt)
    if result is not None:
        yield result
    for index, found in reasons.items():
        row, reason = describe(index, found)
        count("bad_rows")
        yield TaggedOutput(BAD, (row, (DataError, reason, [])))
