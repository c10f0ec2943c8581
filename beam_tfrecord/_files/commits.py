"""Leaves out the files of failed tasks, going by the logs of Spark's streams and of Databricks.

The files of failed and repeated tasks stay in the same folders as the committed files, under the
same kind of name.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from beam_tfrecord._errors import DataError

from . import storage
from .flaws import Cause, Flaw
from .folder_columns import is_pair
from .listing import Listing, Match
from .side_files import read_json

_STREAM_LOG = "_spark_metadata/"
_BATCH = re.compile(r"([0-9]+)(\.compact)?")
_TRANSACTION = re.compile(r"-tid-([0-9]+)-")
_LOG_BYTES = 1 << 30


def committed(files: Sequence[Match], listing: Listing) -> tuple[list[Match], list[Flaw]]:
    """Returns the files that no log rules out, and a flaw for each logged file not among them.

    Such a flaw is real only if the patterns would have matched its file, which the caller checks.
    """
    by_folder = defaultdict(list)
    for file in files:
        folder, name = storage.split(file.path)
        if name.startswith("part-"):
            by_folder[folder].append(name)
    streams: dict[str, set[str] | None] = {}
    dropped: set[str] = set()
    for folder, names in by_folder.items():
        if (root := _above_partitions(folder)) not in streams:
            streams[root] = _in_stream_log(root, listing)
        if (listed := streams[root]) is not None:
            dropped.update(folder + name for name in names if folder + name not in listed)
        elif any(map(_TRANSACTION.search, names)):
            dropped.update(folder + name for name in _uncommitted(folder, names, listing))
    present = {file.path for file in files}
    flaws = [
        Flaw(
            Cause.STALE,
            Match(path, 0, root),
            f"{path} is missing, though {root}{_STREAM_LOG} lists it.",
            "Restore it.",
        )
        for root, listed in streams.items()
        for path in sorted((listed or set()) - present)
    ]
    return [file for file in files if file.path not in dropped], flaws


def _above_partitions(folder: str) -> str:
    """Returns the folder without the `key=value` folders at its end."""
    while is_pair((parts := storage.split(folder[:-1]))[1]):
        folder = parts[0]
    return folder


def _in_stream_log(root: str, listing: Listing) -> set[str] | None:
    """Returns the paths that a stream's log lists, or None if the folder has no such log."""
    batches, compacted = {}, 0
    for path, _ in listing.look_up(root + _STREAM_LOG):
        if found := _BATCH.fullmatch(storage.split(path)[1]):
            batches[int(found[1])] = path
            compacted = max(compacted, int(found[1]) * bool(found[2]))
    if not batches:
        return None
    listed: set[str] = set()
    try:
        for number in range(compacted, max(batches) + 1):
            version, *lines = storage.read_start(batches[number], _LOG_BYTES).splitlines()
            if version != b"v1":
                raise ValueError(version)
            for entry in map(json.loads, filter(None, lines)):
                # The folder may have moved since, so only the partitions and the name count.
                folder, name = storage.split(unquote(entry["path"]))
                path = root + folder[len(_above_partitions(folder)) :] + name
                (listed.discard if entry.get("action") == "delete" else listed.add)(path)
    except (KeyError, TypeError, ValueError):
        raise DataError(
            f"{root}{_STREAM_LOG}: its batch {number} is missing or broken, so the files of failed "
            "tasks cannot be told from the others.\n"
            "Restore it or, to read every file, remove that folder."
        ) from None
    return listed


def _uncommitted(folder: str, names: Sequence[str], listing: Listing) -> Iterator[str]:
    """Yields the names that Databricks' `_started_` and `_committed_` files rule out.

    A job that has neither file counts as finished, because those files get cleaned up.
    """
    started = {path.rpartition("_")[2] for path, _ in listing.look_up(f"{folder}_started_")}
    added: dict[str, set[str]] = {}
    removed: set[str] = set()
    for path, _ in listing.look_up(f"{folder}_committed_"):
        try:
            commit = read_json(path)
            added[path.rpartition("_")[2]] = set(commit["added"])
            removed.update(commit["removed"])
        except (KeyError, TypeError, ValueError):
            raise DataError(
                f"{path} is broken, so the files of failed tasks cannot be told from the others.\n"
                "Wait for its job or, to read every file, remove its _started_ and _committed_."
            ) from None
    for name in names:
        job = found[1] if (found := _TRANSACTION.search(name)) else ""
        if name in removed or (name not in added[job] if job in added else job in started):
            yield name
