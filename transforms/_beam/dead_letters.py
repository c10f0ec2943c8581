"""The second output of transforms that can set bad rows aside."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput

from beam_tfrecord._arrow.arrays import Indices
from beam_tfrecord._arrow.sifting import sift
from beam_tfrecord._errors import DataError

from .counters import count

BAD = "bad"

_T = TypeVar("_T")


class GoodAndBad(NamedTuple):
    """The two outputs of a transform that sets bad input aside in place of failing.

    Attributes:
      good: What the transform returns otherwise.
      bad: After `with_exception_handling()`, a `(row, (exception class, reason, traceback
        lines))` for each bad row, as with Beam's method of that name; the lines are empty.
        With `skip_damaged=True`, a `Damage` for each loss.
    """

    good: beam.PCollection
    bad: beam.PCollection


def set_bad_rows_aside(
    size: int, attempt: Callable[[Indices], _T], describe: Callable[[int, str], tuple[object, str]]
) -> Iterator[_T | TaggedOutput]:
    """Yields the result of `attempt` on a batch's good rows, and then each bad row, tagged.

    `describe` takes a bad row's number and reason, and returns what the user gets of both.
    """
    result, reasons = sift(size, attempt)
    if result is not None:
        yield result
    for index, found in reasons.items():
        row, reason = describe(index, found)
        count("bad_rows")
        yield TaggedOutput(BAD, (row, (DataError, reason, [])))
