"""The steps that let workers share the reading that must come before inputs can be opened."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import apache_beam as beam
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._errors import Error
from beam_tfrecord._sources.shares import Share, Unopened
from beam_tfrecord._supervisor import Supervisor

from .runners import TURNS, distribute, gathered

Find: TypeAlias = Callable[[], Sequence[Unopened[Any]]]
# The numbers of an input and of one of its shares, with the share or with what that has found.
_Placed: TypeAlias = tuple[tuple[int, int], Any]
_INPUTS = -1, -1  # the place of the inputs themselves, which come with their shares' places


def scanned(start: beam.PCollection, find: Find, supervisor: Supervisor) -> beam.pvalue.AsIter:
    """Matches inputs and reads their shares. Returns a side input, for `opened`."""
    shares = start | "Match" >> beam.FlatMap(_match, find, supervisor).with_output_types(Any)
    reading = beam.Map(_read, supervisor).with_output_types(tuple[int, Any])
    return gathered(distribute(shares, "DistributeScan", _size) | "Scan" >> reading, "Scanned")


def opened(findings: Iterable[tuple[int, _Placed]]) -> list[Any]:
    """Returns what each input opens as."""
    [(_, (inputs, planned)), *shares] = sorted(map(itemgetter(1), findings), key=itemgetter(0))
    if [place for place, _ in shares] != planned:
        raise Error("The runner lost or repeated work while it read the input. Run the job again.")
    return [
        own.open([found for (number, _), found in shares if number == own_number])
        for own_number, own in enumerate(inputs)
    ]


def require_one_session(fingerprints: Iterable[int]) -> None:
    """A runner may plan again after losing its work, and BigQuery then divides the rows anew."""
    if len(set(fingerprints)) > 1:
        raise Error(
            "The runner started reading BigQuery twice, so rows may be lost or repeated. "
            "Run the job again."
        )


@no_annotations
def _match(_: bytes, find: Find, supervisor: Supervisor) -> Iterator[_Placed]:
    with supervisor.watching():
        inputs, places = find(), []
        for number, own in enumerate(inputs):
            for share_number, share in enumerate(own.shares()):
                places.append((number, share_number))
                yield places[-1], share
    yield (
        _INPUTS,
        Share(partial(tuple, ([replace(own, shares=tuple) for own in inputs], places)), 0),
    )


def _size(placed: _Placed) -> int:
    return int(placed[1].size)


@no_annotations
def _read(placed: _Placed, supervisor: Supervisor) -> tuple[int, _Placed]:
    with TURNS.taking_one(), supervisor.watching():
        return 0, (placed[0], placed[1].read())
