"""The marker that lies beside a set of shards while they are renamed, and stays if the job dies."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from beam_tfrecord._errors import FileError

from . import storage
from .flaws import Cause, Flaw
from .listing import Listing, Match
from .shard_names import shard_sets

# We and Hadoop skip such a name when reading a folder or a glob. A tool that reads a marker as a
# shard fails, which is right, since the set is unfinished.
MARKER_PREFIX = "_UNFINISHED-"
_MARKER_BYTES = 1 << 20


@dataclass(frozen=True)
class UnfinishedSet:
    """A set of shards that a marker stands for. Some may be missing, or be an earlier run's.

    `str` gives the message for the user.
    """

    texts: tuple[str, ...]  # the parts of a shard's path before and after its number
    folder: str = field(compare=False)  # where the marker lies: with the shards, or above them
    job: str = field(default="", compare=False)  # the token of the job that wrote the marker
    # For a marker above the splits: the texts of all the job's sets, relative to its folder.
    others: tuple[tuple[str, ...], ...] = field(default=(), compare=False)

    @classmethod
    def around_number(cls, first: str, *others: str) -> "UnfinishedSet":
        """Returns the set whose paths have these texts around the shard's number."""
        return cls((first, *others), storage.split(first)[0])

    @classmethod
    def of_shards(cls, paths: Iterable[str]) -> Iterator["UnfinishedSet"]:
        """Yields the sets that these shards belong to, if they have the usual names."""
        for prefix, suffix, count, width in shard_sets(paths):
            yield cls.around_number(f"{prefix}-", f"-of-{count:0{width}d}{suffix}")

    @property
    def _names(self) -> bytes:
        return json.dumps([self.texts[0][len(self.folder) :], *self.texts[1:]]).encode()

    @property
    def marker(self) -> str:
        """The marker's path. It follows from a shard's path, so finding it needs no listing."""
        return self.folder + MARKER_PREFIX + hashlib.sha256(self._names).hexdigest()[:16]

    @property
    def content(self) -> bytes:
        return b"\n".join([self._names, json.dumps([self.job, self.others]).encode()])

    def with_others(self) -> list["UnfinishedSet"]:
        """Returns this set, and the other sets that its marker stands for."""
        listed = (self.around_number(self.folder + first, *rest) for first, *rest in self.others)
        return [self, *listed]

    def path(self, number: str) -> str:
        return number.join(self.texts)

    def holds_any(self, paths: Iterable[str]) -> bool:
        return any(map(re.compile("[0-9]+".join(map(re.escape, self.texts))).fullmatch, paths))

    @property
    def flaw(self) -> Flaw:
        text = (
            f"{self.path('*')} is unfinished: its job has not renamed all its shards, so some "
            "may be missing or old."
        )
        advice = 'Wait for that job, or run it again with if_exists="replace" (--overwrite).'
        return Flaw(Cause.UNFINISHED, Match(self.path("0"), 0, self.folder), text, advice)

    def __str__(self) -> str:
        return f"{self.flaw.text} {self.flaw.advice}"


def read_marker(path: str) -> UnfinishedSet | None:
    """Returns the set that a marker stands for, or None if the marker is gone or cut short.

    A marker is deleted when its job ends. A truncated marker means that the job died before it
    renamed any shard.
    """
    folder = storage.split(path)[0]
    with suppress(FileError, ValueError, TypeError):
        names, _, details = storage.read_start(path, _MARKER_BYTES).partition(b"\n")
        first, *rest = map(str, json.loads(names))
        job, others = json.loads(details) if details else ("", ())
        listed = tuple(tuple(map(str, texts)) for texts in others if texts)
        if (found := UnfinishedSet((folder + first, *rest), folder, job, listed)).marker == path:
            return found
    return None


def unfinished_in(folder: str, listing: Listing) -> Iterator[UnfinishedSet]:
    """Yields the sets whose markers lie in this folder."""
    return filter(None, (read_marker(path) for path, _ in listing.look_up(folder + MARKER_PREFIX)))


def unfinished_by_name(paths: Iterable[str]) -> Iterator[UnfinishedSet]:
    """Yields the sets of these shards that have a marker, at one request for each set.

    It finds only the sets whose shards have the usual names.
    """
    for shards in UnfinishedSet.of_shards(paths):
        marker = None
        with suppress(FileError):  # Without the right to list, S3 refuses to say "no such file".
            marker = storage.find_file(shards.marker)
        if marker and marker.size:
            yield shards
