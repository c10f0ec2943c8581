"""The second output of transforms that can set bad rows aside."""

import copy
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations
from typing_extensions import Self

from beam_tfrecord._arrow.arrays import Indices
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._conversion.routes import Routing
from beam_tfrecord._errors import DataError, OptionError, RowError
from beam_tfrecord._options import suggest

from .blocks import Block
from .metrics import count
from .outputs import SeveralOutputs

BAD = "bad"

_T = TypeVar("_T")

_NO_TAGS = "the outputs are always `good` and `bad`"
_NO_PROCESS = "rows are converted a batch at a time, by code that a bad row cannot crash or hang"
# Beam's other keywords: the values that ask for what happens anyway, and why the rest are refused.
_FIXED_KEYWORDS: dict[str, tuple[tuple[object, ...], str]] = {
    "main_tag": (("good",), _NO_TAGS),
    "dead_letter_tag": (("bad",), _NO_TAGS),
    "partial": ((False, True), "it must be True or False"),  # A row has only one output.
    "use_subprocess": ((False,), _NO_PROCESS),
    "timeout": ((None,), _NO_PROCESS),
    "on_failure_callback": ((None,), "a batch fails, and not a row. Map your function over `bad`"),
    "allow_unsafe_userstate_in_process": ((False, True), "it must be True or False"),
}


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


class SettingAside(beam.PTransform):
    """A base for transforms that fail on a bad row, unless they are told to set it aside."""

    _sets_aside = False
    _threshold: float = 1
    _threshold_windowing: beam.window.WindowFn | None = None
    _error_handler: Any = None

    def with_exception_handling(
        self,
        main_tag: str = "good",
        dead_letter_tag: str = BAD,
        *,
        threshold: float = 1,
        threshold_windowing: beam.window.WindowFn | None = None,
        error_handler: Any = None,
        exc_class: type[BaseException] | tuple[type[BaseException], ...] = Exception,
        **others: object,
    ) -> Self:
        """Returns a copy that sets each bad row aside, and gives a `GoodAndBad`.

        An error that is no single row's fault, such as an unsupported column, still fails the job.

        Args:
          main_tag: It must be "good".
          dead_letter_tag: It must be "bad".
          threshold: The share of a window's rows that may be bad. Any more fail the job.
          threshold_windowing: The windows to count in, if not those of the input.
          error_handler: Beam's `ErrorHandler`. It gets `bad`, and the transform gives only `good`.
          exc_class: It must include `DataError`, the class of every bad row's error.
          **others: Beam's other keywords. If one cannot work here, the error says why.
        """
        _check_fixed_keywords({"main_tag": main_tag, "dead_letter_tag": dead_letter_tag, **others})
        if not issubclass(DataError, exc_class):
            raise OptionError(
                f"exc_class={exc_class!r} would set nothing aside, as every bad row's error is a "
                "beam_tfrecord.DataError. Leave it out."
            )
        if not isinstance(threshold, Real) or not 0 <= threshold <= 1:
            raise OptionError(f"threshold must be a share from 0 to 1, not {threshold!r}.")
        if threshold_windowing is not None and threshold == 1:
            raise OptionError("threshold_windowing has no effect without a threshold below 1.")
        handling = copy.copy(self)
        handling._sets_aside, handling._error_handler = True, error_handler
        handling._threshold, handling._threshold_windowing = threshold, threshold_windowing
        return handling

    def _outputs(self, good: beam.PCollection, bad: beam.PCollection) -> SeveralOutputs:
        """Returns the result of `expand`: `good` alone, or a `GoodAndBad` if the user gets both."""
        if not self._sets_aside:
            return good
        if self._error_handler is None:
            return GoodAndBad(good, bad)
        self._error_handler.add_error_pcollection(bad)
        return good

    def _check_threshold(
        self, batches: beam.PCollection, bad: beam.PCollection
    ) -> beam.PCollection | None:
        """Adds the steps that fail the job if too many rows are bad.

        Returns their empty output, or None if there is no threshold. They count the rows in
        `batches`, where Beam's own check would count the batches themselves.
        """
        if self._threshold == 1:
            return None
        counts = (
            batches | "CountGood" >> beam.Map(_good_counts),
            bad | "CountBad" >> beam.Map(_bad_counts),
        ) | "Counts" >> beam.Flatten()
        if self._threshold_windowing is not None:
            counts |= "ThresholdWindows" >> beam.WindowInto(self._threshold_windowing)
        if not bad.is_bounded and counts.windowing.is_default():
            raise OptionError(
                "A threshold needs windows to count an endless input in. Pass threshold_windowing."
            )
        adding = beam.CombineGlobally(beam.combiners.TupleCombineFn(sum, sum)).without_defaults()
        totals = counts | "SumCounts" >> adding
        return totals | "CheckThreshold" >> beam.FlatMap(_check_share, self._threshold)


def _check_fixed_keywords(given: dict[str, object]) -> None:
    for name, value in given.items():
        if name not in _FIXED_KEYWORDS:
            known = ["threshold", "threshold_windowing", "error_handler", "exc_class"]
            raise OptionError(f"Unknown option {name!r}. {suggest(name, known)}")
        allowed, reason = _FIXED_KEYWORDS[name]
        if value not in allowed:
            raise OptionError(f"with_exception_handling cannot take {name}={value!r}: {reason}.")


@no_annotations
def _good_counts(batch: Batch | Block | Routing | pa.RecordBatch) -> tuple[int, int]:
    if isinstance(batch, Routing):
        return batch.rows, 0
    return len(batch.records if isinstance(batch, Block) else batch), 0


@no_annotations
def _bad_counts(_: object) -> tuple[int, int]:
    return 0, 1


@no_annotations
def _check_share(counts: tuple[int, int], threshold: float) -> None:
    good, bad = counts
    if bad and bad / (good + bad) > threshold:
        raise DataError(
            f"{bad:,} of {good + bad:,} rows are bad, which is over the threshold of {threshold}.\n"
            "To see them all in the output `bad`, run without a threshold."
        )


def set_bad_rows_aside(
    size: int, attempt: Callable[[Indices], _T], describe: Callable[[int, str], tuple[object, str]]
) -> Iterator[_T | TaggedOutput]:
    """Yields the result of `attempt` on a batch's good rows, and then each bad row, tagged.

    `describe` takes a bad row's number and reason, and returns the row and the reason as the user
    should see them.
    """
    result, reasons = sift(size, attempt)
    if result is not None:
        yield result
    for index, found in reasons.items():
        row, reason = describe(index, found)
        count("bad_rows")
        yield TaggedOutput(BAD, (row, (DataError, reason, [])))


def sift(count: int, attempt: Callable[[Indices], _T]) -> tuple[_T | None, dict[int, str]]:
    """Calls `attempt` on the row numbers below `count`, leaving out those that raise RowError.

    Returns its result for the good rows (None if there are none), and the reason for each bad row.
    """
    rows = np.arange(count, dtype=np.int64)
    bad: dict[int, str] = {}
    while len(rows):
        try:
            return attempt(rows), dict(sorted(bad.items()))
        except RowError as error:
            # The loop then tries all remaining rows together, because rows that pass apart can
            # still conflict, as when a feature has two kinds.
            bad[int(rows[error.row])] = error.without_position()
            _search(rows[error.row + 1 :], attempt, bad, rows[: min(1, error.row)])
            rows = rows[~np.isin(rows, list(bad))]
    return None, dict(sorted(bad.items()))


def _search(
    rows: Indices, attempt: Callable[[Indices], object], bad: dict[int, str], lead: Indices
) -> None:
    """Adds the failing rows among `rows` to `bad`.

    It tries slices of rows that grow while they pass, so that many bad rows cost only linear time.
    Each attempt starts with `lead`, an earlier row, so that where rows conflict the same side
    always wins.
    """
    size = 1
    while len(rows):
        tried = np.concatenate([lead, rows[:size]])
        try:
            attempt(tried)
        except RowError as error:
            bad[int(tried[error.row])] = error.without_position()
            if error.row < len(lead):
                lead = lead[:0]
            else:
                rows, size = rows[error.row - len(lead) + 1 :], max(1, size // 2)
        else:
            lead, rows, size = tried[:1], rows[size:], size * 4
