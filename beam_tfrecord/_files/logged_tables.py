"""Finds the tables whose log says which of their files are current: Delta, Iceberg and Hudi.

Their folders keep the files of deleted and rewritten rows, so they cannot be read as folders.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from beam_tfrecord._errors import FileError

from . import storage
from .flaws import Cause, Flaw
from .listing import Listing, Match, folders_up_to

_DATA_SUFFIX = ".parquet"


class _Format(NamedTuple):
    """A table format, and the paths of the files by which it is recognized."""

    table: str  # how messages name such a table
    start: str  # how those paths start, relative to the table's folder
    rest: str  # a regular expression for the rest of such a path
    recursive: bool = False


_DELTA = _Format("a Delta table", "_delta_log/", r".+")
_ICEBERG = _Format("an Iceberg table", "metadata/", r"v?[0-9].*\.metadata\.json(\.gz)?")
# Hudi marks each partition too, whose name need not be key=value.
_HUDI = _Format("a Hudi table", ".hoodie", r"/.+|_partition_metadata.*", recursive=True)
_FORMATS = (_DELTA, _ICEBERG, _HUDI)


class LoggedTables:
    """Checks whether one input's files belong to a Delta, Iceberg or Hudi table.

    It looks in each folder once, however many patterns lead there.
    """

    def __init__(self) -> None:
        self._seen: set[tuple[str, _Format]] = set()

    def refuse(self, pattern: str, root: str, paths: list[str], listing: Listing) -> None:
        """Raises an error if a folder or a glob has matched Parquet files of such a table."""
        if table := self._table_of(root, _parquet_paths(paths), listing):
            way_out = "Export the table to plain Parquet, or name its current files one by one."
            if table.endswith(_DELTA.table):
                way_out = (
                    "Give that folder alone to TableToTFRecord, ReadTableBatches or convert, "
                    "and choose its rows with filters (--filter)."
                )
            raise FileError(
                f"{pattern}: {table}. Its folders keep deleted and rewritten rows too, so it "
                f"cannot be read without its log.\n{way_out}"
            )

    def flaws_of_list(self, named: list[str]) -> Iterator[Flaw]:
        """Yields a flaw if these local files may be a shell's expansion of a table's `*.parquet`.

        For a Delta table any list of several files counts, because we can read its log instead. For
        another table, the list counts only if it has every Parquet file of its folders.
        """
        paths = [path for path in _parquet_paths(named) if not storage.is_remote(path)]
        by_folder, no_listing = {storage.split(path)[0]: path for path in paths}, Listing()
        tables = (self._table_of(folder, [path], no_listing) for folder, path in by_folder.items())
        if len(paths) < 2 or not (table := next(filter(None, tables), None)):
            return
        present = [file.path for folder in by_folder for file in no_listing.look_up(folder)]
        is_delta = table.endswith(_DELTA.table)
        if is_delta or set(_parquet_paths(present)) <= set(paths):
            text = f"{table}, so the files that were named may hold deleted and rewritten rows."
            advice = (
                "Give that folder alone." if is_delta else "Name only those that its log lists."
            )
            yield Flaw(Cause.TWICE, Match(paths[0], 0, storage.split(paths[0])[0]), text, advice)

    def _table_of(self, root: str, paths: list[str], listing: Listing) -> str | None:
        """Describes the table that any of these files below `root` belongs to, if there is one."""
        for folder, kind in _possible_roots(root, paths) if paths else ():
            if (folder, kind) in self._seen:
                continue
            self._seen.add((folder, kind))
            start = folder + kind.start
            files = listing.look_up(start, kind.recursive)
            if any(re.fullmatch(kind.rest, file.path[len(start) :]) for file in files):
                return f"{folder or './'} belongs to {kind.table}"
        return None


def _parquet_paths(paths: list[str]) -> list[str]:
    return [path for path in paths if path.endswith(_DATA_SUFFIX)]


def _possible_roots(root: str, paths: list[str]) -> Iterator[tuple[str, _Format]]:
    """Yields each folder that may be a table's root, with the format to look for there."""
    for folder in folders_up_to(root, paths):
        yield from ((folder, kind) for kind in _FORMATS)
        if folder == root or os.path.islink(folder[:-1]):
            yield from _possible_roots_above(folder)


def _possible_roots_above(folder: str) -> Iterator[tuple[str, _Format]]:
    """Yields the folders above this one that may be a table's root, each with a format.

    It climbs only out of partitions and Iceberg's `data`, because each look costs a request.
    """
    if not storage.is_remote(folder):
        folder = os.path.join(os.path.realpath(folder), "")
    while True:
        folder, name = storage.split(folder[:-1])
        if folder.endswith("://"):  # The name was the bucket's.
            return
        if name == "data":
            yield folder, _ICEBERG
        if "=" not in name[1:]:
            return
        yield from ((folder, kind) for kind in _FORMATS)
