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

from .runners import TURNS, as_side_input, distribute

Find: TypeAlias = Callable[[], Sequence[Unopened[Any]]]
# A share's place, which is its input's number and its own, with the share or with its findings.
_Placed: TypeAlias = tuple[tuple[int, int], Any]
# The place of one more element, which carries the unopened inputs and the places of all shares.
_INPUTS = -1, -1


def scanned(start: beam.PCollection, find: Find, supervisor: Supervisor) -> beam.pvalue.AsIter:
    """Matches inputs and reads their shares. Returns a side input, for `opened`."""
    shares = start | "Match" >> beam.FlatMap(_match, find, supervisor).with_output_types(Any)
    reading = beam.Map(_read, supervisor).with_output_types(tuple[int, Any])
    return as_side_input(distribute(shares, "DistributeScan", _size) | "Scan" >> reading, "Scanned")


def opened(findings: Iterable[tuple[int, _Placed]]) -> list[Any]:
    """Opens each input with the findings of its shares, after checking that none was lost."""
    [(_, (inputs, planned)), *shares] = sorted(map(itemgetter(1), findings), key=itemgetter(0))
    if [place for place, _ in shares] != planned:
        raise Error("The runner lost or repeated work while it read the input. Run the job again.")
    return [
        unopened.open([found for (owner, _), found in shares if owner == number])
        for number, unopened in enumerate(inputs)
    ]


def require_one_session(fingerprints: Iterable[int]) -> None:
    """Raises an error if the fingerprints show that tasks read several BigQuery sessions.

    A runner may plan again after losing its work, and BigQuery then divides the rows anew.
    """
    if len(set(fingerprints)) > 1:
        raise Error(
            "The runner started reading BigQuery twice, so rows may be lost or repeated. "
            "Run the job again."
        )


@no_annotations
def _match(_: bytes, find: Find, supervisor: Supervisor) -> Iterator[_Placed]:
    with supervisor.watching():
        inputs, places = find(), []
        for number, item in enumerate(inputs):
            for share_number, share in enumerate(item.shares()):
                places.append((number, share_number))
                yield places[-1], share
    yield (
        _INPUTS,
        Share(partial(tuple, ([replace(item, shares=tuple) for item in inputs], places)), 0),
    )


def _size(placed: _Placed) -> int:
    return int(placed[1].size)


@no_annotations
def _read(placed: _Placed, supervisor: Supervisor) -> tuple[int, _Placed]:
    with TURNS.taking_one(), supervisor.watching():
        return 0, (placed[0], placed[1].read())
