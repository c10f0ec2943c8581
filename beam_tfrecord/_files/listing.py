"""Remembers what a pattern has listed, so that looking around its files takes few requests."""

import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from beam_tfrecord._errors import FileError

from . import storage
from .storage import File


class Match(NamedTuple):
    """A data file that a pattern matched."""

    path: str
    size: int
    root: str  # the leading folders that the pattern named without wildcards


class Listing:
    """All the files whose paths start with `prefix`, sorted. Without a prefix it is empty."""

    def __init__(self, prefix: str | None = None) -> None:
        self._prefix = prefix
        self.files = [] if prefix is None else sorted(storage.list_files(prefix))

    def look_up(self, prefix: str, recursive: bool = False) -> Iterator[File]:
        """Yields the files whose paths start with `prefix`, asking the store only if it must.

        A folder that cannot be listed counts as empty: the user may have no right to see it.
        """
        if not self._covers(prefix):
            with suppress(FileError):
                yield from storage.list_files(prefix, recursive)
            return
        for number in range(bisect_left(self.files, File(prefix, 0)), len(self.files)):
            file = self.files[number]
            if not file.path.startswith(prefix):
                return
            if recursive or "/" not in file.path[len(prefix) :]:
                yield file

    @property
    def whole_folder(self) -> str | None:
        """The folder that was listed in full, or None if the prefix is not a folder."""
        return self._prefix if (self._prefix or "").endswith("/") else None

    def _covers(self, prefix: str) -> bool:
        listed = self._prefix
        # The working folder's prefix is empty, and so starts absolute paths too.
        return (
            listed is not None
            and prefix.startswith(listed)
            and bool(listed or not os.path.isabs(prefix))
        )


def folders_up_to(root: str, paths: list[str]) -> list[str]:
    """Returns the folders that hold these paths, from `root` down, each with its final slash."""
    folders = {root}
    for path in paths:
        while len(path := storage.split(path.removesuffix("/"))[0]) > len(root):
            if path in folders:
                break
            folders.add(path)
    return sorted(folders)
