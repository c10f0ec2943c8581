"""The ways in which a set of files can fail to be whole, and the error that refuses it."""

import logging
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from beam_tfrecord._errors import DataError, FileError

from .listing import Match

_LOG = logging.getLogger("beam_tfrecord")
READ_ANYWAY = "To read what is there, pass allow_incomplete=True (--allow-incomplete)."


class Incomplete(FileError, DataError):
    """Files of a data set are missing, doubled or changed."""


class Cause(Enum):
    """The kinds of flaw, in the order in which they are reported.

    An earlier kind often explains the later kinds.
    """

    UNFINISHED = auto()  # The set has a marker.
    UNREADABLE_MANIFEST = auto()
    CHANGED = auto()  # A listed file has another size.
    STALE = auto()  # A listed file is missing, or a shard of the set is not listed.
    GAP = auto()  # The shards' numbers show that a shard is missing.
    TWICE = auto()  # Some records may be read twice, or be out of date.
    GAP_OUTSIDE = auto()  # The set lacks a shard that the read does not ask for.


class Flaw(NamedTuple):
    """One sign that a set of files is not whole."""

    cause: Cause
    file: Match  # It may not exist. Its path tells which split and partition are concerned.
    text: str
    advice: str = ""


def refuse_flaws(
    flaws: Sequence[Flaw], allow_incomplete: bool = False, skip_damaged: bool = False
) -> None:
    """Raises an error for the first flaw that the user has not accepted, and warns of the rest."""
    accepted = {Cause.GAP_OUTSIDE}
    if skip_damaged:
        accepted |= {Cause.CHANGED, Cause.UNREADABLE_MANIFEST}
    ordered = sorted(flaws, key=lambda flaw: flaw.cause.value)
    refused = [flaw for flaw in ordered if flaw.cause not in accepted and not allow_incomplete]
    if refused:
        raise Incomplete(f"{_summary(refused)}\n{refused[0].advice} {READ_ANYWAY}")
    if ordered:
        _LOG.warning("%s", _summary(ordered))


def _summary(flaws: Sequence[Flaw]) -> str:
    others = sum(flaw.cause is flaws[0].cause for flaw in flaws) - 1
    return flaws[0].text + f" (There are {others:,} more like it.)" * bool(others)
